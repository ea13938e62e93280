"""An adapter under the names of `transformers`, and its folder."""

import json
import math
import re
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from megatrain.convert.weight_files import LazyTensors, from_safetensors
from megatrain.errors import InputError
from megatrain.storage.paths import is_file
from megatrain.utils.files import write_json

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

_PREFIX = "base_model.model."
# With any of these, the model is not its base plus B @ A.
_VARIANTS = [
    *("use_dora", "use_qalora", "lora_bias", "layer_replication", "alora_invocation_tokens", "arrow_config"),
    *("target_parameters", "trainable_token_indices", "ensure_weight_tying", "use_bdlora"),
]
_LEAVE_THE_BASE = [True, False, None, "gaussian", "eva", "orthogonal"]  # ways to initialise
_EMBEDDING = re.compile(r"(.*\.)?(embed_tokens|wte|shared|word_embeddings)\.weight")
_HEAD = "lm_head.weight"


@dataclass(frozen=True)
class Factors:
    """A layer's update is `scale * up @ down`, as (outputs, inputs)."""

    down: Tensor
    up: Tensor
    scale: float


@dataclass(frozen=True)
class Adapter:
    base: str | None  # a name on the hub, or a folder
    revision: str | None = None
    updates: dict[str, Factors] = field(default_factory=dict)  # by module
    replaced: dict[str, Tensor] = field(default_factory=dict)  # whole tensors, by name
    is_transposed: bool = False  # whether the layers hold (inputs, outputs), as GPT-2's do


def is_adapter(folder: Path) -> bool:
    return is_file(folder / ADAPTER_CONFIG) and not is_file(folder / "config.json")


def read_adapter(folder: Path, source: str) -> Adapter:
    """`source` names the folder in messages."""
    try:
        config = dict(json.loads((folder / ADAPTER_CONFIG).read_bytes()))
        _check_is_plain_lora(config, folder, source)
        stored = from_safetensors([folder / ADAPTER_WEIGHTS], is_strict=True)
        tensors = {
            key.removeprefix(_PREFIX).replace(".base_layer.", "."): opened()[...] for key, (_, opened) in stored.items()
        }
        modules = [key.removesuffix(".lora_A.weight") for key in tensors if key.endswith(".lora_A.weight")]
        updates = {}
        for module in modules:
            down, up = (tensors.pop(f"{module}.lora_{side}.weight").float() for side in "AB")
            updates[module] = Factors(down, up, _scale_of(module, len(down), config))
        base = config["base_model_name_or_path"]
    except InputError:
        raise
    except (OSError, ValueError, TypeError, LookupError, re.error) as error:
        raise InputError(f"{source} is a damaged adapter ({type(error).__name__}: {error}); copy it again") from None
    if other := next((key for key in tensors if "lora_" in key), None):
        raise _not_plain(source, other)
    return Adapter(base, config.get("revision"), updates, tensors, bool(config.get("fan_in_fan_out")))


def _check_is_plain_lora(config: dict[str, Any], folder: Path, source: str) -> None:
    if config.get("peft_type") != "LORA":
        raise _not_plain(source, f"peft_type {config.get('peft_type')}")
    if variant := next((name for name in _VARIANTS if config.get(name)), None):
        raise _not_plain(source, variant)
    if config.get("init_lora_weights") not in _LEAVE_THE_BASE:
        raise _not_plain(source, f"init_lora_weights {config['init_lora_weights']}")
    if not config.get("base_model_name_or_path"):
        raise InputError(f"{source} does not name its base model; set base_model_name_or_path in its {ADAPTER_CONFIG}")
    if not (folder / ADAPTER_WEIGHTS).is_file():
        raise InputError(f"{source} has no {ADAPTER_WEIGHTS}; save it again with save_pretrained")


def _not_plain(source: str, what: str) -> InputError:
    return InputError(f"{source} is no plain LoRA of linear layers ({what}); merge it in peft, with merge_and_unload")


def _scale_of(module: str, rank: int, config: dict[str, Any]) -> float:
    patterns = (config.get("alpha_pattern") or {}).items()
    alpha = next((own for key, own in patterns if re.fullmatch(rf"(.*\.)?({key})", module)), config["lora_alpha"])
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def applied(adapter: Adapter, tensors: LazyTensors, is_tied: bool, source: str) -> LazyTensors:
    """Return the base's tensors with the adapter merged in. Each is computed when it is read."""
    result = dict(tensors)
    changed = [*(f"{module}.weight" for module in adapter.updates), *adapter.replaced]
    embedding = next(filter(_EMBEDDING.fullmatch, tensors), None)
    if is_tied and embedding and any(name == _HEAD or _EMBEDDING.fullmatch(name) for name in changed):
        result.setdefault(_HEAD, tensors[embedding])  # peft changes each of the two by itself
    for name, values in adapter.replaced.items():
        result[_key_of(name, result) or name] = (list(values.shape), partial(torch.as_tensor, values))

    @lru_cache(maxsize=1)
    def merged(opened: Any, module: str, is_transposed: bool) -> Tensor:
        factors = adapter.updates[module]
        update = factors.scale * (factors.up.double() @ factors.down.double())
        return (opened()[...] + (update.T if is_transposed else update)).float()

    for module, factors in adapter.updates.items():
        key = _key_of(f"{module}.weight", result)
        is_transposed = adapter.is_transposed and key != _HEAD
        shape = [len(factors.up), factors.down.shape[1]][:: -1 if is_transposed else 1]
        if key is None or result[key][0] != shape or factors.up.shape[1] != len(factors.down):
            raise InputError(
                f"{source} updates {module} of shape {shape}, which {adapter.base} lacks; check its {ADAPTER_CONFIG}"
            )
        result[key] = (shape, partial(merged, result[key][1], module, is_transposed))
    return result


def _key_of(name: str, tensors: LazyTensors) -> str | None:
    """Find a tensor in files that lack the first part of its name, or that have the older names of a norm's."""
    older = name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta")
    return next((key for each in (name, older) for key in (each, each.partition(".")[2]) if key in tensors), None)


def write_adapter(adapter: Adapter, targets: list[str], task: str | None, folder: Path, dtype: torch.dtype) -> None:
    """All updates must have one rank and one scale. `targets` are the names or endings that select their modules."""
    first = next(iter(adapter.updates.values()))
    alpha = first.scale * len(first.down)
    config = {
        "peft_type": "LORA",
        "task_type": task,
        "base_model_name_or_path": adapter.base,
        "revision": adapter.revision,
        "r": len(first.down),
        "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
        "target_modules": targets,
        "modules_to_save": sorted({name.rpartition(".")[0] for name in adapter.replaced}) or None,
        "fan_in_fan_out": adapter.is_transposed,
        "inference_mode": True,
    }
    tensors = dict(adapter.replaced)
    for module, factors in adapter.updates.items():
        tensors |= {f"{module}.lora_A.weight": factors.down, f"{module}.lora_B.weight": factors.up}
    own = {
        _PREFIX + name: values.to(dtype).clone(memory_format=torch.contiguous_format)
        for name, values in tensors.items()
    }
    save_file(own, folder / ADAPTER_WEIGHTS, metadata={"format": "pt"})
    (folder / ADAPTER_WEIGHTS).chmod(folder.stat().st_mode & 0o666)
    write_json(folder / ADAPTER_CONFIG, config)
