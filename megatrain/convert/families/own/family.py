"""The family that can express every built-in model. Its tensors keep their names."""

from dataclasses import asdict
from pathlib import Path

import torch

from megatrain.config.glm_markers import embedding_rows, markers_of
from megatrain.config.model import ModelSettings
from megatrain.config.resolve import stored_model_settings
from megatrain.convert.families.contract import Config, Family, Part
from megatrain.models.rotary import rotary_frequencies

MODELLING_FILE = Path(__file__).with_name("modeling_megatrain.py")
FORMAT_VERSION = 1


class Own(Family):
    model_type = "megatrain"
    architecture = "MegatrainForCausalLM"
    backbone = "model"

    def read_config(self, config: Config) -> ModelSettings:
        return stored_model_settings(config["settings"])

    def obstacle(self, config: Config) -> str | None:
        return None if config["format_version"] <= FORMAT_VERSION else f"format_version {config['format_version']}"

    def write_config(self, settings: ModelSettings) -> Config:
        """Write the settings, and what follows from them, so that the modelling file need not work that out."""
        layers = range(settings.num_layers)
        classes = {
            "AutoConfig": "MegatrainConfig",
            "AutoModelForCausalLM": self.architecture,
            "AutoModelForSequenceClassification": "MegatrainForSequenceClassification",
        }
        derived = {name: getattr(settings, name) for name in ["head_size", "expert_size", "normalises_gates"]}
        derived |= {"expert_layers": settings.expert_layers, "has_window": list(map(settings.has_window, layers))}
        derived["rotations"] = [_rotation(settings, has_window) for has_window in (False, True)]
        markers = markers_of(settings)
        return {
            "format_version": FORMAT_VERSION,
            "auto_map": {auto: f"{MODELLING_FILE.stem}.{name}" for auto, name in classes.items()},
            "vocab_size": embedding_rows(settings),
            "hidden_size": settings.hidden_size,
            "num_hidden_layers": settings.num_layers,
            "max_position_embeddings": settings.max_position_embeddings,
            "settings": asdict(settings) | derived,
            **({"marker_ids": markers._asdict()} if markers else {}),
        }

    def parts_of(self, name: str, settings: ModelSettings) -> list[Part]:
        return [Part(f"model.{name}")]


def _rotation(settings: ModelSettings, has_window: bool) -> Config | None:
    if not settings.use_rotary_position_embeddings:
        return None
    frequencies, amplitude = rotary_frequencies(settings, has_window, torch.device("cpu"))
    return {"frequencies": frequencies.tolist(), "amplitude": amplitude}
