"""The process groups that this rank belongs to, and differentiable collectives over them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatrain.config.settings import ParallelSettings
from megatrain.distributed.ranks import Ranks
from megatrain.utils import torch_private
from megatrain.utils.seeds import derive_seed


@dataclass(frozen=True)
class Mesh:
    """This rank's process group along each axis of parallelism."""

    world: Ranks
    data: Ranks  # take different samples
    replicas: Ranks  # hold the same weights, and so are what ZeRO shards over
    tensor: Ranks
    pipeline: Ranks
    sequence: Ranks
    expert: Ranks
    expert_replicas: Ranks  # hold the same experts
    ends: Ranks  # the first and the last stage, for those two

    @classmethod
    def unsplit(cls, ranks: Ranks) -> "Mesh":
        alone = Ranks(device=ranks.device)
        return cls(ranks, ranks, ranks, alone, alone, alone, alone, ranks, alone)

    @classmethod
    def imagined(cls, settings: ParallelSettings, ranks: int, stage: int) -> "Mesh":
        """Return the mesh of a stage's first rank without creating any group, for a memory forecast."""
        data = ranks // settings.ranks_for_a_sample
        replicas = data * settings.sequence_parallel_size
        return cls(
            world=Ranks(size=ranks),
            data=Ranks(size=data),
            replicas=Ranks(size=replicas),
            tensor=Ranks(size=settings.tensor_model_parallel_size),
            pipeline=Ranks(stage, settings.pipeline_model_parallel_size),
            sequence=Ranks(size=settings.sequence_parallel_size),
            expert=Ranks(size=settings.expert_parallel_size),
            expert_replicas=Ranks(size=replicas // settings.expert_parallel_size),
            ends=Ranks(),
        )

    @property
    def is_split(self) -> bool:
        return self.expert_replicas.size < self.world.size or self.sequence.size > 1

    @property
    def expert_group_name(self) -> str:
        return f"ep_size_{self.expert.size}"  # DeepSpeed reads the number

    @property
    def is_last_stage(self) -> bool:
        return self.pipeline.rank == self.pipeline.size - 1

    @property
    def reports_the_loss(self) -> bool:
        """Return True on exactly one of the ranks that work on the same sample."""
        return self.is_last_stage and self.tensor.is_first and self.sequence.is_first


def spans(count: int, parts: int) -> list[range]:
    """Divide `range(count)` into `parts` ranges as evenly as possible, with the longer ones first."""
    size, extra = divmod(count, parts)
    ends = accumulate((size + 1 if part < extra else size for part in range(parts)), initial=0)
    return [range(start, stop) for start, stop in pairwise(ends)]


def all_reduced(x: Tensor, ranks: Ranks, op: Any = dist.ReduceOp.SUM) -> Tensor:
    """Return the reduction over the ranks as a new tensor, with no gradient."""
    total = x.detach().clone(memory_format=torch.contiguous_format)
    with ranks.waiting[-1](on_host=False):
        dist.all_reduce(total, op, ranks.group)
    return total


@torch_private.never_compiled
def summed(x: Tensor, ranks: Ranks, *, value: bool, gradient: bool) -> Tensor:
    """Return `x`, with its value or its gradient or both summed over the ranks."""
    return _Summed.apply(x, ranks, value, gradient)


@torch_private.never_compiled
def exchanged(rows: Tensor, sent: list[int], received: list[int], ranks: Ranks) -> Tensor:
    """Send `sent[r]` of the rows to each rank r, and return those received from all ranks: an all-to-all."""
    return _Exchanged.apply(rows, sent, received, ranks)


@contextmanager
def own_noise(label: str, device: torch.device) -> Iterator[None]:
    """Draw random numbers that differ from those of ranks with other labels, and afterwards the same as they."""
    seed = derive_seed(int(torch.randint(2**62, ())), label)
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.manual_seed(seed)
        yield


class _Summed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, ranks: Ranks, value: bool, gradient: bool) -> Tensor:
        ctx.ranks = ranks
        ctx.is_summed = gradient
        return all_reduced(x, ranks) if value else x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return all_reduced(gradient, ctx.ranks) if ctx.is_summed else gradient, None, None, None


class _Exchanged(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], ranks: Ranks) -> Tensor:
        ctx.way_back = (received, sent, ranks)
        arrived = rows.new_empty(sum(received), *rows.shape[1:])
        with ranks.waiting[-1](on_host=False):
            dist.all_to_all_single(arrived, rows.contiguous(), received, sent, ranks.group)
        return arrived

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _Exchanged.apply(gradient, *ctx.way_back), None, None, None
