"""Lays the ranks out on DeepSpeed's topology, and tells DeepSpeed what it needs to know of a split model."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist
from torch import nn

from megatrain.config.settings import ParallelSettings
from megatrain.distributed.ranks import Ranks
from megatrain.engine.deepspeed.startup import deepspeed
from megatrain.parallel.mesh import Mesh
from megatrain.parallel.placement import Placement


def build_mesh(settings: ParallelSettings, ranks: Ranks) -> Mesh:
    """The axes that talk most vary fastest, so that their ranks share a host."""
    if not settings.describe():
        return Mesh.unsplit(ranks)
    sizes = {
        "pipeline": settings.pipeline_model_parallel_size,
        "rest": ranks.size // settings.ranks_for_a_sample // settings.expert_parallel_size,
        "expert": settings.expert_parallel_size,
        "sequence": settings.sequence_parallel_size,
        "tensor": settings.tensor_model_parallel_size,
    }
    topology = deepspeed.runtime.pipe.topology.ProcessTopology(list(sizes), list(sizes.values()))

    def along(*axes: str) -> Ranks:
        parts = defaultdict(list)
        for place, rank in topology.mapping.items():
            parts[place._replace(**dict.fromkeys(axes))].append(rank)
        return ranks.divided(list(parts.values()))

    pipelines = topology.get_axis_comm_lists("pipeline")
    ends = [sorted({each[0], each[-1]}) for each in pipelines] + [[rank] for each in pipelines for rank in each[1:-1]]
    return Mesh(
        world=ranks,
        data=along("rest", "expert"),
        replicas=along("rest", "expert", "sequence"),
        tensor=along("tensor"),
        pipeline=along("pipeline"),
        sequence=along("sequence"),
        expert=along("expert"),
        expert_replicas=along("rest", "sequence"),
        ends=ranks.divided(ends),
    )


class Unit:
    """DeepSpeed's `mpu`. It is shown only the replicas, as if their part were the whole model.

    It would add up norms over the parts once for each parameter group, and stages differ in their groups.
    """

    def __init__(self, mesh: Mesh) -> None:
        self._replicas = mesh.replicas
        self._alone = mesh.world.divided([[rank] for rank in range(mesh.world.size)])

    def get_data_parallel_group(self) -> Any:
        return group_of(self._replicas)

    def get_data_parallel_world_size(self) -> int:
        return self._replicas.size

    def get_data_parallel_rank(self) -> int:
        return self._replicas.rank

    def get_model_parallel_group(self) -> Any:
        return self._alone.group

    def get_model_parallel_world_size(self) -> int:
        return 1

    def get_model_parallel_rank(self) -> int:
        """On any but rank 0, a norm counts only the parameters that are marked `tensor_model_parallel`."""
        return 1


def unit_of(mesh: Mesh) -> Unit | None:
    return Unit(mesh) if mesh.replicas.size < mesh.world.size else None


def group_of(ranks: Ranks) -> Any:
    return ranks.group or dist.group.WORLD


@contextmanager
def showing_parts(wrapped: nn.Module, model: nn.Module, placement: Placement) -> Iterator[None]:
    """For the life of an engine over `wrapped`. DeepSpeed keeps its groups for the whole process."""
    mesh, groups = placement.mesh, deepspeed.utils.groups
    for name, parameter in model.named_parameters():
        if mesh.is_split:
            vars(parameter)["tensor_model_parallel"] = name not in placement.copies
        if name in placement.experts:
            vars(parameter).update(allreduce=False, group_name=mesh.expert_group_name)
    if any(model.get_parameter(name).requires_grad for name in placement.experts):
        wrapped.experts = _HasExperts()
        groups._EXPERT_PARALLEL_GROUP[mesh.expert_group_name] = group_of(mesh.expert)
        groups._EXPERT_DATA_PARALLEL_GROUP[mesh.expert_group_name] = group_of(mesh.expert_replicas)
    try:
        yield
    finally:
        groups.mpu = None
        groups._ZERO_PARAM_INTRA_PARALLEL_GROUP = None
        groups._EXPERT_PARALLEL_GROUP.clear()
        groups._EXPERT_DATA_PARALLEL_GROUP.clear()


class _HasExperts(deepspeed.moe.layer.MoE):
    """DeepSpeed reduces experts over their own replicas only if it finds a layer of its own class.

    That layer would start all experts as copies of one, and add noise to a second choice.
    """

    num_experts = 0

    def __init__(self) -> None:
        nn.Module.__init__(self)

    def set_deepspeed_parallelism(self, *unused: Any) -> None:
        pass
