"""Measures the largest attention logit of each head, which the fused kernels never show.

Shapes: B samples, S queries, L keys, H heads, D features in a head.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask
from torch.utils.hooks import RemovableHandle

from megatrain.contracts import MicroBatch
from megatrain.models.attention import AttentionContext, CoreAttention
from megatrain.models.backbone import Backbone, Block, Scope
from megatrain.models.calling import text_mask
from megatrain.models.compile import TunedBlock
from megatrain.models.delta.layer import GatedDeltaNet
from megatrain.models.masks import Mask, Visibility
from megatrain.parallel.context import padded

_MOST_LOGITS = {"cpu": 2**20, "cuda": 2**26}  # that exist at once


class _Measured(Exception):
    """Leaves an attention layer once its queries and keys have been seen."""


def attending_blocks(model: nn.Module) -> dict[str, Block]:
    """Return this rank's blocks of the built-in model that have softmax attention, by name."""
    blocks = ((name, module) for name, module in model.named_modules() if isinstance(module, Block))
    return {name: block for name, block in blocks if not isinstance(block.attention, GatedDeltaNet)}


def own_text(model: nn.Module, batch: MicroBatch) -> Tensor | None:
    """Return which of this context rank's positions are not padding, if the batch tells. Padding follows the layout."""
    is_text = text_mask(batch.data)
    if is_text is None or not isinstance(model, Backbone):
        return is_text
    return model.share.of(padded(is_text, model.share))


@contextmanager
def watching_logits(model: nn.Module, is_text: Tensor | None, note: Callable[[str, Tensor], None]) -> Iterator[None]:
    """Have each block `note` its name and the largest logit of each of this rank's heads, over its positions."""
    with ExitStack() as hooks:
        if isinstance(model, Backbone):
            for name, block in attending_blocks(model).items():
                hooks.enter_context(_hook(block, model.settings.hidden_size, is_text, partial(note, name)))
        yield


def _hook(block: Block, width: int, is_text: Tensor | None, note: Callable[[Tensor], None]) -> RemovableHandle:
    def measure(queries: Tensor, keys: Tensor, values: Tensor, *rest: Any) -> None:
        # The core rotates, and under context parallelism exchanges, just as it does to attend.
        core = next(module for module in block.core.modules() if isinstance(module, CoreAttention))
        vars(core)["attend"] = _largest_logits
        try:
            with torch.no_grad():
                largest = block.core.forward(queries, keys, values[..., :1], *rest)[..., 0]  # (B, H, S)
        finally:
            del vars(core)["attend"]
        if is_text is not None and is_text.shape == largest[:, 0].shape:
            largest = largest.where(is_text[:, None], -math.inf)
        note(largest.amax((0, 2)))

    def measure_and_leave(*inputs: Any) -> None:
        measure(*inputs)
        raise _Measured

    def project_again(block: Block, inputs: tuple[Tensor, Scope, Any]) -> None:
        x, scope, cache = inputs
        if cache is not None:
            return
        x = x[..., :width]  # without a value residual
        context = AttentionContext(x, measure_and_leave, scope.rotation, scope.mask)  # type: ignore[arg-type]
        with torch.no_grad(), torch.random.fork_rng([x.device] if x.is_cuda else []), suppress(_Measured):
            block.call_attention(block.attention, block.attention_norm(x), scope, context)

    def measure_in_passing(core: nn.Module, inputs: tuple[Any, ...]) -> None:
        if inputs[-1] is None:  # the cache, which would grow again
            measure(*inputs)

    if isinstance(block, TunedBlock):  # a hook inside compiled or recomputed code would change it
        return block.register_forward_pre_hook(project_again)
    return block.core.register_forward_pre_hook(measure_in_passing)


def _largest_logits(queries: Tensor, keys: Tensor, values: Tensor, mask: Mask, dropout: float) -> Tensor:
    """Return the largest logit that each query sees, as (B, H, S, 1) in fp32."""
    samples, heads, length, size = queries.shape
    grouped, keys = queries.unflatten(1, (keys.shape[1], -1)), keys.transpose(-1, -2).contiguous()
    rows = max(1, _MOST_LOGITS["cuda" if queries.is_cuda else "cpu"] // (samples * heads * keys.shape[-1]))
    largest = []
    for first in range(0, length, rows):
        own = range(first, min(length, first + rows))
        seen = _seen(mask, samples, own, keys.shape[-1], queries.device)
        logits = grouped[..., own.start : own.stop, :].flatten(2, 3) @ keys[..., : seen.shape[-1]]
        logits = logits.view(samples, heads, len(own), -1)
        largest.append(logits.add_(torch.where(seen, 0, -math.inf).to(logits.dtype)).amax(-1, keepdim=True))
    return torch.cat(largest, dim=2).float() / math.sqrt(size)


def _seen(mask: Mask, samples: int, queries: range, keys: int, device: torch.device) -> Tensor:
    """Return which keys these queries see, as booleans. Under the plain causal mask, the later keys are left off."""
    if isinstance(mask, Tensor):
        return mask[..., queries.start : queries.stop, :]
    if isinstance(mask, Visibility):
        return mask.dense(samples, queries, range(keys), device)
    query = torch.arange(queries.start, queries.stop, device=device)[:, None]
    if isinstance(mask, BlockMask):
        sample = torch.arange(samples, device=device)[:, None, None, None]
        return mask.mask_mod(sample, sample[:1], query, torch.arange(keys, device=device))
    return torch.arange(queries.stop, device=device) <= query
