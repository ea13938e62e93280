"""A plain LoRA adapter under the names of `transformers`, and its folder as `peft` reads it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from megatrain.storage.paths import is_file
from megatrain.utils.files import write_json

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
OWN_BASE = "base"  # the folder in which an export holds its base, if that is nowhere else
NOTES = "megatrain"  # the key of the weights' metadata under which an export says what `peft` has no field for
PREFIX = "base_model.model."


@dataclass(frozen=True)
class Factors:
    """A layer's update is `scale * up @ down`, as (outputs, inputs). Stacked experts have a first dimension more."""

    down: Tensor
    up: Tensor
    scale: float

    @property
    def rank(self) -> int:
        return self.up.shape[-1]

    @property
    def is_stack(self) -> bool:
        return self.up.dim() == 3


@dataclass(frozen=True)
class Adapter:
    updates: dict[str, Factors] = field(default_factory=dict)  # by module or, for a stack, by parameter
    replaced: dict[str, Tensor] = field(default_factory=dict)  # whole tensors, by name
    is_transposed: bool = False  # whether the layers hold (inputs, outputs), as GPT-2's do


@dataclass(frozen=True)
class NamedBase:
    """The model that an adapter is for."""

    location: str  # a name on the hub, or a folder
    revision: str | None
    fingerprint: str


def is_adapter(folder: Path) -> bool:
    return is_file(folder / ADAPTER_CONFIG) and not is_file(folder / "config.json")


def write_adapter(
    adapter: Adapter,
    base: NamedBase,
    fields: Mapping[str, Any],
    labels: list[str] | None,
    folder: Path,
    dtype: torch.dtype,
) -> None:
    """Write the folder. All updates must have one rank and one scale. `fields` are further ones of its config."""
    first = next(iter(adapter.updates.values()))
    alpha = first.scale * first.rank
    stacks = [name for name, factors in adapter.updates.items() if factors.is_stack]
    config = {
        "peft_type": "LORA",
        "base_model_name_or_path": base.location,
        "revision": base.revision,
        "r": first.rank,
        "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
        **fields,
        **({"target_parameters": stacks} if stacks else {}),
        "modules_to_save": sorted({name.rpartition(".")[0] for name in adapter.replaced}) or None,
        "fan_in_fan_out": adapter.is_transposed,
        "inference_mode": True,
    }
    tensors = dict(adapter.replaced)
    for name, factors in adapter.updates.items():
        down, up = factors.down, factors.up
        if factors.is_stack:
            name = _wrapper_of(name, stacks)
            down, up = down.flatten(0, 1), up.permute(1, 2, 0).flatten(1)
        tensors |= {f"{name}.lora_A.weight": down, f"{name}.lora_B.weight": up}
    own = {
        PREFIX + name: values.to(dtype).clone(memory_format=torch.contiguous_format) for name, values in tensors.items()
    }
    notes = {"format_version": 1, "base": base.location, "fingerprint": base.fingerprint, "labels": labels}
    save_file(own, folder / ADAPTER_WEIGHTS, metadata={"format": "pt", NOTES: json.dumps(notes)})
    (folder / ADAPTER_WEIGHTS).chmod(folder.stat().st_mode & 0o666)
    write_json(folder / ADAPTER_CONFIG, config)


def _wrapper_of(stack: str, stacks: list[str]) -> str:
    """Return the module that holds a stack's update. `peft` wraps the experts once for each, the first innermost."""
    module = stack.rpartition(".")[0]
    later = [each for each in stacks[stacks.index(stack) + 1 :] if each.rpartition(".")[0] == module]
    return module + ".base_layer" * len(later)
