"""Decides which tensors a run takes from pretrained weights, and which of them train."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from torch import Tensor, nn

from megatrain.checkpoint.stored_model import Shapes, StoredModel
from megatrain.config.settings import CheckpointSettings, FreezingSettings, Settings
from megatrain.contracts import WEIGHTS, TensorSource
from megatrain.convert.upcycling import Upcycled
from megatrain.convert.vocabulary import GrownVocabulary
from megatrain.engine.shards import shape_of
from megatrain.errors import InputError
from megatrain.models.compile import blocks_of
from megatrain.models.lora import add_stack_update, add_update, factors_of, is_linear
from megatrain.models.model_source import ModelSource
from megatrain.training.resume import StartPoint

_OUTPUT_LAYERS = ["head", "score", "lm_head", "embed_out", "classifier"]
_ENCODERS_HEAD = r"(^|\.)(pooler|\w*classifier|head|sequence_summary|logits_proj)\."


@dataclass(frozen=True)
class WarmStart:
    """A source that reads the `loaded` tensors from the pretrained weights, and the rest from the initial ones."""

    pretrained: TensorSource
    initial: TensorSource
    loaded: set[str]

    def read(self, name: str, start: int, stop: int) -> Tensor:
        return (self.pretrained if name.removeprefix(WEIGHTS) in self.loaded else self.initial).read(name, start, stop)


def starting_weights(
    start_point: StartPoint, settings: Settings, source: ModelSource, gained: range
) -> StoredModel | None:
    """Return the stored weights, with rows for a larger vocabulary or the `gained` ids, and upcycled if asked."""
    if (weights := start_point.pretrained) is None:
        return start_point.weights
    can_grow = source.can_grow_vocabulary and weights.model_source.can_grow_vocabulary
    if gained or (can_grow and settings.model.vocab_size > weights.settings["vocab_size"]):
        weights = GrownVocabulary(weights, settings.model, settings.training.seed, gained)
    if settings.checkpoints.moe_use_upcycling:
        weights = Upcycled(weights, settings.model, settings.training.seed)
    return weights


def changed_tensors(weights: StoredModel | None) -> set[str]:
    """Return the tensors that are not as the pretrained model has them. They train even under LoRA."""
    return weights.changed if isinstance(weights, GrownVocabulary | Upcycled) else set()


def choose_tensors(
    pretrained: StoredModel,
    wanted: Shapes,
    labels: list[str] | None,
    settings: CheckpointSettings,
    say: Callable[[str], None],
) -> set[str]:
    """Return the names to load. A mismatch that the user did not ask to ignore is an error."""
    stored = pretrained.shapes()
    names = list({**wanted, **stored})
    ignored: set[str] = set()
    if labels != pretrained.labels:  # another kind of output, or other classes, so the task brings its own last layer
        ignored = {name for name in names if name.partition(".")[0] in _OUTPUT_LAYERS}
    if pretrained.model_source.architecture == "encoder":  # whose heads differ in their other layers too
        ignored |= {name for name in wanted.keys() ^ stored.keys() if re.search(_ENCODERS_HEAD, name)}
    ignored |= matching(settings.ignore_layers, names, "--ignore-layers")

    mismatched = [name for name in names if name not in ignored and stored.get(name) != wanted.get(name)]
    if mismatched and not settings.ignore_mismatched_layers:
        way_out = "start such tensors afresh with --ignore-mismatched-layers or --ignore-layers"
        raise pretrained.misfit(mismatched[0], wanted, f"leave out the model's flags, or {way_out}")
    loaded = set(names) - ignored - set(mismatched)
    if not loaded:
        raise InputError(f"no tensor of {settings.load_pretrained} fits this model; check --load-pretrained")
    new, left_out = ([name for name in side if name not in loaded] for side in (wanted, stored))
    say(f"pretrained tensors: {len(loaded)} loaded; new: {_few(new)}; left out: {_few(left_out)}")
    return loaded


def matching(patterns: Sequence[str], names: list[str], flag: str, kind: str = "tensor") -> set[str]:
    """Return the names that a pattern matches, as a whole or by their leading parts."""
    found: set[str] = set()
    for pattern in patterns:
        if not (own := {name for name in names if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")}):
            raise InputError(f"{flag} {pattern} matches no {kind}; they have names such as {_few(names)}")
        found |= own
    return found


def _few(names: list[str]) -> str:
    return (", ".join(names[:6]) or "none") + (f" and {len(names) - 6} more" if len(names) > 6 else "")


def add_lora(model: nn.Module, settings: FreezingSettings, resumed: StoredModel | None = None) -> None:
    """Add the updates. A run that is `resumed` gets those that it has, since an earlier release gave stacks none."""
    if not settings.lora_rank:
        return
    layers = {name: module for name, module in model.named_modules() if is_linear(module)}
    stacks = {
        f"{name}.{own}": module
        for name, module in model.named_modules()
        for own, parameter in module.named_parameters(recurse=False)
        if len(shape_of(parameter)) == 3 and "expert" in type(module).__name__.lower()
        if resumed is None or factors_of(f"{name}.{own}")[0] in resumed.shapes()
    }
    in_blocks = {module for block in blocks_of(model) for module in block.modules()}
    chosen = matching(settings.lora_targets, [*layers, *stacks], "--lora-targets", "linear layer") or {
        name for name, module in (layers | stacks).items() if module in in_blocks
    }
    if not chosen or "" in chosen:
        raise InputError("the model's blocks hold no linear layer for LoRA; name some with --lora-targets")
    everyones = [parameter for _, parameter in model.named_parameters(remove_duplicate=False)]
    for name in sorted(chosen):
        weight = model.get_parameter(name if name in stacks else f"{name}.weight")
        if sum(parameter is weight for parameter in everyones) > 1:
            raise InputError(f"{name} shares its weight, so an update could not be merged; narrow --lora-targets")
        (add_stack_update if name in stacks else add_update)(model, name, shape_of(weight), settings)


def freeze(model: nn.Module, settings: FreezingSettings, pretrained: Collection[str]) -> set[str]:
    """Freeze what the settings name, and return those names. LoRA freezes the `pretrained` ones, and no new layer."""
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
