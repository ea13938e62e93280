"""The engine on DeepSpeed, at any ZeRO stage and precision."""

import logging
import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from megatrain.config.compat.deepspeed_json import DeepSpeedJson
from megatrain.config.settings import OptimizerSettings, ScheduleSettings, Settings
from megatrain.contracts import MicroBatch
from megatrain.distributed.ranks import Ranks
from megatrain.engine.bitwise.stepper import BitwiseStepper
from megatrain.engine.deepspeed import deepspeed
from megatrain.engine.deepspeed.config import Monitors, build_config, scheduler_of
from megatrain.engine.deepspeed.operators import fastest_adam
from megatrain.engine.deepspeed.overlap import OverlappedReduction, as_buckets
from megatrain.engine.deepspeed.patches import fused_adam, gradients, norms, stage3, start_up, streams, timing
from megatrain.engine.deepspeed.topology import mpu_of
from megatrain.engine.deepspeed.weights import Stage3Weights
from megatrain.engine.deepspeed.zero import (
    BF16Optimizer,
    Stage3Optimizer,
    Stage12Optimizer,
    accumulating_in_fp32,
    find_shards,
    gather_blocks_whole,
    is_offloaded,
    is_reduced_with_block,
    partitioned_gradients,
    refresh_working_copies,
    sharding,
    uses_bf16_optimizer,
)
from megatrain.engine.optimizer import StepArgs
from megatrain.engine.stepper import PhaseSpec, Stepper
from megatrain.models.calling import has_static_graph
from megatrain.monitor.timers import Timers
from megatrain.optim.adam import Adam, torchs_adam
from megatrain.optim.contract import Shard
from megatrain.optim.schedule import Schedule
from megatrain.parallel.mesh import build_mesh
from megatrain.parallel.placement import Placement
from megatrain.utils import hardware


def start_deepspeed() -> None:
    """Set DeepSpeed up for this process. Call it after the ranks have joined."""
    deepspeed.utils.logger.setLevel(logging.ERROR)  # the run's log reports what it would warn of, such as overflows
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)  # its calls, not ours
    warnings.filterwarnings("ignore", r"barrier\(\): using the device under current context")  # which `join` has set
    start_up.adapt_to_cpus()
    fused_adam.launch_less_often()
    deepspeed.init_distributed(auto_mpi_discovery=False, verbose=False)


class DeepSpeedBackend:
    def __init__(self, settings: Settings, users: DeepSpeedJson, ranks: Ranks, say: Callable[[str], None]) -> None:
        start_deepspeed()
        if ranks.is_rehearsed:
            start_up.trust_stand_ins()
        self.mesh = build_mesh(settings.parallel, ranks)
        self.dtype: torch.dtype = hardware.DTYPES[settings.engine.precision]
        self._config = build_config(users, settings.engine, settings.training.micro_batch_size, self.mesh)
        self._users = users
        self._say = say
        self._training = settings.training
        self._engine = settings.engine

    def sharding(self) -> AbstractContextManager[Callable[[nn.Parameter], object]]:
        return sharding(self._config, self.mesh)

    def schedule(self, settings: ScheduleSettings) -> Schedule:
        return Schedule(settings, scheduler_of(self._users, settings) if self._users.scheduler else None)

    def adam(self, settings: OptimizerSettings) -> Adam:
        if self._engine.bitwise:  # the same kernel as under DDP
            return torchs_adam(settings, self.mesh.world.device)
        return fastest_adam(settings, self._users.offloads("optimizer"), self.mesh.world, self._say)

    def stepper(self, spec: PhaseSpec, placement: Placement, timers: Timers) -> Stepper:
        monitors = None
        if self._users.monitors:
            prefix = "" if spec.is_only_phase else f"{spec.phase.name}/"
            monitors = Monitors(self._users, prefix, self._training.global_batch_size, self.mesh.world)
        common = (spec, placement, timers)
        config, stage = deepcopy(self._config), self._engine.zero_stage
        stepper: Stepper
        if self._engine.bitwise:
            sharded = partial(Stage3Weights, model=spec.phase.module, placement=placement, config=config)
            stepper = BitwiseStepper(*common, self._training.micro_batch_size, stage, sharded if stage == 3 else None)
        else:
            stepper = DeepSpeedStepper(*common, config)
        stepper.monitor = monitors
        return stepper

    def timing_collectives(self, timers: Timers) -> AbstractContextManager[None]:
        return timing.timing_collectives(timers, self.mesh.world)


