"""The family that can express every built-in model. Its tensors keep their names."""

from dataclasses import asdict
from pathlib import Path

from megatrain.config.glm_markers import embedding_rows, markers_of
from megatrain.config.model import ModelSettings
from megatrain.config.resolve import stored_model_settings
from megatrain.convert.families.contract import Config, Family, Part
from megatrain.convert.families.own.sources import MODELLING_FILE, original_of
from megatrain.models.own_layers import substitutes_in

FORMAT_VERSION = 3


class Own(Family):
    model_type = "megatrain"
    architecture = "MegatrainForCausalLM"
    backbone = "model"

    def read_config(self, config: Config) -> ModelSettings:
        return stored_model_settings(config["settings"])

    def obstacle(self, config: Config) -> str | None:
        return None if config["format_version"] <= FORMAT_VERSION else f"format_version {config['format_version']}"

    def write_config(self, settings: ModelSettings) -> Config:
        classes = {
            "AutoConfig": "MegatrainConfig",
            "AutoModelForCausalLM": self.architecture,
            "AutoModelForSequenceClassification": "MegatrainForSequenceClassification",
        }
        layers = {f"{place}_layer": original_of(Path(name)) for place, name in settings.named_layers.items()}
        markers = markers_of(settings)
        has_states = settings.delta_layers and substitutes_in(settings).is_cacheable
        kinds = ["linear_attention" if settings.is_delta(n) else "full_attention" for n in range(settings.num_layers)]
        return {
            "format_version": FORMAT_VERSION,
            "auto_map": {auto: f"{MODELLING_FILE.stem}.{name}" for auto, name in classes.items()},
            "vocab_size": embedding_rows(settings),
            "hidden_size": settings.hidden_size,
            "num_hidden_layers": settings.num_layers,
            "max_position_embeddings": settings.max_position_embeddings,
            "settings": asdict(settings) | layers,
            **({"marker_ids": markers._asdict()} if markers else {}),
            **({"layer_types": kinds} if has_states else {}),  # by which transformers builds its cache
        }

    def parts_of(self, name: str, settings: ModelSettings) -> list[Part]:
        return [Part(f"model.{name}")]
