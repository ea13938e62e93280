"""Turns a LoRA run into an adapter for the model that it began as.

A fused layer's update is cut by its outputs, into one for each of the original layers. If the run began from another
LoRA run or an adapter, the updates are stacked, so that their ranks add up.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from megatrain.checkpoint.reader import Checkpoint
from megatrain.checkpoint.stored_model import Overlay, StoredModel
from megatrain.config.resolve import stored_model_settings, stored_values
from megatrain.config.settings import FreezingSettings
from megatrain.contracts import WEIGHTS
from megatrain.convert.adapters.folder import Adapter, Factors, write_adapter
from megatrain.convert.bases import OverBase
from megatrain.convert.exporting import tokenizer_for_export
from megatrain.convert.families.contract import Part
from megatrain.convert.families.table import parts_of, targets_for
from megatrain.convert.importing import HuggingFaceModel
from megatrain.convert.loading import blank_model
from megatrain.convert.overlays import Merged
from megatrain.data.tokenizers.kinds import Tokenizer
from megatrain.errors import InputError
from megatrain.models.foreign import CHOICE, architecture_of
from megatrain.models.lora import LEFT, RIGHT, is_transposed
from megatrain.storage.paths import path_of

PartsOf = Callable[[str], list[Part]]

_WHOLE_INSTEAD = "export the whole model, without --adapter"


def export_adapter(model: StoredModel, tokenizer: Tokenizer | None, folder: Path, dtype: torch.dtype) -> str | None:
    """Write the adapter into an empty folder. Return its base, or None if that is a run of megatrain."""
    if not (isinstance(model, Merged) and _over_base(model) and (model.is_built_in or model.transformers_config)):
        raise InputError(f"{model.name} is no LoRA of a pretrained model; {_WHOLE_INSTEAD}")
    parts = _parts_of(model)
    adapter = _adapter_of(model)
    if clash := next((name for name in adapter.replaced if name.rpartition(".")[0] in adapter.updates), None):
        raise InputError(
            f"{clash} has trained beside its layer's update, which an adapter can't hold; {_WHOLE_INSTEAD}"
        )
    modules = {part.name.rpartition(".")[0] for name in model.shapes() for part in parts(name)}
    endings = {module.rpartition(".")[2] for module in adapter.updates}
    has_all = {module for module in modules if module.rpartition(".")[2] in endings} == adapter.updates.keys()
    write_adapter(adapter, sorted(endings if has_all else adapter.updates), _task_of(model), folder, dtype)
    if tokenizer is not None:
        tokenizer_for_export(model, tokenizer).save_pretrained(folder)
    return adapter.base


def _over_base(model: StoredModel) -> OverBase | None:
    while isinstance(model, Overlay) and not isinstance(model, OverBase):
        model = model.inner
    return model if isinstance(model, OverBase) else None


def _parts_of(model: StoredModel) -> PartsOf:
    if model.is_built_in:
        target = next(targets_for(stored_model_settings(model.settings)))
        return partial(parts_of, target.family, settings=target.settings)
    return lambda name: [Part(name)]


def _adapter_of(model: StoredModel, location: str | None = None) -> Adapter:
    """`location` is where the model came from, if it is now read from a run's own links to its files."""
    if isinstance(model, HuggingFaceModel):
        return model.adapter or Adapter(location or model.location, model.revision)
    if not (isinstance(model, Merged) and (run := _over_base(model))):
        return Adapter(None)
    assert isinstance(run.inner, Checkpoint)
    start = run.inner.manifest.run.get("started_from", {}).get("load_pretrained", {}).get("location")
    below = _adapter_of(run.base.model, start if start and path_of(start).exists() else None)
    own = _own_adapter(model, run)
    return replace(
        below, updates=_stacked(below, own), replaced=below.replaced | own.replaced, is_transposed=own.is_transposed
    )


def _own_adapter(model: Merged, run: OverBase) -> Adapter:
    parts = _parts_of(model)
    scale = FreezingSettings(**stored_values(FreezingSettings, model.settings)).lora_scale
    with torch.device("meta"):
        outline = blank_model(model)
    updates, flips = {}, set()
    for layer in (name.removesuffix(LEFT) for name in run.shapes() if name.endswith(LEFT)):
        if model.is_built_in and (".experts." in layer or layer.endswith(".router")):
            raise InputError(
                f"peft has no layer for the update of {layer}; {_WHOLE_INSTEAD}, or train with --lora-targets "
                "'*.attention.*'"
            )
        up, down = (_whole(model.inner, layer + side) for side in (LEFT, RIGHT))
        if is_flipped := is_transposed(outline.get_submodule(layer)):
            up, down = down.T, up.T
        for part, rows in _divided(up, parts(f"{layer}.weight")):
            updates[part.name.removesuffix(".weight")] = Factors(down, rows, scale)
            flips.add(is_flipped or part.transposed)

    trained = {name.rpartition(".")[0] for name in run.inner.shapes() if _has_changed(name, model, run.base.model)}
    replaced = {
        part.name: rows.T if part.transposed else rows
        for name in model.shapes()
        if name.rpartition(".")[0] in trained
        for part, rows in _divided(_whole(model, name), parts(name))
    }
    return Adapter(None, None, updates, replaced, any(flips))


def _has_changed(name: str, model: Merged, base: StoredModel) -> bool:
    if name.endswith((LEFT, RIGHT)):
        return False
    before = base.shapes().get(name)
    if before is None or (model.labels != base.labels and before != model.shapes()[name]):
        return True
    if before != model.shapes()[name]:
        raise InputError(f"{name} has another shape than in {base.name}, which an adapter can't hold; {_WHOLE_INSTEAD}")
    return not torch.equal(_whole(model.inner, name), _whole(base, name))


def _stacked(below: Adapter, above: Adapter) -> dict[str, Factors]:
    if not below.updates:
        return above.updates
    rank = sum(max(len(factors.down) for factors in each.updates.values()) for each in (below, above))
    stacked = {}
    for module in below.updates | above.updates:
        own = [each.updates[module] for each in (below, above) if module in each.updates]
        down, up = torch.cat([each.down for each in own]), torch.cat([each.scale * each.up for each in own], dim=1)
        stacked[module] = Factors(F.pad(down, (0, 0, 0, rank - len(down))), F.pad(up, (0, rank - len(down))), 1.0)
    return stacked


def _whole(model: StoredModel, name: str) -> Tensor:
    shape = model.shapes()[name]
    return model.read(WEIGHTS + name, 0, math.prod(shape)).float().view(shape)


def _divided(values: Tensor, parts: list[Part]) -> list[tuple[Part, Tensor]]:
    return list(zip(parts, values.split([part.rows or len(values) for part in parts]), strict=True))


def _task_of(model: StoredModel) -> str | None:
    if model.labels:
        return None if model.labels == CHOICE else "SEQ_CLS"
    return "CAUSAL_LM" if architecture_of(model.transformers_config) == "decoder" else "SEQ_2_SEQ_LM"