class DeepSpeedStepper(Stepper):
    def __init__(self, spec: PhaseSpec, placement: Placement, timers: Timers, config: dict[str, Any]) -> None:
        super().__init__(spec, placement, timers)
        self._stage = config["zero_optimization"]["stage"]
        self._bucket = config["zero_optimization"]["reduce_bucket_size"]
        self._hooks += gather_blocks_whole(self.phase.module) if self._stage == 3 else []
        self._may_branch = self._mesh.replicas.size > 1 and not has_static_graph(self.phase.module)
        self._cleanup = ExitStack()
        self._cleanup.enter_context(start_up.declaring_splits(self.objective, self.phase.module, placement))
        if uses_bf16_optimizer(config):
            self._optimizer.param_groups = as_buckets(self._optimizer.param_groups, self._mesh.replicas.size)
        with start_up.reducing_by_parameter(), start_up.without_memory_reports(), start_up.without_first_gradients():
            self._deepspeed, *_ = deepspeed.initialize(
                model=self.objective, optimizer=self._optimizer, config=config, mpu=mpu_of(self._mesh)
            )
        self._deepspeed.enable_backward_allreduce = self._stage >= 2
        self._without_waits: Callable[[], AbstractContextManager[None]] = nullcontext
        self._patch(self._deepspeed.optimizer, is_offloaded(config, "optimizer") or is_offloaded(config, "param"))
        self._overlap = None
        if isinstance(self._deepspeed.optimizer, BF16Optimizer):
            self._overlap = OverlappedReduction(self._deepspeed, self.trainable, placement, not self._may_branch)
            self._hooks += self._overlap.hooks
        if self._stage >= 2 and self._may_branch:
            names = {each: name for each, name in self.trainable.items() if not is_reduced_with_block(each)}
            self._order = gradients.ReductionOrder(
                self._deepspeed.optimizer, self.phase.module, names, self._mesh.replicas
            )
        self._register_shards(find_shards(self.parameters, self._deepspeed.optimizer, self._stage, self._mesh.replicas))

    def _patch(self, optimizer: Any, offloads: bool) -> None:
        """Spare DeepSpeed's optimizer its waits, copies and roundings."""
        # On a CPU, where a wait costs nothing, and with offloading, ZeRO's own norm and streams are left as they are.
        is_all_on_gpu = self._mesh.world.device.type == "cuda" and not offloads
        is_zero = isinstance(optimizer, Stage12Optimizer | Stage3Optimizer)
        if is_zero and is_all_on_gpu:
            self._without_waits = partial(streams.without_host_waits, optimizer)
        if is_zero and not is_all_on_gpu:
            norms.correct_gradient_norm(optimizer)
            self._norm_in_step = self._zeros_norm
        else:
            norms.skip_gradient_norm(optimizer)
        if self._stage == 3 and is_all_on_gpu:
            stage3.spare_copies(optimizer, self._mesh.replicas)
        gradients.skip_needless_copies(optimizer, self._mesh.replicas.size)
        if isinstance(optimizer, Stage12Optimizer) and optimizer.dtype != torch.float32:
            gradients.sum_without_averaging(optimizer)
            gradients.free_summed_gradients(optimizer)
            self._gradient_divisor = self._mesh.replicas.size

    def call(self, batch: MicroBatch, forward_override: Callable[..., Any] | None = None) -> Any:
        return self._deepspeed(batch, forward_override)

    def refresh(self) -> None:
        refresh_working_copies(self._deepspeed.optimizer, self._stage)

    def close(self) -> None:
        super().close()
        self._deepspeed.destroy()
        self._cleanup.close()
        start_up.restore_torch()

    def _passes(self, micro_batches: Sequence[MicroBatch]) -> None:
        stage = self._placement.stage
        needs_sums = self._stage == 0 and (len(micro_batches) > 1 or self._mesh.replicas.size > 1 or stage is not None)

        def backward(objective: Tensor, batch: MicroBatch) -> None:
            if self._overlap:
                self._overlap.is_last_pass = batch is micro_batches[-1]
            self._deepspeed.set_gradient_accumulation_boundary(stage is None and batch is micro_batches[-1])
            self._backward(objective)

        with self._without_waits(), accumulating_in_fp32(self.trainable if needs_sums else ()):
            self._run_passes(micro_batches, backward)
        self._deepspeed.set_gradient_accumulation_boundary(True)
        if stage and stage.tied is not None and stage.tied.requires_grad:
            with self._timers("all-reduce"):
                stage.collect_tied_gradient(self._accumulated_gradient(stage.tied))
        if self._overlap:
            with self._timers("all-reduce"):
                self._overlap.finish()
            return
        if self._stage == 1 and self._may_branch:
            gradients.fill_missing_gradients(self._deepspeed.optimizer, self.trainable)
        # Stages 2 and 3 reduce during the backward pass. Stage 1 also cuts its partition here, even on one rank.
        if self._stage == 1 or (self._stage == 0 and self._mesh.replicas.size > 1):
            with self._timers("all-reduce"):
                self._deepspeed.allreduce_gradients(self._bucket)

    def _accumulated_gradient(self, parameter: Tensor) -> Tensor:
        """Return a parameter's gradient so far. Each of DeepSpeed's optimizers keeps it in a place of its own."""
        if self._overlap:
            return self._overlap.gradients[parameter]
        places = (getattr(parameter, name, None) for name in ("grad_accum", "grad"))
        return next(each for each in places if each is not None)

    def _backpropagate(self, objective: Tensor) -> None:
        self._deepspeed.backward(objective, scale_wrt_gas=False)

    def _apply(self, step_args: StepArgs) -> None:
        with self._without_waits():
            self._deepspeed.step()
        if step_args.norm is None:
            # DeepSpeed met an overflow, and never called our optimizer. The model's other parts wait for this norm.
            step_args.norm = self._over_all_parts(math.inf, True)

    def _gradients_of(self, shards: Sequence[Shard]) -> list[Tensor]:
        if self._stage == 0:
            return super()._gradients_of(shards)
        if self._overlap:
            whole = self._overlap.gradients
            return [whole[self.parameters[shard.name]].narrow(0, shard.start, shard.length) for shard in shards]
        parts = partitioned_gradients(self._deepspeed.optimizer)
        return [parts[self.parameters[shard.name]].reshape(-1)[: shard.length] for shard in shards]

    def _zeros_norm(self) -> float:
        """Return the global norm, of which ZeRO has measured this part's over the replicas."""
        return self._over_all_parts(float(self._deepspeed.optimizer._global_grad_norm), self._mesh.replicas.is_first)

    def _over_all_parts(self, norm: float, counts: bool) -> float:
        """Combine the norms of a split model's parts. This rank's is included only if it `counts`."""
        if not self._mesh.is_split:
            return norm
        square = norm**2 if norm >= 0 else math.inf  # NaN, or the -1 that DeepSpeed puts for it
        return math.sqrt(self._mesh.world.sum([square if counts else 0.0])[0])
