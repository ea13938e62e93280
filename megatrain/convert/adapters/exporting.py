"""Turns a LoRA run into an adapter for the model that it began as.

A fused layer's update is cut by its outputs, into one for each of the original layers. If the run began from another
LoRA run or an adapter, the updates are stacked, so that their ranks add up. The adapter names the original only if that
is unchanged. Otherwise it holds a base of its own.
"""

import math
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatrain.checkpoint.copies import narrowest
from megatrain.checkpoint.stored_model import Overlay, Reading, StoredModel
from megatrain.config.resolve import stored_values
from megatrain.config.settings import FreezingSettings
from megatrain.contracts import WEIGHTS
from megatrain.convert.adapters.writing import OWN_BASE, Adapter, Factors, NamedBase, write_adapter
from megatrain.convert.bases import OverBase
from megatrain.convert.exported_tokenizer import save_tokenizer
from megatrain.convert.exporting import export, tokenizer_for_export
from megatrain.convert.families.contract import Part, divided
from megatrain.convert.families.own.family import MODELLING_FILE
from megatrain.convert.families.registry import parts_of, targets_for
from megatrain.convert.imported import HuggingFaceModel
from megatrain.convert.loading import blank_model, open_weights
from megatrain.convert.overlays import Merged
from megatrain.data.tokenizers.kinds import Tokenizer
from megatrain.distributed.ranks import Ranks
from megatrain.errors import InputError
from megatrain.models.experts.mixture import Mixture
from megatrain.models.foreign import CHOICE
from megatrain.models.lora import LEFT, RIGHT, factors_of, is_transposed
from megatrain.storage.paths import is_url

PartsOf = Callable[[str], list[Part]]
_WHOLE_INSTEAD = "export the whole model, without --adapter"


def export_adapter(
    model: StoredModel, tokenizer: Tokenizer | None, folder: Path, dtype: torch.dtype, destination: str
) -> str:
    """Write the adapter into an empty folder that will move to `destination`, and return the name of its base."""
    if not (isinstance(model, Merged) and _over_base(model) and model.model_source.is_buildable):
        raise InputError(f"{model.name} is no LoRA of a pretrained model; {_WHOLE_INSTEAD}")
    adapter, base = _adapter_of(model)
    if not isinstance(base, NamedBase):
        base = _write_base(base, model, folder / OWN_BASE, f"{destination}/{OWN_BASE}")

    parts = _parts_of(model)
    modules = {part.name.rpartition(".")[0] for name in model.shapes() for part in parts(name)}
    layers = {name for name, factors in adapter.updates.items() if not factors.is_stack}
    endings = {layer.rpartition(".")[2] for layer in layers}
    has_all = {module for module in modules if module.rpartition(".")[2] in endings} == layers
    has_all &= not any(".experts" in module for module in modules)  # to which peft would extend an ending
    fields = {"task_type": _task_of(model), "target_modules": sorted(endings if has_all else layers)}
    write_adapter(adapter, base, fields, model.labels, folder, dtype)
    if tokenizer is not None:
        save_tokenizer(tokenizer_for_export(model, tokenizer), folder)
    return base.location


def _over_base(model: StoredModel) -> OverBase | None:
    while isinstance(model, Overlay) and not isinstance(model, OverBase):
        model = model.inner
    return model if isinstance(model, OverBase) else None


def _parts_of(model: StoredModel) -> PartsOf:
    if model.is_unconverted:
        return lambda name: [Part(name)]
    target = next(targets_for(model.model_settings))
    return partial(parts_of, target.family, settings=target.settings)


def _adapter_of(model: Merged) -> tuple[Adapter, NamedBase | StoredModel]:
    """Return a LoRA run as an adapter, with the name of its base or else that base itself."""
    run = _over_base(model)
    assert run is not None
    own = _own_adapter(model, run)
    if clash := _clash_in(own):
        raise InputError(
            f"{clash} has trained beside its layer's update, which an adapter can't hold; {_WHOLE_INSTEAD}"
        )
    original = _unchanged_original(run)
    below: tuple[Adapter | None, NamedBase | StoredModel] = (None, run.base.model)
    if isinstance(original, HuggingFaceModel):
        plain, named = original.as_adapter()
        below = below if is_url(named.location) else (plain, named)  # peft reads no bucket
    elif isinstance(original, Merged) and _over_base(original):
        with suppress(InputError):
            below = _adapter_of(original)
    stacked = _stacked(below[0], own) if below[0] else None
    return (stacked, below[1]) if stacked and not _clash_in(stacked) else (own, run.base.model)


def _clash_in(adapter: Adapter) -> str | None:
    modules = {name.rpartition(".")[0] if each.is_stack else name for name, each in adapter.updates.items()}
    return next((name for name in adapter.replaced if name.rpartition(".")[0] in modules), None)


