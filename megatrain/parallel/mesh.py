"""The groups of ranks that this rank belongs to."""

from dataclasses import dataclass
from itertools import accumulate, pairwise

from megatrain.config.settings import ParallelSettings
from megatrain.distributed.ranks import Ranks


@dataclass(frozen=True)
class Mesh:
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
        """The first rank of a stage, with no groups."""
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
        """True on one of the ranks that work on a sample."""
        return self.is_last_stage and self.tensor.is_first and self.sequence.is_first


def spans(count: int, parts: int) -> list[range]:
    """As even as can be, with the longer ones first."""
    ends = accumulate((count // parts + (part < count % parts) for part in range(parts)), initial=0)
    return [range(start, stop) for start, stop in pairwise(ends)]
