"""QK-clip (Kimi Team, 2025): after each step, shrinks the queries and keys of any head whose logits are too large."""

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor, nn

from megatrain.contracts import MicroBatch
from megatrain.engine.health.logits import attending_blocks, own_text, watching_logits
from megatrain.engine.shards import shape_of
from megatrain.errors import InputError
from megatrain.models.attention import Attention
from megatrain.models.backbone import Backbone
from megatrain.models.latent_attention import LatentAttention
from megatrain.optim.contract import Shard
from megatrain.parallel.collectives import all_reduced
from megatrain.parallel.mesh import Mesh


class QkClip:
    """Scales each head by `threshold` over its largest logit in the global batch. The host never waits for that."""

    def __init__(self, model: nn.Module, trained: Collection[str], mesh: Mesh, threshold: float) -> None:
        _check_can_clip(model)
        assert isinstance(model, Backbone)
        self._model = model
        self._mesh = mesh
        self._threshold = threshold
        self._shares_keys = model.settings.num_key_value_heads != model.settings.num_attention_heads
        self._blocks = attending_blocks(model)
        self._projections = {
            name: f"{name}.attention.{_projection_of(block.attention)}" for name, block in self._blocks.items()
        }
        if frozen := next((each for each in self._projections.values() if f"{each}.weight" not in trained), None):
            raise InputError(
                f"--qk-clip changes {frozen}.weight, which this run freezes; remove it, or --unfreeze that"
            )
        self._largest: dict[str, Tensor] = {}
        self._factors: dict[str, Tensor] = {}  # for each row of a projection

    def around_pass(self, batch: MicroBatch) -> AbstractContextManager[None]:
        return watching_logits(self._model, own_text(self._model, batch), self._note)

    def after_passes(self) -> None:
        if not self._blocks:
            return
        device = self._mesh.world.device
        none = {name: torch.zeros(_heads_of(block.attention), device=device) for name, block in self._blocks.items()}
        largest = torch.stack(list((none | self._largest).values()))
        self._largest.clear()
        if self._mesh.replicas.size > 1:
            largest = all_reduced(largest, self._mesh.replicas, "max")
        for (name, block), factors in zip(
            self._blocks.items(), self._threshold / largest.clamp(min=self._threshold), strict=True
        ):
            self._factors[self._projections[name]] = self._by_row(block.attention, factors)

    @contextmanager
    def around_update(self, shards: Sequence[Shard], unscale: float, is_taken: bool) -> Iterator[None]:
        yield
        for shard in shards if is_taken else ():
            if (factors := self._factors.get(shard.name.rpartition(".")[0])) is not None:
                _scale_rows(shard, factors.to(shard.master.device))

    def _note(self, name: str, logits: Tensor) -> None:
        self._largest[name] = torch.maximum(self._largest.get(name, logits), logits)

    def _by_row(self, attention: nn.Module, factors: Tensor) -> Tensor:
        """Return the factor of each row of a projection. Keys that several heads share are left alone."""
        if isinstance(attention, LatentAttention):
            return factors.repeat_interleave(attention.query_head_size)
        assert isinstance(attention, Attention)
        _, key_rows, value_rows = attention.widths
        size, ones = attention.head_size, torch.ones_like(factors)
        queries = factors if self._shares_keys else factors.sqrt()
        keys = ones.new_ones(key_rows) if self._shares_keys else queries.repeat_interleave(size)
        queries = torch.stack([queries, ones], dim=1).flatten() if attention.is_gated else queries
        return torch.cat([queries.repeat_interleave(size), keys, ones.new_ones(value_rows)])


def _check_can_clip(model: nn.Module) -> None:
    if not isinstance(model, Backbone) or model.substitutes.attention:
        raise InputError("--qk-clip needs the built-in model with its own attention; remove it")
    if model.settings.qk_layernorm or model.settings.qk_norm_across_heads:
        raise InputError("--qk-clip has no effect on queries and keys that are normalised; remove it")


def _projection_of(attention: nn.Module) -> str:
    return "query_up" if isinstance(attention, LatentAttention) else "qkv"


def _heads_of(attention: nn.Module) -> int:
    if isinstance(attention, LatentAttention):
        return shape_of(attention.query_up.weight)[0] // attention.query_head_size
    assert isinstance(attention, Attention)
    return attention.heads[0]


def _scale_rows(shard: Shard, factors: Tensor) -> None:
    """Multiply each row of a matrix, or element of a vector, by its factor. A shard may begin and end inside a row."""
    width, values = math.prod(shard.shape[1:]), shard.values
    head = min(-shard.start % width, shard.length)
    first, rows = (shard.start + head) // width, (shard.length - head) // width
    values[:head].mul_(factors[shard.start // width])
    values[head : head + rows * width].view(rows, width).mul_(factors[first : first + rows, None])
    values[head + rows * width :].mul_(factors[(shard.start + shard.length - 1) // width])