def _unchanged_original(run: OverBase) -> StoredModel | None:
    """Return the model that the run began from, if it is still in its place and the run has kept its architecture."""
    source, alone = run.base.source, Ranks()
    with suppress(InputError):
        reading = Reading(source.revision, as_is=run.is_unconverted)
        original, _ = open_weights(source.location, "the base", alone, reading=reading)
        is_alike = _function_of(original) == _function_of(run)
        if is_alike and original.fingerprint(alone) == source.model.fingerprint(alone):
            return original
    return None


def _function_of(model: StoredModel) -> Any:
    architecture = model.model_source.function_of(model.model_settings)
    return {
        name: value for name, value in architecture.items() if name not in ("max_position_embeddings", "vocab_size")
    }


class _AsTrained(Overlay):
    """A base with the settings that the run gave it, such as other rotary frequencies."""

    def __init__(self, base: StoredModel, run: StoredModel) -> None:
        super().__init__(base)
        self.settings = run.settings | {"vocab_size": base.settings["vocab_size"]}


def _write_base(base: StoredModel, run: StoredModel, folder: Path, location: str) -> NamedBase:
    """Export the base, in 16 bits if that changes none of its values."""
    dtypes = {narrowest(_whole(base, name)).dtype for name in base.shapes()}
    folder.mkdir()
    export(_AsTrained(base, run), None, folder, dtypes.pop() if len(dtypes) == 1 else torch.float32)
    if (folder / MODELLING_FILE.name).exists():
        raise InputError(f"transformers has no class for the base of {run.name}; {_WHOLE_INSTEAD}")
    return NamedBase(location, None, open_weights(str(folder), "the base", Ranks())[0].fingerprint(Ranks()))


def _own_adapter(model: Merged, run: OverBase) -> Adapter:
    parts = _parts_of(model)
    scale = FreezingSettings(**stored_values(FreezingSettings, model.settings)).lora_scale
    with torch.device("meta"):
        outline = blank_model(model)
    updates, flips = {}, set()
    for name, _ in outline.named_parameters():
        if (factors := factors_of(name))[0] not in run.shapes():
            continue
        layer = name.rpartition(".")[0]
        if isinstance(outline.get_submodule(layer.partition(".experts.")[0].removesuffix(".router")), Mixture):
            raise InputError(
                f"peft has no layer for the update of {layer}; {_WHOLE_INSTEAD}, or train with --lora-targets "
                "'*.attention.*'"
            )
        up, down = (_whole(model.inner, side) for side in factors)
        if is_flipped := is_transposed(outline.get_submodule(layer)):
            up, down = down.mT, up.mT
        if up.dim() == 3:
            updates[name] = Factors(down, up, scale)
            continue
        for part, rows in divided(up, parts(name)):
            updates[part.name.removesuffix(".weight")] = Factors(down, rows, scale)
            flips.add(is_flipped or part.transposed)

    trained = {name.rpartition(".")[0] for name in run.inner.shapes() if _has_changed(name, model, run.base.model)}
    if _task_of(model) == "SEQ_CLS":  # whose head peft expects, trained or not
        trained |= {name.rpartition(".")[0] for name in model.shapes() if re.match(r"(\w*classifier|score)\.", name)}
    replaced = {
        part.name: rows.T if part.transposed else rows
        for name in model.shapes()
        if name.rpartition(".")[0] in trained
        for part, rows in divided(_whole(model, name), parts(name))
    }
    return Adapter(updates, replaced, any(flips))


def _has_changed(name: str, model: Merged, base: StoredModel) -> bool:
    if name.endswith((LEFT, RIGHT)):
        return False
    before = base.shapes().get(name)
    if before is None or (model.labels != base.labels and before != model.shapes()[name]):
        return True
    if before != (now := model.shapes()[name]):
        if before[1:] == now[1:] and before[0] < now[0] == model.settings["vocab_size"]:  # it has gained tokens
            return True
        raise InputError(f"{name} has another shape than in {base.name}, which an adapter can't hold; {_WHOLE_INSTEAD}")
    return not torch.equal(_whole(model.inner, name), _whole(base, name))


def _stacked(below: Adapter, above: Adapter) -> Adapter:
    updates = above.updates
    if below.updates:
        rank = sum(max(factors.rank for factors in each.updates.values()) for each in (below, above))
        updates = {}
        for name in above.updates | below.updates:
            own = [each.updates[name] for each in (below, above) if name in each.updates]
            down = torch.cat([each.down for each in own], dim=-2)
            up = torch.cat([each.scale * each.up for each in own], dim=-1)
            padding = rank - up.shape[-1]
            updates[name] = Factors(F.pad(down, (0, 0, 0, padding)), F.pad(up, (0, padding)), 1.0)
    return Adapter(updates, below.replaced | above.replaced, above.is_transposed)


def _whole(model: StoredModel, name: str) -> Tensor:
    shape = model.shapes()[name]
    return model.read(WEIGHTS + name, 0, math.prod(shape)).float().view(shape)


def _task_of(model: StoredModel) -> str | None:
    if model.labels:
        return None if model.labels == CHOICE else "SEQ_CLS"
    return "CAUSAL_LM" if model.model_source.architecture == "decoder" else "SEQ_2_SEQ_LM"
