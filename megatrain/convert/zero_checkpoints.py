"""Reads the weights of a checkpoint folder that DeepSpeed wrote, at any ZeRO stage and from any number of ranks.

Its files are pickles. They are opened with `weights_only`, and the classes that they may name are replaced by a
stand-in that does nothing, so no code of theirs runs.
"""

import math
import pickle
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatrain.checkpoint.stored_model import Shapes, StoredModel
from megatrain.contracts import WEIGHTS
from megatrain.errors import InputError

_MODEL_FILES = "*_model_states.pt"
_ALLOWED = [
    "argparse.Namespace",
    "deepspeed.runtime.fp16.loss_scaler.DynamicLossScaler",
    "deepspeed.runtime.fp16.loss_scaler.LossScaleConfig",
    "deepspeed.runtime.fp16.loss_scaler.LossScaleProfile",
    "deepspeed.runtime.fp16.loss_scaler.LossScaler",
    "deepspeed.runtime.zero.config.ZeroStageEnum",
    "deepspeed.utils.tensor_fragment.fragment_address",
    "numpy._core.multiarray._reconstruct",
    "numpy._core.multiarray.scalar",
    "numpy.core.multiarray._reconstruct",
    "numpy.core.multiarray.scalar",
    "numpy.dtype",
    "numpy.ndarray",
]


class _StandIn:
    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


def find_tag(folder: Path) -> Path | None:
    """Return the folder itself if it holds DeepSpeed's files, or else the one that its `latest` names, if that does."""
    latest = folder / "latest"
    tags = [folder]
    if latest.is_file():
        tags.append(folder / Path(latest.read_text(errors="replace").strip()[:200].replace("\0", "")).name)
    return next((tag for tag in tags if any(tag.glob(_MODEL_FILES))), None)


class ZeroCheckpoint(StoredModel):
    """A DeepSpeed checkpoint, memory-mapped. It knows the tensors' names and shapes, but no model settings."""

    def __init__(self, tag: Path) -> None:
        self.name = str(tag)
        self.location = str(tag.resolve())
        self.settings = {}
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._runs: dict[str, Sequence[Tensor]] = {}  # slices that hold the tensor's elements, and then padding
        if any(re.search(r"mp_rank_(?!00_)|^layer_|expert", path.name) for path in tag.glob("*_states.pt")):
            raise InputError(f"{tag} is split by tensor, pipeline or expert parallelism; merge it first")
        models = [_load(path) for path in _by_rank(tag, _MODEL_FILES)]
        optimizers = [_load(path) for path in _by_rank(tag, "*_optim_states.pt")]
        try:
            self._index(models, [state["optimizer_state_dict"] for state in optimizers])
        except (KeyError, TypeError, AttributeError, IndexError, ValueError) as error:
            raise InputError(f"{tag} is not laid out as DeepSpeed's checkpoints are ({error!r}); check it") from None
        for name, shape in self._shapes.items():
            if sum(map(len, self._runs[name])) < math.prod(shape):
                raise InputError(f"{tag} holds only a part of {name}; copy the files of every rank")

    def shapes(self) -> Shapes:
        return self._shapes

    def read(self, name: str, start: int, stop: int) -> Tensor:
        parts = _between(self._runs[name.removeprefix(WEIGHTS)], start, stop)
        values = torch.cat(parts) if parts else torch.empty(0)
        return values.float() if values.is_floating_point() else values

    def tokenizer(self) -> None:
        return None

    def _index(self, models: list[Any], optimizers: list[Any]) -> None:
        """Index the module's own tensors, and then the fp32 masters, which take their place."""
        first = models[0]
        for name, tensor in first["module"].items():
            self._add(name, tensor.shape, [tensor])
        is_stage_3 = _by_rank(Path(self.name), _MODEL_FILES)[0].name.startswith("zero_pp_rank")
        is_whole = len(optimizers) == first["dp_world_size"]
        if is_stage_3:
            if not is_whole or len(models) != len(optimizers):
                raise InputError(
                    f"{self.name} was saved by {first['dp_world_size']} ranks; copy the files of every rank"
                )
            for name, shape in (first.get("frozen_param_shapes") or {}).items():
                self._add(name, shape, [model["frozen_param_fragments"][name] for model in models])
            self._index_stage_3(first["param_shapes"], [state["fp32_flat_groups"] for state in optimizers])
        elif is_whole:
            self._index_partitions(first["param_shapes"], optimizers)
        for alias, name in (first.get("shared_params") or {}).items():
            self._add(alias, self._shapes[name], self._runs[name])

    def _index_partitions(self, groups: list[dict[str, Any]], optimizers: list[Any]) -> None:
        """Index stage 1 or 2, which concatenates a group's tensors and gives each rank one slice."""
        paddings = optimizers[0].get("param_alignment_paddings")
        for group, shapes in enumerate(groups):
            flat = [state["single_partition_of_fp32_groups"][group] for state in optimizers]
            offset = 0
            for number, (name, shape) in enumerate(shapes.items()):
                self._add(name, shape, _between(flat, offset, offset + math.prod(shape)))
                offset += math.prod(shape) + (paddings[group][number] if paddings else 0)

    def _index_stage_3(self, groups: list[dict[str, Any]], flats: list[list[Tensor]]) -> None:
        """Index stage 3, at which each rank has an equal, padded slice of each tensor."""
        offset = 0
        for name, shape in (item for shapes in groups for item in shapes.items()):
            width = -(-math.prod(shape) // len(flats))
            self._add(name, shape, [run for flat in flats for run in _between(flat, offset, offset + width)])
            offset += width

    def _add(self, name: str, shape: Sequence[int], runs: Sequence[Tensor]) -> None:
        self._shapes[name] = tuple(shape)
        self._runs[name] = [run.detach().reshape(-1) for run in runs]


def _between(runs: Sequence[Tensor], start: int, stop: int) -> list[Tensor]:
    parts = []
    offset = 0
    for run in runs:
        if max(start, offset) < min(stop, offset + len(run)):
            parts.append(run[max(0, start - offset) : stop - offset])
        offset += len(run)
    return parts


def _by_rank(tag: Path, pattern: str) -> list[Path]:
    return sorted(tag.glob(pattern), key=lambda path: [int(number) for number in re.findall(r"rank_(\d+)", path.name)])


def _load(path: Path) -> Any:
    try:
        with torch.serialization.safe_globals([(_StandIn, name) for name in _ALLOWED]):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        named = re.search(r"GLOBAL (\S+)", str(error))
        raise InputError(
            f"{path} {f'names {named[1]}, which is not' if named else 'holds something that is not'} among the classes "
            "that are safe to read; if you trust it, save its weights as safetensors"
        ) from None
    except Exception as error:  # a cut archive raises many kinds
        raise InputError(f"{path} is damaged ({str(error).partition('. ')[0]}); copy it again") from None
