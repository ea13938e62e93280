"""Builds the model and its engine, and puts the starting weights in."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass

import torch
from torch import nn

from megatrain.checkpoint.stored_model import StoredModel
from megatrain.contracts import Phase, TensorSource
from megatrain.convert.bases import Base, OverBase
from megatrain.convert.sources import Source
from megatrain.distributed.ranks import Ranks
from megatrain.engine.backends import Backend, start_backend
from megatrain.engine.contract import Engine
from megatrain.engine.optimizer import ParamGroups
from megatrain.engine.phased import PhasedEngine
from megatrain.engine.shards import shapes_of
from megatrain.engine.stepper import PhaseSpec
from megatrain.engine.user_model import UserModel
from megatrain.errors import InputError
from megatrain.memory.model_sizes import ParamCounts, count_parameters
from megatrain.models.compile import prepare_compiler, tune
from megatrain.models.deferred import DeferredWeights
from megatrain.models.initial_weights import InitialWeights
from megatrain.models.lora import InitialUpdates, merge_updates
from megatrain.models.transformer import built_in_model
from megatrain.monitor.timers import Timers
from megatrain.optim.loss_scale import LossScale
from megatrain.optim.rates import rate_scales
from megatrain.parallel.placement import Placement, allocate, place
from megatrain.training.distillation.loss import distilling
from megatrain.training.prepare import RunSpec
from megatrain.training.replica import is_worth_dividing, load_replica
from megatrain.training.warm_start import (
    WarmStart,
    add_lora,
    choose_tensors,
    freeze,
    grown_tensors,
    starting_weights,
    thawing_afterwards,
)
from megatrain.utils import hardware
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

    @property
    def names_in_base(self) -> set[str]:
        """The stored names of the tensors that checkpoints leave out."""
        return self.base.stored_names if self.base else set()


@contextmanager
def running_engine(run_spec: RunSpec, ranks: Ranks, say: Callable[[str], None]) -> Iterator[ModelBundle]:
    """Yield the model on its engine. Afterwards a user's model is plain and trained, unless it was born sharded."""
    settings = run_spec.settings
    code = run_spec.code
    start_point = run_spec.start_point
    backend = start_backend(settings, run_spec.deepspeed, ranks, say)
    timers = Timers(ranks.device)
    if settings.engine.compile:
        prepare_compiler(host=ranks.rank // ranks.local_size)
    with ExitStack() as cleanup:
        fixed_shapes = run_spec.has_fixed_shapes
        is_deterministic = settings.engine.deterministic_mode or settings.engine.bitwise
        cleanup.enter_context(using_kernels(settings.engine.tf32, is_deterministic, fixed_shapes))
        if settings.engine.bitwise and ranks.device.type == "cpu":
            cleanup.enter_context(using_threads(settings.engine.bitwise_threads))
        weights = starting_weights(start_point, settings, is_built_in=code.model is None)
        is_sharded = settings.engine.zero_stage == 3
        deferred = DeferredWeights(skips_draws=code.builds_foreign)
        is_deferred = code.builds_foreign or (code.model is not None and is_sharded and ranks.size > 1)
        deferring = deferred if is_deferred else nullcontext()
        model, loaded = _build(run_spec, weights, ranks, say, cleanup, deferring)
        base = _freeze(model, run_spec, loaded - grown_tensors(weights))
        updates = InitialUpdates(model, shapes_of(model), settings.training.seed)
        if start_point.checkpoint and start_point.weights:
            start_point.weights.check_fits(shapes_of(model), start_point.way_out)
            loaded |= updates.names
        whole = count_parameters(model, settings.optimizer.optimizer)
        model, placement = place(model, backend.mesh)
        with ranks.together():
            if not any(parameter.requires_grad for parameter in model.parameters()):
                raise InputError(f"--freeze leaves stage {backend.mesh.pipeline.rank} nothing to train; use fewer")
        if code.model is None:
            with backend.sharding() as shard:
                allocate(model, placement, backend.dtype, shard)
        with ranks.together(), deferring:  # a task may copy the model
            phases = code.phases_of(model)
        if run_spec.teacher:
            phases = [distilling(phases[0], _teacher(run_spec, run_spec.teacher.model, backend), settings.distillation)]
        phase_specs = _phase_specs(phases, model, run_spec, backend, placement)

        modules = [phase.module for phase in phases]
        user_model = None
        if code.model is not None:
            deferred.settle(model)
            user_model = UserModel(model, modules, deferred, loaded if weights else (), backend, is_sharded)
        closing = cleanup.enter_context(ExitStack())
        steppers = []
        for module, spec in zip(modules, phase_specs, strict=True):
            tune(
                module,
                bool(settings.engine.compile),
                settings.engine.recomputation,
                fixed_shapes,
                on_gpu=ranks.device.type == "cuda",
            )
            steppers.append(backend.stepper(spec, placement, timers))
            closing.callback(steppers[-1].close)
        engine = PhasedEngine(model, steppers, placement)

        # Each tensor comes from the stored weights if they have it, and else is initialised.
        initial: TensorSource = user_model or InitialWeights(settings.model, settings.training.seed)
        initial = WarmStart(updates, initial, updates.names)
        engine.load_weights(WarmStart(weights, initial, loaded) if weights else initial)
        if user_model:
            user_model.forget_initial_weights()
        can_gather = ranks.size == 1  # after an error, the other ranks may not be there to gather from
        try:
            yield ModelBundle(model, whole, engine, backend, phase_specs, timers, base)
            can_gather = True
        finally:
            if user_model and user_model.is_given_back and can_gather:
                trained = [(name, values.cpu()) for name, values in engine.whole_weights()]
                closing.close()
                user_model.give_back(trained)
                merge_updates(model)
            if settings.engine.compile:
                torch.compiler.reset()  # torch would stop compiling after the eighth model of one process


def _build(
    run_spec: RunSpec,
    weights: StoredModel | None,
    ranks: Ranks,
    say: Callable[[str], None],
    cleanup: ExitStack,
    deferring: AbstractContextManager[object],
) -> tuple[nn.Module, set[str]]:
    """Return the whole model, on the meta device if it is built in, and the names of the tensors to load."""
    settings = run_spec.settings
    model = nn.Module()
    if run_spec.code.model is None:
        with torch.device("meta"):
            model = built_in_model(settings.model, run_spec.data.labels)
    else:
        with ranks.together(), deferring:
            model = run_spec.code.build_model(settings.model, settings.training.seed)
        cleanup.enter_context(thawing_afterwards(model))
    loaded = set(shapes_of(model))
    if weights and run_spec.start_point.pretrained:
        loaded = choose_tensors(weights, shapes_of(model), run_spec.data.labels, settings.checkpoints, say)
    with torch.device("meta" if run_spec.code.model is None else "cpu"):
        add_lora(model, settings.freezing, run_spec.start_point.checkpoint)
    return model, loaded


def _teacher(run_spec: RunSpec, stored: StoredModel, backend: Backend) -> nn.Module | None:
    """Load the teacher on the ranks that compute the loss. One of `transformers` is run unevenly, so it stays whole."""
    mesh = backend.mesh
    dtype = hardware.DTYPES[run_spec.settings.engine.precision]
    is_divided = stored.is_built_in and is_worth_dividing(stored, dtype, mesh.replicas)
    with mesh.world.together():
        return load_replica(stored, dtype, mesh.replicas, is_divided) if mesh.is_last_stage else None


def _phase_specs(
    phases: Sequence[Phase], model: nn.Module, run_spec: RunSpec, backend: Backend, placement: Placement
) -> list[PhaseSpec]:
    if run_spec.settings.engine.bitwise and len(phases) > 1:
        raise InputError("--bitwise may take an iteration's passes twice, which several phases can't; remove it")
    phase_specs = []
    precision = run_spec.settings.engine.precision
    for phase, settings in zip(phases, run_spec.settings_of_phases(phases), strict=True):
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
