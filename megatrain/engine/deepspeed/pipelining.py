"""Takes a stage through an iteration by DeepSpeed's schedule, which alternates forward and backward passes.

DeepSpeed's own pipeline engine needs a fixed number of passes, and a model and a loss that are written as its layers.
"""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from megatrain.contracts import MicroBatch
from megatrain.engine.deepspeed.startup import deepspeed
from megatrain.parallel.mesh import Mesh
from megatrain.parallel.pipeline import Pass, Stage


def run_stage(
    stage: Stage,
    micro_batches: Sequence[MicroBatch],
    forward: Callable[[MicroBatch], Tensor],
    backward: Callable[[Tensor], None],
) -> None:
    schedule, batches = deepspeed.runtime.pipe.schedule, iter(micro_batches)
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
    """Each of DeepSpeed's optimizers accumulates them in a place of its own."""
    if stage.tied is not None and stage.tied.requires_grad:
        places = (getattr(stage.tied, name, None) for name in ("_hp_grad", "grad_accum", "grad"))
        deepspeed.comm.all_reduce(next(each for each in places if each is not None), group=mesh.ends.group)
