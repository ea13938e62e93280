"""Runs a split model on DeepSpeed: its process topology, the `mpu` that it is shown, and its pipeline schedule."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatrain.config.settings import ParallelSettings
from megatrain.contracts import MicroBatch
from megatrain.distributed.ranks import Ranks
from megatrain.engine.deepspeed import deepspeed
from megatrain.parallel.mesh import Mesh
from megatrain.parallel.pipeline import Pass, Stage


def build_mesh(settings: ParallelSettings, ranks: Ranks) -> Mesh:
    """Return this rank's groups. The axes that communicate most vary fastest, so that their ranks share a host."""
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


class ModelParallelUnit:
    """DeepSpeed's `mpu`. It shows DeepSpeed only the replicas, as if their part were the whole model.

    DeepSpeed would add up norms over the parts once for each parameter group, and stages differ in their groups.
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
        """Return 1: on any rank but 0, a norm counts only the parameters marked `tensor_model_parallel`."""
        return 1


def mpu_of(mesh: Mesh) -> ModelParallelUnit | None:
    return ModelParallelUnit(mesh) if mesh.replicas.size < mesh.world.size else None


def group_of(ranks: Ranks) -> Any:
    return ranks.group or dist.group.WORLD


def run_stage(
    stage: Stage,
    micro_batches: Sequence[MicroBatch],
    forward: Callable[[MicroBatch], Tensor],
    backward: Callable[[Tensor], None],
) -> None:
    """Take a stage through an iteration by DeepSpeed's schedule, which alternates forward and backward passes.

    DeepSpeed's own pipeline engine needs a fixed number of passes, and a model and a loss written as its layers.
    """
    schedule = deepspeed.runtime.pipe.schedule
    batches = iter(micro_batches)
    passes: dict[int, Pass] = {}
    objectives: dict[int, Tensor] = {}
    for step in schedule.TrainSchedule(len(micro_batches), stage.ranks.size, stage.ranks.rank):
        for order in step:
            match order:
                case schedule.ForwardPass(buffer_id=slot):  # it receives its own activations
                    passes[slot] = Pass()
                    with stage.running(passes[slot]):
                        objectives[slot] = forward(next(batches))
                case schedule.SendActivation(buffer_id=slot):
                    stage.send_activations(passes[slot])
                case schedule.RecvGrad(buffer_id=slot):
                    stage.receive_gradients(passes[slot])
                case schedule.BackwardPass(buffer_id=slot):
                    backward(objectives.pop(slot))
                case schedule.SendGrad(buffer_id=slot):
                    stage.send_gradients(passes[slot])
    with stage.waiting():  # for the first stage's last pass, which the step would otherwise be charged with
        dist.all_reduce(torch.zeros(1, device=stage.ranks.device), group=stage.ranks.group)


def add_tied_gradients(stage: Stage, mesh: Mesh) -> None:
    """Sum the gradients of the tied embedding over the first and the last stage."""
    if stage.tied is not None and stage.tied.requires_grad:
        # Each of DeepSpeed's optimizers accumulates gradients in a place of its own.
        places = (getattr(stage.tied, name, None) for name in ("_hp_grad", "grad_accum", "grad"))
        deepspeed.comm.all_reduce(next(each for each in places if each is not None), group=mesh.ends.group)
