"""Decides which tensors train."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

from torch import nn

from megatrain.assembly.warm_start import matching
from megatrain.config.settings import FreezingSettings
from megatrain.engine.shards import shape_of
from megatrain.errors import InputError
from megatrain.models.compile import blocks_of
from megatrain.models.lora import add_update, is_linear, remove_updates


def add_lora(model: nn.Module, settings: FreezingSettings) -> None:
    if not settings.lora_rank:
        return
    layers = {name: module for name, module in model.named_modules() if is_linear(module)}
    in_blocks = {module for block in blocks_of(model) for module in block.modules()}
    chosen = matching(settings.lora_targets, list(layers), "--lora-targets", "linear layer") or {
        name for name, layer in layers.items() if layer in in_blocks
    }
    if not chosen or "" in chosen:
        raise InputError("the model's blocks hold no linear layer for LoRA; name some with --lora-targets")
    everyones = [parameter for _, parameter in model.named_parameters(remove_duplicate=False)]
    for name in sorted(chosen):
        weight = layers[name].get_parameter("weight")
        if sum(parameter is weight for parameter in everyones) > 1:
            raise InputError(f"{name} shares its weight, so an update could not be merged; narrow --lora-targets")
        add_update(layers[name], shape_of(weight), settings)


def freeze(model: nn.Module, settings: FreezingSettings, pretrained: Collection[str]) -> set[str]:
    """Returns the names that the settings froze. LoRA freezes the `pretrained` ones, and leaves new layers to train."""
    parameters = dict(model.named_parameters(remove_duplicate=False))

    def tensors(names: Collection[str]) -> set[nn.Parameter]:
        return {parameters[name] for name in names if name in parameters}

    frozen = tensors(matching(settings.freeze, list(parameters), "--freeze"))
    frozen |= tensors(pretrained if settings.lora_rank else [])
    frozen -= tensors(matching(settings.unfreeze, list(parameters), "--unfreeze"))
    if not any(parameter.requires_grad and parameter not in frozen for parameter in parameters.values()):
        raise InputError("--freeze leaves nothing to train; narrow it, or make exceptions with --unfreeze")
    for parameter in frozen:
        parameter.requires_grad_(False)
    return {name for name, parameter in parameters.items() if parameter in frozen}


@contextmanager
def thawing_afterwards(model: nn.Module) -> Iterator[None]:
    """Leave a user's model as trainable as it came, and with no LoRA on it, even if the run is refused."""
    trainable = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    try:
        yield
    finally:
        remove_updates(model)
        for name in trainable:
            model.get_parameter(name).requires_grad_()
