"""Pretrain large models on DeepSpeed, with a loss curve that does not depend on the layout or on interruptions."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from megatrain.version import __version__ as __version__

if TYPE_CHECKING:
    from megatrain.commands.finetune import finetune
    from megatrain.commands.load_model import load_model
    from megatrain.commands.pretrain import pretrain
    from megatrain.contracts import Audio, Gathered, Image, Loss, Metric, Phase, Task
    from megatrain.errors import InputError
    from megatrain.models.public import Attention, AttentionContext, FeedForward, Linear, ModelSettings
    from megatrain.monitor.timers import timer
    from megatrain.training.trainer import Callback

__all__ = [
    "Attention",
    "AttentionContext",
    "Audio",
    "Callback",
    "FeedForward",
    "Gathered",
    "Image",
    "InputError",
    "Linear",
    "Loss",
    "Metric",
    "ModelSettings",
    "Phase",
    "Task",
    "finetune",
    "load_model",
    "pretrain",
    "timer",
]

# Exported lazily, so that `--help` and the text tools do not wait for torch.
_HOMES = {
    "commands.finetune": ["finetune"],
    "commands.load_model": ["load_model"],
    "commands.pretrain": ["pretrain"],
    "contracts": ["Audio", "Gathered", "Image", "Loss", "Metric", "Phase", "Task"],
    "errors": ["InputError"],
    "models.public": ["Attention", "AttentionContext", "FeedForward", "Linear", "ModelSettings"],
    "monitor.timers": ["timer"],
    "training.trainer": ["Callback"],
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"megatrain.{home}"), name)
    raise AttributeError(f"module 'megatrain' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
