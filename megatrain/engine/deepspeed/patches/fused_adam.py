"""Gives FusedAdam's thread blocks more elements each, where there are enough to keep a card busy all the same.

A launch takes 320 blocks, and the card drains between two. With DeepSpeed's share, a billion weights take 50 launches.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from megatrain.engine.deepspeed import deepspeed
from megatrain.engine.deepspeed.patches import patch

_USUAL_SHARE, _LARGE_SHARE = 2**16, 2**19
_BLOCKS_IN_A_LAUNCH = 320


def launch_less_often() -> None:
    patch(deepspeed.ops.adam.fused_adam, "multi_tensor_applier", _launch)


def _launch(kernel: Any, flag: Tensor, tensors: Sequence[Sequence[Tensor]], *arguments: Any) -> None:
    is_large = sum(each.numel() for each in tensors[0]) >= 2 * _BLOCKS_IN_A_LAUNCH * _LARGE_SHARE
    launcher = deepspeed.ops.adam.multi_tensor_apply.MultiTensorApply(_LARGE_SHARE if is_large else _USUAL_SHARE)
    launcher(kernel, flag, tensors, *arguments)
