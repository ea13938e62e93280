"""Builds the model and its engine, and puts the starting weights in."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass

import torch
from torch import nn

from megatrain.contracts import WEIGHTS, Phase
from megatrain.convert.bases import Base, OverBase
from megatrain.convert.sources import Source
from megatrain.distributed.ranks import Ranks
from megatrain.engine.backends import Backend, start_backend
from megatrain.engine.contract import Engine
from megatrain.engine.optimizer import ParamGroups
from megatrain.engine.phased import PhasedEngine
from megatrain.engine.shards import shapes_of
from megatrain.engine.stepper import PhaseSpec
from megatrain.errors import InputError
from megatrain.memory.model_sizes import ParamCounts, count_parameters
from megatrain.models.compile import prepare_compiler, tune
from megatrain.models.fp8.layers import Fp8Layers, training_in_fp8
from megatrain.models.lora import InitialUpdates
from megatrain.monitor.timers import Timers
from megatrain.optim.loss_scale import LossScale
from megatrain.optim.rates import rate_scales
from megatrain.parallel.placement import Placement, place
from megatrain.parallel.sequence import overlapping_exchanges
from megatrain.training.distillation.loss import distilling
from megatrain.training.residence import residence_of
from megatrain.training.run_spec import RunSpec
from megatrain.training.user_code import build_seeded, phases_of
from megatrain.training.warm_start import WarmStart, add_lora, changed_tensors, choose_tensors, freeze, starting_weights
from megatrain.utils import torch_private
from megatrain.utils.garbage import long_lived
from megatrain.utils.kernels import using_kernels, using_threads


@dataclass(frozen=True)
class ModelBundle:
    model: nn.Module  # this rank's part
    whole: ParamCounts  # of the model before it was split
    engine: Engine
    backend: Backend
    phases: Sequence[PhaseSpec]
    timers: Timers
    base: Base | None  # which keeps the frozen tensors, so that checkpoints need not
    fp8: Fp8Layers | None

    @property
    def names_in_base(self) -> set[str]:
        """The stored names of the tensors that checkpoints leave out."""
        return {WEIGHTS + name for name in self.base.tensors} if self.base else set()


@contextmanager
def running_engine(run_spec: RunSpec, ranks: Ranks, say: Callable[[str], None]) -> Iterator[ModelBundle]:
    """Yield the model on its engine, with its starting weights."""
    settings, start_point = run_spec.settings, run_spec.start_point
    with ExitStack() as cleanup:
        with long_lived(until=cleanup):
            backend = start_backend(settings, run_spec.request.deepspeed, ranks, say)
            cleanup.enter_context(_kernels(run_spec, ranks))
        meanwhile = cleanup.enter_context(ThreadPoolExecutor(1))
        if settings.engine.compile and ranks.device.type == "cpu":  # a failure shows again when a block is compiled
            meanwhile.submit(torch_private.probe_cpp_compiler)
        residence = residence_of(run_spec.model_source, settings, backend)
        timers = Timers(ranks.device)
        weights = starting_weights(start_point, settings, run_spec.model_source, run_spec.data.gained_ids)
        with ranks.together(), residence.building():
            model = build_seeded(run_spec.model_source, settings.model, run_spec.data.labels, settings.training.seed)
        cleanup.enter_context(residence.keeping(model))
        loaded = set(shapes_of(model))
        if weights and start_point.pretrained:
            loaded = choose_tensors(weights, shapes_of(model), run_spec.data.labels, settings.checkpoints, say)
        fp8 = None
        if settings.engine.fp8_format:
            with ranks.together():
                fp8 = cleanup.enter_context(training_in_fp8(model, settings.engine, ranks.device))
        with torch.device(residence.device):
            add_lora(model, settings.freezing, start_point.checkpoint)
        base = _freeze(model, run_spec, loaded - changed_tensors(weights))
        updates = InitialUpdates(model, shapes_of(model), settings.training.seed)
        if start_point.checkpoint and start_point.weights:
            start_point.weights.check_fits(shapes_of(model), start_point.way_out)
            loaded |= updates.names
        whole = count_parameters(model, settings.optimizer.optimizer)

        model, placement = place(model, backend.mesh)
        with ranks.together():
            if not any(parameter.requires_grad for parameter in model.parameters()):
                raise InputError(f"--freeze leaves stage {backend.mesh.pipeline.rank} nothing to train; use fewer")
        with residence.placed(model, placement), ranks.together():
            phases = phases_of(run_spec.task, model)
        if run_spec.teacher:
            phases = [distilling(phases[0], run_spec.teacher.model, settings, backend.mesh)]
        phase_specs = _phase_specs(phases, model, run_spec, backend, placement)
        initial = residence.initial_weights(model, [phase.module for phase in phases], loaded if weights else ())

        if settings.parallel.tp_comm_overlap:
            cleanup.enter_context(overlapping_exchanges(backend.mesh))
        closing = cleanup.enter_context(ExitStack())
        steppers = []
        for spec in phase_specs:
            compiles, recomputation = bool(settings.engine.compile), settings.engine.recomputation
            tune(spec.phase.module, compiles, recomputation, run_spec.has_fixed_shapes, ranks.device.type == "cuda")
            steppers.append(backend.stepper(spec, placement, timers))
            closing.callback(steppers[-1].close)
        engine = PhasedEngine(model, steppers, placement)
        if settings.reports.log_layer_stats:
            engine.measure_layers()
        if settings.guards.qk_clip:
            with ranks.together():
                engine.clip_logits(settings.guards.qk_clip_threshold)

        # Each tensor comes from the stored weights if they have it, and else is initialised.
        initial = WarmStart(updates, initial, updates.names)
        with timers("restoring", on_host=True):
            engine.load_weights(WarmStart(weights, initial, loaded) if weights else initial)
        meanwhile.shutdown()
        with residence.training(model, engine, closing.close):
            yield ModelBundle(model, whole, engine, backend, phase_specs, timers, base, fp8)


@contextmanager
def _kernels(run_spec: RunSpec, ranks: Ranks) -> Iterator[None]:
    """Set torch's kernels, threads and compiler up for the run, and put them back afterwards."""
    engine = run_spec.settings.engine
    fixes_threads = engine.bitwise and ranks.device.type == "cpu"
    with (
        using_kernels(engine.tf32, engine.deterministic_mode or engine.bitwise, run_spec.has_fixed_shapes),
        using_threads(engine.bitwise_threads) if fixes_threads else nullcontext(),
        ExitStack() as cleanup,
    ):
        if engine.compile:
            prepare_compiler(host=ranks.rank // ranks.local_size)
            cleanup.callback(torch.compiler.reset)  # torch would stop compiling after the eighth model of one process
        yield


def _phase_specs(
    phases: Sequence[Phase], model: nn.Module, run_spec: RunSpec, backend: Backend, placement: Placement
) -> list[PhaseSpec]:
    if run_spec.settings.engine.bitwise and len(phases) > 1:
        raise InputError("--bitwise may take an iteration's passes twice, which several phases can't; remove it")
    phase_specs = []
    precision = run_spec.settings.engine.precision
    for phase, settings in zip(phases, run_spec.settings_of(phases), strict=True):
        own = set(phase.module.parameters())
        optimizer = settings.optimizer
        parameters = {name: parameter for name, parameter in model.named_parameters() if parameter in own}
        scales = rate_scales(model, settings)
        groups = ParamGroups(phase.module, parameters, settings, backend.adam(optimizer), precision, placement, scales)
        loss_scale = LossScale(settings.loss_scale) if precision == "fp16" else None
        schedule = backend.schedule(settings.schedule)
        alone, router_weight = len(phases) == 1, run_spec.settings.training.router_aux_loss_coef
        phase_specs.append(PhaseSpec(phase, parameters, optimizer, groups, schedule, loss_scale, alone, router_weight))
    return phase_specs


def _freeze(model: nn.Module, run_spec: RunSpec, loaded: set[str]) -> Base | None:
    weights = run_spec.start_point.weights
    if isinstance(weights, OverBase) and run_spec.start_point.checkpoint:
        freeze(model, run_spec.settings.freezing, weights.base.tensors)
        return weights.base
    frozen = freeze(model, run_spec.settings.freezing, loaded) & loaded
    pretrained = run_spec.start_point.pretrained
    return Base(Source.of(pretrained), frozen) if pretrained and frozen else None
