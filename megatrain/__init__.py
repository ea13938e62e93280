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
    "Audio": "contracts",
    "Callback": "training.trainer",
    "Gathered": "contracts",
    "Image": "contracts",
    "InputError": "errors",
    "Loss": "contracts",
    "Metric": "contracts",
    "Phase": "contracts",
    "Task": "contracts",
    **dict.fromkeys(["Attention", "AttentionContext", "FeedForward", "Linear", "ModelSettings"], "models.public"),
    "finetune": "commands.finetune",
    "load_model": "commands.load_model",
    "pretrain": "commands.pretrain",
    "timer": "monitor.timers",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'megatrain' has no attribute {name!r}")
    return getattr(import_module(f"megatrain.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
