"""A plan's needs in memory, and the advice for when they are not met."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import nn

from megatrain.distributed.ranks import Ranks
from megatrain.errors import MegatrainError
from megatrain.memory.advice import advice_for, readable
from megatrain.memory.footprint import Part, Workload, footprint_of
from megatrain.memory.model_sizes import count_parameters
from megatrain.models.transformer import built_in_model
from megatrain.parallel.mesh import Mesh
from megatrain.training.prepare import RunSpec
from megatrain.training.warm_start import add_lora, freeze, grown_tensors, starting_weights
from megatrain.utils import hardware

_LESS_THAN_WHAT_FAILED = 0.8


def workload_of(run_spec: RunSpec, ranks: int, device: str) -> Workload:
    settings = run_spec.settings
    data = run_spec.data
    optimizer = run_spec.settings.optimizer.optimizer
    whole = count_parameters(_outline(run_spec), optimizer)
    parts = [Part(whole, 0, range(settings.model.num_layers))]
    if settings.parallel.describe():
        # These import torch's compiler, which takes longer than the forecast.
        from megatrain.parallel.pipeline import layers_by_stage
        from megatrain.parallel.placement import place

        stages = layers_by_stage(settings.model, settings.parallel.pipeline_model_parallel_size, not data.labels)
        parts = []
        for stage in sorted({0, stages.index(max(stages, key=len)), len(stages) - 1}):
            model, _ = place(_outline(run_spec), Mesh.imagined(settings.parallel, ranks, stage))
            parts.append(Part(count_parameters(model, optimizer), stage, stages[stage]))
    validates = bool((data.validation or data.test) and settings.reports.eval_iters) or any(
        each is not None for each in data.held_out
    )
    zero = run_spec.deepspeed.rest.get("zero_optimization", {})
    return Workload(settings, zero, whole, parts, ranks, device, run_spec.code.model is None, validates)


def _outline(run_spec: RunSpec) -> nn.Module:
    """Build the model on the meta device."""
    settings = run_spec.settings
    with torch.device("meta"):
        model: nn.Module = (
            built_in_model(settings.model, run_spec.data.labels)
            if run_spec.code.model is None
            else run_spec.code.build_model(settings.model, settings.training.seed)
        )
        pretrained = set(model.state_dict()) - {"score.weight"}  # a classifier's output layer is new
        add_lora(model, settings.freezing)
    if settings.freezing.lora_rank:
        pretrained -= grown_tensors(starting_weights(run_spec.start_point, settings, run_spec.code.model is None))
    freeze(model, settings.freezing, pretrained)
    return model


@contextmanager
def minding_memory(run_spec: RunSpec, ranks: Ranks, say: Callable[[str], None]) -> Iterator[None]:
    """Warn before, since a host that runs out kills the process without a word, and advise after."""
    work = workload_of(run_spec, ranks.size, hardware.kind_of(ranks.device)) if run_spec.code.model is None else None
    room = hardware.memory_for_a_rank(ranks.device, ranks.local_size)
    needed = footprint_of(work).peak if work else 0
    if work and needed > room:
        say(f"warning: a rank may need {readable(needed)}; {advice_for(work, room)}")
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not _is_out_of_memory(error):
            raise
        advice = "lower --micro-batch-size, raise --zero-stage on more ranks, or add --recompute-granularity full"
        if work:
            advice = advice_for(work, min(room, _LESS_THAN_WHAT_FAILED * needed))
        raise MegatrainError(f"out of memory on {hardware.describe(ranks.device)}; {advice}") from error


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)
