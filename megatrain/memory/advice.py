"""Finds the fastest layout that fits a memory budget. It keeps the global batch, and so the loss curve."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

from megatrain.config.layouts import highest_stage
from megatrain.memory.footprint import Workload, footprint_of

# Rough shares of an iteration's time. They only rank the layouts.
_COST_OF_RECOMPUTING = {"none": 0.0, "selective": 0.08, "full": 0.3}
_COST_OF_SHARDING = {"zero0": 0.0, "zero1": 0.01, "zero2": 0.02, "zero3": 0.1}
_COST_OF_OFFLOADING = {"zero2_offload": 0.6, "zero3_offload": 0.9}
_TOKENS_LOST_IN_A_PASS = 200


@dataclass(frozen=True)
class Suggestion:
    ranks: int
    zero_stage: int
    offload: bool
    micro_batch_size: int
    recomputation: str
    peak_memory_bytes: int
    flags: str


def suggest(work: Workload, budget: float) -> Suggestion | None:
    """Return the fastest layout that fits these ranks or, failing that, the fewest more that divide the batch.

    The model's split over ranks stays as it is.
    """
    total = work.settings.training.global_batch_size
    parallel = work.settings.parallel
    counts = range(work.data_ranks, total + 1, parallel.expert_parallel_size)
    for ranks in (count * parallel.ranks_for_a_sample for count in counts if total % count == 0):
        fitting = [each for each in _layouts(replace(work, ranks=ranks)) if each[1].peak_memory_bytes <= budget]
        if fitting:
            return min(fitting, key=lambda each: each[0])[1]
    return None


def advice_for(work: Workload, budget: float) -> str:
    suggestion = suggest(work, budget)
    within = f"{readable(budget)} for each rank"
    if suggestion is None and work.settings.engine.engine == "ddp":
        return f"no layout of --engine ddp fits {within}; leave that flag out, so that ZeRO can divide the model"
    if suggestion is None:
        return f"no layout fits {within}; split the model further, shorten --seq-length, or take a smaller one"
    where = "" if suggestion.ranks == work.ranks else f"start {suggestion.ranks} ranks and "
    needed = readable(suggestion.peak_memory_bytes)
    return f"for the most speed in {within}, {where}use {suggestion.flags}, which needs {needed}"


def readable(size: float) -> str:
    for unit, step in [("TiB", 2**40), ("GiB", 2**30)]:
        if size >= step:
            return f"{size / step:,.2f} {unit}"
    return f"{size / 2**20:,.1f} MiB"


def _layouts(work: Workload) -> Iterator[tuple[float, Suggestion]]:
    """Yield each layout for these ranks, with its cost in speed."""
    settings = work.settings
    share = settings.training.global_batch_size // work.data_ranks
    sizes = [size for size in range(1, share + 1) if share % size == 0]
    configs = _COST_OF_SHARDING | (_COST_OF_OFFLOADING if work.device == "cuda" else {})
    highest = 0 if settings.engine.engine == "ddp" else highest_stage(settings.parallel)
    for config, recomputation, size in product(configs, _COST_OF_RECOMPUTING, sizes):
        stage = int(config[4])
        offload = config in _COST_OF_OFFLOADING
        if stage > highest:
            continue
        offloaded = ["offload_optimizer", "offload_param"][: stage - 1] if offload else []
        training = replace(settings.training, micro_batch_size=size, gradient_accumulation_steps=share // size)
        granularity = None if recomputation == "none" else recomputation
        engine = replace(
            settings.engine, zero_stage=stage, recompute_granularity=granularity, checkpoint_activations=False
        )
        trial = replace(
            work,
            settings=replace(settings, training=training, engine=engine),
            zero={key: {"device": "cpu"} for key in offloaded},
        )
        flags = [
            f"--deepspeed_config ds_configs/{config}.json"
            if offload or settings.sources.deepspeed_config
            else f"--zero-stage {stage}",
            f"--micro-batch-size {size} --global-batch-size {training.global_batch_size}",
        ]
        if granularity:
            flags.append(f"--recompute-granularity {granularity}")
        cost = configs[config] + _COST_OF_RECOMPUTING[recomputation]
        cost += _TOKENS_LOST_IN_A_PASS / (size * settings.data.seq_length)
        cost += (settings.parallel.pipeline_model_parallel_size - 1) / (share // size)
        yield (
            cost,
            Suggestion(work.ranks, stage, offload, size, recomputation, footprint_of(trial).peak, " ".join(flags)),
        )
