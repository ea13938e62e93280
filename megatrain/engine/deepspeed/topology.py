"""The process groups that DeepSpeed is shown for a split model."""

from typing import Any

import torch.distributed as dist

from megatrain.distributed.ranks import Ranks
from megatrain.parallel.mesh import Mesh


class ModelParallelUnit:
    """DeepSpeed's `mpu`. It shows DeepSpeed only the replicas, as if their part were the whole model.

    DeepSpeed would add up norms over the parts once for each parameter group, and stages differ in their groups.
    """

    def __init__(self, mesh: Mesh) -> None:
        self._replicas = mesh.replicas
        self._alone = mesh.world.divided([[rank] for rank in range(mesh.world.size)], "alone")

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
        """Return 1: on any rank but 0, a norm counts only the parameters marked `tensor_model_parallel`."""
        return 1


def mpu_of(mesh: Mesh) -> ModelParallelUnit | None:
    return ModelParallelUnit(mesh) if mesh.replicas.size < mesh.world.size else None


def group_of(ranks: Ranks) -> Any:
    return ranks.group or dist.group.WORLD
