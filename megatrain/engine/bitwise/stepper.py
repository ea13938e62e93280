"""The passes and the step of a bitwise run, which are the same on both engines."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from megatrain.contracts import MicroBatch
from megatrain.engine.bitwise.borders import mark_borders
from megatrain.engine.bitwise.buckets import width_of
from megatrain.engine.bitwise.gradients import GradientSums
from megatrain.engine.bitwise.norm import convert_, grid_of_squares, norm_over
from megatrain.engine.optimizer import StepArgs
from megatrain.engine.shards import buffers_of, shape_of
from megatrain.engine.stepper import PhaseSpec, Stepper
from megatrain.errors import InputError
from megatrain.models.calling import has_static_graph
from megatrain.models.compile import hidden_matrices
from megatrain.monitor.timers import Timers
from megatrain.optim.contract import Shard
from megatrain.parallel.placement import Placement
from megatrain.utils import torch_private


class ShardedWeights(Protocol):
    """ZeRO-3's weights, which are gathered whenever a module needs them."""

    def run_of(self, parameter: Tensor) -> Tensor:
        """Return this rank's run of a parameter, with its padding."""

    def in_forward_pass(self) -> AbstractContextManager[Any]: ...

    def end_backward_pass(self) -> None: ...

    def refresh(self) -> None:
        """Drop what was gathered, since the runs have changed."""

    def close(self) -> None: ...


