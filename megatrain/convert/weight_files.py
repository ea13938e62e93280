"""Finds the files of a Hugging Face folder that hold its weights, and the tensors in them."""

import json
import math
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from megatrain.checkpoint.fingerprints import READ_AT_ONCE, tensor_digests
from megatrain.convert.zero_checkpoints import ZeroCheckpoint
from megatrain.distributed.ranks import Ranks
from megatrain.errors import InputError

LazyTensors = dict[str, tuple[list[int], Callable[[], Any]]]  # each tensor's shape, and what opens it for slicing

_USUAL_ENTRIES = ["model.safetensors", "model.safetensors.index.json"]
_RECOMPUTED = r"(attn|attention)\.(bias|masked_bias|causal_mask)$|inv_freq$"  # masks and frequencies of older files
_WEIGHT = r"\.q?weight(_packed)?$|_proj(_blocks)?$"
_PLAIN_TYPES = ["F64", "F32", "BF16", "F16"]
_COMPARED_ROWS = 4096


def entry_names(config: dict[str, Any]) -> list[str]:
    """Return the files that may hold the weights or their index, in the order in which `transformers` looks."""
    return [config["transformers_weights"]] if config.get("transformers_weights") else _USUAL_ENTRIES


def has_safetensors(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _USUAL_ENTRIES)


def find_entry(folder: Path, config: dict[str, Any]) -> str | None:
    return next((name for name in entry_names(config) if (_inside(folder, name)).is_file()), None)


def shard_names(folder: Path, entry: str) -> list[str]:
    """Return the files that an index names, or else the entry itself. Any other is left from an earlier save."""
    if not entry.endswith(".json"):
        return [entry]
    try:
        names = sorted(set(json.loads((folder / entry).read_bytes())["weight_map"].values()))
        for name in names:
            _inside(folder, name)
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"{folder / entry} is damaged (it has no weight_map); copy it again") from None
    return names


def _inside(folder: Path, name: str) -> Path:
    if os.path.isabs(name) or ".." in Path(name).parts:
        raise InputError(f"{folder} names the file {name}, which lies outside it; save it again with save_pretrained")
    return folder / name


def from_safetensors(files: Iterable[Path], is_strict: bool) -> LazyTensors:
    """Index the files' tensors. Without `is_strict`, the later of two files that hold a tensor decides."""

    def opener(path: Path, key: str) -> Callable[[], Any]:
        return lambda: safe_open(path, framework="pt").get_slice(key)

    tensors: LazyTensors = {}
    for path in files:
        if not path.is_file():
            raise InputError(f"{path.parent} lacks {path.name}, which its index names; copy it again")
        try:
            file = safe_open(path, framework="pt")
        except (OSError, SafetensorError) as error:
            raise InputError(f"{path} is damaged ({error}); copy it again") from None
        for key in file.keys():  # noqa: SIM118
            tensor = (file.get_slice(key).get_shape(), opener(path, key))
            if is_strict and key in tensors and not are_equal(tensors[key], tensor):
                raise InputError(
                    f"{path} and another file of its index hold different values of {key}, so they are from two "
                    "saves; copy or save the model again, into an empty folder"
                )
            tensors[key] = tensor
    return tensors


def refuse_quantised(source: str, files: Iterable[Path], is_declared: bool = False) -> None:
    """Raise if a weight is stored in under 16 bits, or if config.json `is_declared` to have such weights."""
    found = "config.json has a quantization_config" if is_declared else None
    for path in files:
        with suppress(OSError, SafetensorError), safe_open(path, framework="pt") as file:
            kinds = {key: file.get_slice(key).get_dtype() for key in file.keys() if re.search(_WEIGHT, key)}  # noqa: SIM118
            if narrow := [f"{key} is stored as {kind}" for key, kind in kinds.items() if kind not in _PLAIN_TYPES]:
                found = narrow[0]
                break
    if found:
        raise InputError(f"{source} is quantised ({found}); give the model's bf16 release, or dequantise and save it")


def from_zero(zero: ZeroCheckpoint) -> LazyTensors:
    def opener(key: str, shape: tuple[int, ...]) -> Callable[[], Any]:
        return lambda: zero.read(key, 0, math.prod(shape)).view(shape)

    return {key: (list(shape), opener(key, shape)) for key, shape in zero.shapes().items()}


def digests_of(tensors: LazyTensors, ranks: Ranks) -> dict[str, Any]:
    """Return the digest of each tensor, as its file holds it. All ranks call this."""

    def chunks_of(key: str) -> Iterator[torch.Tensor]:
        shape, opened = tensors[key]
        if not shape:
            yield opened()[...].reshape(1)
        rows = max(1, READ_AT_ONCE // max(1, math.prod(shape[1:])))
        for first in range(0, shape[0], rows) if shape else ():
            yield opened()[first : min(shape[0], first + rows)]

    return tensor_digests({key: tuple(shape) for key, (shape, _) in tensors.items()}, chunks_of, ranks)


def are_equal(one: tuple[list[int], Callable[[], Any]], other: tuple[list[int], Callable[[], Any]]) -> bool:
    if one[0] != other[0]:
        return False
    left, right = one[1](), other[1]()
    if not one[0]:
        return torch.equal(left[...], right[...])
    starts = range(0, one[0][0], _COMPARED_ROWS)
    rows = (slice(start, min(start + _COMPARED_ROWS, one[0][0])) for start in starts)
    return all(torch.equal(left[each].float(), right[each].float()) for each in rows)


def unused_tensors(name: str, unused: Iterable[str], used: Collection[str]) -> list[str]:
    """Return the `unused` tensors that belong to other parts, such as a classifier's head.

    Raise for one that belongs to the language model's own layers: without it they compute something else.
    """
    layers = {_layer_of(key) for key in used}
    further = sorted(key for key in unused if not re.search(_RECOMPUTED, key))
    if dropped := [key for key in further if _layer_of(key) in layers]:
        raise InputError(
            f"{name} holds {dropped[0]}, for which its config.json has no place; correct config.json or, to drop such "
            "tensors, load and save the model with transformers"
        )
    return further


def _layer_of(key: str) -> str:
    """Return the name of the list of blocks that a tensor lies in, or else that of its module."""
    in_blocks = re.match(r"(.*?)\.\d+\.", key)
    return in_blocks[1] if in_blocks else key.rpartition(".")[0]
