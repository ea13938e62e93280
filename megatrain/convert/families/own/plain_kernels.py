"""Plain torch, which an export has in place of megatrain's kernels and its declaration of flags.

The kernels are operators that only one copy in a process can register, and they use private names of torch. These also
call each layer as a module, so that `peft` and quantisation can replace it.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatrain.models.delta.chunks import Tokens, run_in_chunks
from megatrain.models.masks import Visibility, attend_densely

linear = F.linear


def placed_ends(ends: Tensor, experts: Sequence[nn.Module]) -> Tensor:
    return ends.cpu()


def grouped_linear(rows: Tensor, layers: Sequence[nn.Module], ends: Tensor) -> Tensor:
    return torch.cat([layer(own) for layer, own in zip(layers, rows.tensor_split(ends[:-1].tolist()), strict=True)])


def attend_by_rows(queries: Tensor, keys: Tensor, values: Tensor, *rest: Any) -> Tensor:
    *rule, dropout, _ = rest
    mask = Visibility(*rule).dense(len(queries), range(queries.shape[2]), range(keys.shape[2]), queries.device)
    return attend_densely(queries, keys, values, mask, dropout)


def delta_rule(tokens: Tokens) -> Tensor:
    return run_in_chunks(tokens)[0]


def option(default: Any, help: str, **limits: Any) -> Any:
    return default
