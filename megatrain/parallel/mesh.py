"""The process groups that this rank belongs to."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
import torch.distributed as dist

from megatrain.config.settings import ParallelSettings
from megatrain.distributed.ranks import Ranks
from megatrain.utils.seeds import derive_seed


class Link(NamedTuple):
    """A kind of message between stages. NCCL keeps all that two ranks exchange in a group in one queue."""

    step: int  # 1 for activations, and -1 for gradients
    wraps: bool  # from the last rank round to the first, or back


@dataclass(frozen=True)
class Mesh:
    """This rank's process group along each axis of parallelism."""

    world: Ranks
    data: Ranks  # take different samples
    replicas: Ranks  # hold the same weights, and so are what ZeRO shards over
    tensor: Ranks
    pipeline: Ranks
    context: Ranks
    expert: Ranks
    expert_replicas: Ranks  # hold the same experts
    ends: Ranks  # the first and the last stage, for those two
    links: Mapping[Link, Ranks] = field(default_factory=dict)  # the pipeline's ranks again, for each kind of message
    layers_in_a_chunk: int | None = None  # if the stages are interleaved
    is_sequence_parallel: bool = False  # if the tensor ranks divide the tokens between their products

    @classmethod
    def unsplit(cls, ranks: Ranks) -> "Mesh":
        alone = Ranks(device=ranks.device)
        return cls(ranks, ranks, ranks, alone, alone, alone, alone, ranks, alone)

    @property
    def is_split(self) -> bool:
        return self.expert_replicas.size < self.world.size or self.context.size > 1

    @property
    def expert_group_name(self) -> str:
        return f"ep_size_{self.expert.size}"  # DeepSpeed reads the number

    @property
    def is_last_stage(self) -> bool:
        return self.pipeline.rank == self.pipeline.size - 1

    @property
    def reports_the_loss(self) -> bool:
        """Return True on exactly one of the ranks that work on the same sample."""
        return (self.is_last_stage and self.tensor.is_first and self.context.is_first) or self.world.is_rehearsed


def build_mesh(settings: ParallelSettings, ranks: Ranks) -> Mesh:
    """Return this rank's groups. The axes that communicate most vary fastest, so that their ranks share a host."""
    if not settings.describe():
        return Mesh.unsplit(ranks)
    stages, tensor = settings.pipeline_model_parallel_size, settings.tensor_model_parallel_size

    def along(*axes: str, inner: int = 1) -> list[list[int]]:
        """Return the groups along some axes. The replicas are two of them, `outer` and an `inner` of this size."""
        names = ["pipeline", "outer", "inner", "tensor"]
        grid = torch.arange(ranks.size).view(stages, -1, inner, tensor)
        moved = grid.movedim([names.index(axis) for axis in axes], list(range(-len(axes), 0)))
        return moved.flatten(-len(axes)).flatten(0, -2).tolist()

    context, expert = settings.context_parallel_size, settings.expert_parallel_size
    pipelines = along("pipeline")
    ends = [sorted({each[0], each[-1]}) for each in pipelines] + [[rank] for each in pipelines for rank in each[1:-1]]
    chunk = settings.num_layers_per_virtual_pipeline_stage
    kinds = [Link(step, wraps) for wraps in ([False, True] if chunk else [False]) for step in (1, -1)]
    return Mesh(
        world=ranks,
        data=ranks.divided(along("outer", inner=context), "data"),
        replicas=ranks.divided(along("outer"), "data"),
        tensor=ranks.divided(along("tensor"), "tensor"),
        pipeline=ranks.divided(pipelines, "pipeline"),
        context=ranks.divided(along("inner", inner=context), "context"),
        expert=ranks.divided(along("inner", inner=expert), "expert"),
        expert_replicas=ranks.divided(along("outer", inner=expert), "expert data"),
        ends=ranks.divided(ends, "tied embedding"),
        links={kind: _connected(ranks, pipelines, kind) for kind in kinds if stages > 1},
        layers_in_a_chunk=chunk,
        is_sequence_parallel=settings.divides_tokens,
    )


def _connected(world: Ranks, pipelines: list[list[int]], link: Link) -> Ranks:
    """Return a link's group, after one message between each of its pairs. NCCL's first blocks until both are there."""
    name = ("activations" if link.step > 0 else "gradients") + (" of the next chunk" if link.wraps else "")
    ranks = world.divided(pipelines, name, is_exclusive=True)
    message = torch.zeros(1, device=ranks.device)
    for sender in range(ranks.size):
        wraps, receiver = divmod(sender + link.step, ranks.size)
        if bool(wraps) == link.wraps and ranks.rank == sender:
            dist.send(message, group=ranks.group, group_dst=receiver)
        if bool(wraps) == link.wraps and ranks.rank == receiver:
            dist.recv(message, group=ranks.group, group_src=sender)
    return ranks


def spans(count: int, parts: int) -> list[range]:
    """Divide `range(count)` into `parts` ranges as evenly as possible, with the longer ones first."""
    size, extra = divmod(count, parts)
    ends = accumulate((size + 1 if part < extra else size for part in range(parts)), initial=0)
    return [range(start, stop) for start, stop in pairwise(ends)]


@contextmanager
def own_noise(label: str, device: torch.device) -> Iterator[None]:
    """Draw random numbers that differ from those of ranks with other labels, and afterwards the same as they."""
    seed = derive_seed(int(torch.randint(2**62, ())), label)
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.manual_seed(seed)
        yield
