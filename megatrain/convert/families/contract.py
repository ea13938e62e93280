"""The contract of a model family: how one architecture of `transformers` maps to the built-in model."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from megatrain.config.settings import ModelSettings

Config = dict[str, Any]  # the content of a config.json

LLAMA3_BANDS = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}  # fixed in the built-in model's rope scaling


@dataclass(frozen=True)
class Part:
    """A tensor of the Hugging Face model. A built-in tensor is the rows of its parts, concatenated."""

    name: str
    rows: int | None = None  # None if it is the only part
    transposed: bool = False


class Family(ABC):
    """Converts the config and the tensor names of one architecture, in both directions."""

    model_type: str  # as in config.json
    architecture: str  # the causal language model's class in transformers
    backbone: str  # the first part of the backbone's tensor names
    is_imported = True  # if False, such a model is only exported, and a pretrained one trains as transformers builds it

    @abstractmethod
    def read_config(self, config: Config) -> ModelSettings:
        """Return the built-in model's settings for a config whose defaults are filled in."""

    @abstractmethod
    def can_export(self, settings: ModelSettings) -> bool:
        """Return whether this architecture can express the built-in model with these settings."""

    @abstractmethod
    def write_config(self, settings: ModelSettings) -> Config:
        """Return the architecture's own fields of config.json."""

    @abstractmethod
    def parts_of(self, name: str, settings: ModelSettings) -> list[Part]:
        """Return the Hugging Face tensors that make up the built-in backbone's tensor `name`."""

    def can_import(self, config: Config) -> bool:
        """Return whether the built-in model has the activation, attention and rope scaling that a config asks for."""
        supported: dict[str, list[Any]] = {
            "activation_function": ["gelu_new", "gelu_pytorch_tanh", "gelu_fast"],
            "scale_attn_weights": [True],
            "scale_attn_by_inverse_layer_idx": [False],
            "hidden_act": ["silu"],
            "use_sliding_window": [False],
            "mlp_bias": [config.get("attention_bias", False)],
            "rope_type": ["default", "llama3"],
            "type": ["default", "llama3"],
            **{key: [value] for key, value in LLAMA3_BANDS.items()},
        }
        fields = config | (config.get("rope_parameters") or {})
        return self.is_imported and all(fields[key] in values for key, values in supported.items() if key in fields)

    def zero_tensors(self, settings: ModelSettings) -> dict[str, tuple[int, ...]]:
        """Return the shapes of the tensors that only the Hugging Face model has. They are exported as zeros."""
        return {}

    def exported_settings(self, settings: ModelSettings) -> ModelSettings:
        """Return the settings whose tensors an export must hold. Those that the trained model lacks are zeros."""
        return settings

    def tokenizer_fallback(self, settings: ModelSettings) -> ModelSettings | None:
        """Return equivalent settings of another family, for when AutoTokenizer would override the tokenizer."""
        return None
