"""Builds the model and its engine, and puts the starting weights in."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

from megatrain import hardware
from megatrain.assembly.plan import Plan
from megatrain.assembly.warm_start import WarmStart, choose_tensors
from megatrain.contracts import TensorSource
from megatrain.distributed import Ranks
from megatrain.engine.adam import Adam
from megatrain.engine.borrowing import BorrowedModel
from megatrain.engine.contract import Engine
from megatrain.engine.deepspeed_engine import DeepSpeedEngine
from megatrain.engine.ds_config import build_config, scheduler_of
from megatrain.engine.shards import shape_of
from megatrain.engine.startup import start_deepspeed
from megatrain.engine.tensors import shapes_of
from megatrain.engine.zero3 import born_sharded
from megatrain.metrics.timers import Timers
from megatrain.models.classifier import built_in_model
from megatrain.models.initial import InitialWeights
from megatrain.models.tuning import tune
from megatrain.optim.loss_scale import LossScale
from megatrain.optim.schedule import learning_rate


@dataclass(frozen=True)
class Machinery:
    model: nn.Module
    engine: Engine
    timers: Timers
    optimizer_name: str

    @property
    def parameter_count(self) -> int:
        return sum(math.prod(shape_of(parameter)) for parameter in self.model.parameters())


@contextmanager
def running_engine(plan: Plan, ranks: Ranks, say: Callable[[str], None]) -> Iterator[Machinery]:
    """When the block ends, a user's own model holds the trained weights and is a plain module again."""
    settings, users, own, origin = plan.settings, plan.deepspeed, plan.own, plan.origin
    start_deepspeed()
    config = build_config(users, settings.engine, settings.training.micro_batch_size, ranks.device)
    schedule = scheduler_of(users, settings.schedule) if users.scheduler else partial(learning_rate, settings.schedule)
    with ExitStack() as cleanup:
        model: nn.Module
        if own.model is None:
            with born_sharded(config):
                model = built_in_model(settings.model, plan.data.labels)
        else:
            with ranks.together():
                model = own.build_model(settings.model, settings.training.seed)
        loaded = set(shapes := shapes_of(model))
        if origin.checkpoint:
            origin.checkpoint.check_fits(shapes, origin.way_out)
        elif origin.pretrained:
            loaded = choose_tensors(origin.pretrained, shapes, plan.data.labels, settings.checkpoints, say)
        phase = own.phase_of(model)
        adam = Adam(settings.optimizer, users.offloads("optimizer"), ranks, say)

        borrowed = (
            None if own.model is None else BorrowedModel(model, hardware.DTYPES[settings.engine.precision], ranks)
        )
        tune(model, bool(settings.engine.compile), settings.engine.checkpoint_activations)
        loss_scale = LossScale(settings.loss_scale) if settings.engine.precision == "fp16" else None
        timers = Timers(ranks.device)
        engine = DeepSpeedEngine(phase, config, settings.optimizer, adam, schedule, loss_scale, timers, ranks)
        cleanup.callback(engine.close)

        initial: TensorSource = borrowed or InitialWeights(settings.model, settings.training.seed)
        engine.load_weights(WarmStart(origin.weights, initial, loaded) if origin.weights else initial)
        if borrowed:
            borrowed.forget_initial_weights()
        can_gather = ranks.size == 1  # after an error, the other ranks may not be there to gather from
        try:
            yield Machinery(model, engine, timers, adam.name)
            can_gather = True
        finally:
            if borrowed and can_gather:
                weights = list(engine.whole_weights())
                cleanup.close()
                borrowed.give_back(weights)
            if settings.engine.compile:
                torch.compiler.reset()  # torch would stop compiling after the eighth model of one process