class BitwiseStepper(Stepper):
    """Takes a bitwise run's steps on fp32 masters of its own. From ZeRO-1 on, ranks have equal runs of each."""

    def __init__(
        self,
        spec: PhaseSpec,
        placement: Placement,
        timers: Timers,
        micro_batch_size: int,
        stage: int = 0,
        shard_weights: Callable[[nn.Module], ShardedWeights] | None = None,
    ) -> None:
        super().__init__(spec, placement, timers)
        self.objective.averages_gradients = False
        self._norm_in_step = self._gradient_norm
        self._micro_batch_size = micro_batch_size
        self._stage = stage
        self._sharded = shard_weights(self.objective) if shard_weights else None
        self._has_checked_buffers = False
        model = self.phase.module
        names: dict[Tensor, str] = {each: name for each, name in self.trainable.items() if width_of(each, 1)}
        narrow: set[Tensor] = set(map(model.get_parameter, hidden_matrices(model)))
        if not has_static_graph(model):
            self._hooks += mark_borders(model)
        self._sums = GradientSums(names, narrow, placement, stage, overlaps=has_static_graph(model))
        self._runs: dict[Tensor, Tensor] = {}  # of the weights that the passes use
        self._shards: dict[Tensor, Shard] = {each: self._shard_of(name, each) for name, each in self.parameters.items()}
        for group in self._optimizer.param_groups:
            group["params"] = [self._shards[each].master for each in group["params"] if each in names]
        self._register_shards([shard for shard in self._shards.values() if shard.length])

    def call(self, batch: MicroBatch, forward_override: Callable[..., Any] | None = None) -> Any:
        with self._sharded.in_forward_pass() if self._sharded else nullcontext():
            return self.objective(batch, forward_override)

    @torch.no_grad()
    def refresh(self) -> None:
        if rounded := [each for each, run in self._runs.items() if run is not self._shards[each].master]:
            masters = [self._shards[each].master for each in rounded]
            torch_private.foreach_copy_([self._runs[each] for each in rounded], masters)
        if self._sharded:
            self._sharded.refresh()
            return
        for bucket in self._sums.buckets:
            if bucket.parts > 1:
                bucket.share_weights(self._runs)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | self._sums.grids.state_dict()

    def load_state_dict(self, state: dict[str, Any], with_moments: bool) -> None:
        super().load_state_dict(state, with_moments)
        self._sums.grids.load_state_dict(state)

    def close(self) -> None:
        super().close()
        if self._sharded:
            self._sharded.close()

    def _shard_of(self, name: str, parameter: Tensor) -> Shard:
        ranks, shape, trains = self._placement.holders(name), shape_of(parameter), parameter.requires_grad
        is_cut = self._stage == 3 or (self._stage > 0 and trains)
        width = width_of(parameter, ranks.size if is_cut else 1)
        start = min(ranks.rank * width, math.prod(shape)) if is_cut else 0
        length = min(width, math.prod(shape) - start)
        run = (self._sharded.run_of(parameter) if self._sharded else parameter.data.view(-1)[start:])[:length]
        self._runs[parameter] = run
        return Shard(name, shape, start, length, run.float() if trains else run, 0, not is_cut, trains)

    def _on_gradient(self, parameter: Tensor) -> None:
        if parameter not in self._sums.bucket_of or self._sums.take(parameter):
            super()._on_gradient(parameter)

    def _passes(self, micro_batches: Sequence[MicroBatch]) -> None:
        """Take the passes, and again on every rank if a gradient outgrows its grid, as all do at first."""
        grids = self._sums.grids
        # Each context rank has a gradient of each micro-batch, and so has each end of a pipeline for a tied weight.
        self._summands = math.ceil(self.objective.examples / self._micro_batch_size) * self._mesh.context.size
        self._summands *= min(2, self._mesh.pipeline.size)
        with self._leaving_buffers_alone():
            self._peaks = self._summed(micro_batches)
        while self._is_finite and grids.widen_for(self._peaks):
            self.objective.begin(micro_batches)
            self._peaks = self._summed(micro_batches)

    def _summed(self, micro_batches: Sequence[MicroBatch]) -> dict[str, float]:
        def backward(objective: Tensor, batch: MicroBatch) -> None:
            self._sums.begin_pass(is_last=batch is micro_batches[-1], is_filler=not batch.examples)
            self._backward(objective)

        with self._timing("optimizer"):
            self._sums.begin(self._summands)
        self._run_passes(micro_batches, backward)
        with self._timers("all-reduce"):
            return self._sums.finish()

    def _backpropagate(self, objective: Tensor) -> None:
        objective.backward()
        self._sums.end_pass()
        if self._sharded:
            self._sharded.end_backward_pass()

    @property
    def _is_finite(self) -> bool:
        return all(map(math.isfinite, self._peaks.values()))

    def _gradient_norm(self) -> float:
        """Give the masters their gradients, which take the place of the sums, and return the norm."""
        if not self._is_finite:
            return math.inf
        halves, units = {}, {}
        for parameter, scale in self._sums.scales.items():
            shard = self._shards[parameter]
            sums = self._sums.bucket_of[parameter].own_sums(parameter)
            shard.master.grad = gradient = sums.view(torch.float32)[: shard.length]
            factor = 1 / scale / self._mesh.context.size
            grid = grid_of_squares(self._summands * (self._peaks[shard.name] * scale + 1))
            squares = convert_(sums, gradient, factor, grid)
            if self._counts_in_the_norm(shard):
                halves[shard.name], units[shard.name] = squares, grid / scale**2
        return norm_over(self._mesh.world, self._sums.all_names, halves, units) / self._mesh.context.size

    def _apply(self, step_args: StepArgs) -> None:
        self._optimizer.step()
        self._sums.grids.learn(self._peaks if self._is_finite else {})
        if step_args.accepted:
            self.refresh()

    @contextmanager
    def _leaving_buffers_alone(self) -> Iterator[None]:
        """Refuse, in this process's first iteration, a model whose passes change its stored state."""
        if self._has_checked_buffers:
            yield
            return
        before = {name: buffer.clone() for name, buffer in buffers_of(self.phase.module).items()}
        yield
        self._has_checked_buffers = True
        now = buffers_of(self.phase.module)
        with self._mesh.world.together():
            if changed := next((name for name in before if not torch.equal(before[name], now[name])), None):
                raise InputError(
                    f"--bitwise can't hold for {changed}, which each pass updates, as batch norm does its statistics; "
                    "use a layer with no such state, such as GroupNorm, or remove --bitwise"
                )
