"""Lists the layouts of a workload that fit its hardware. All keep the global batch, and so the loss curve."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

from megatrain.config.compat.deepspeed_json import DeepSpeedJson
from megatrain.config.layouts import highest_stage, obstacle_to
from megatrain.config.options import Choice
from megatrain.config.settings import ParallelSettings
from megatrain.memory.footprint import Footprint, footprint_of
from megatrain.memory.workload import Workload
from megatrain.utils.cards import Card

_MOST_RANKS = 2**15
_FEWEST_POSITIONS = 1024  # on a context rank. With fewer, its products are too small to reach their usual rate


@dataclass(frozen=True)
class Hardware:
    card: Card
    memory: float  # for each rank
    host_memory: float  # to which each rank may offload

    def fits(self, work: Workload, footprint: Footprint) -> bool:
        return footprint.needed <= self.memory and not (work.offloads_any and footprint.on_host > self.host_memory)


def rank_counts(work: Workload, card: Card) -> Iterator[int]:
    """Yield the workload's own count of ranks, and then larger ones over which its batch can be divided."""
    yield work.ranks
    splits = [2**power for power in range(8)] if _can_split(work) else [1]
    counts = {data * split for data in _divisors(work.settings.training.global_batch_size) for split in splits}
    in_whole_hosts = (count for count in counts if count < card.per_host or count % card.per_host == 0)
    yield from sorted(count for count in in_whole_hosts if work.ranks < count <= _MOST_RANKS)


def fitting_layouts(work: Workload, hardware: Hardware) -> Iterator[tuple[Workload, Footprint]]:
    settings = work.settings
    for parallel in _splits(work, hardware.card):
        if not all(part.counts.trainable for part in work.outline.parts(settings.model, parallel)):
            continue
        batches = list(_batches(work, work.ranks // parallel.ranks_for_a_sample))
        # Ranks that could as well take whole samples gain nothing by dividing them.
        batches = [(size, passes) for size, passes in batches if math.gcd(size, parallel.context_parallel_size) == 1]
        for (config, stage), recomputation in product(_shardings(work, parallel), ["none", "selective", "full"]):
            granularity = None if recomputation == "none" else recomputation
            engine = replace(
                settings.engine, zero_stage=stage, recompute_granularity=granularity, checkpoint_activations=False
            )
            if work.source.obstacle_to(replace(settings, engine=engine, parallel=parallel)):
                continue
            is_too_large = False
            for size, passes in batches:
                if is_too_large and passes > 1:  # only a single pass may still fit, since it sums no gradients
                    continue
                training = replace(settings.training, micro_batch_size=size, gradient_accumulation_steps=passes)
                changed = replace(settings, training=training, engine=engine, parallel=parallel)
                trial = replace(work, settings=changed, deepspeed=config)
                footprint = footprint_of(trial)
                is_too_large = not hardware.fits(trial, footprint)
                if not is_too_large:
                    yield trial, footprint


def _batches(work: Workload, data_ranks: int) -> Iterator[tuple[int, int]]:
    """Yield each micro-batch size that these ranks can take, with its passes. A bitwise run may leave some idle."""
    total = work.settings.training.global_batch_size
    for size in _divisors(total):
        passes, idle = divmod(total // size, data_ranks)
        if passes and (work.settings.engine.bitwise or not idle):
            yield size, passes + bool(idle)


def _can_split(work: Workload) -> bool:
    """Return whether the run takes a pipeline, which of all splits asks least of a model."""
    as_a_pipeline = replace(work.settings, parallel=ParallelSettings(pipeline_model_parallel_size=2))
    return work.settings.engine.engine != "ddp" and not work.source.obstacle_to(as_a_pipeline)


def _splits(work: Workload, card: Card) -> Iterator[ParallelSettings]:
    """Yield the splits that a run accepts. Tensor ranks share a host, and divide the heads evenly."""
    settings = work.settings
    model = settings.model
    divisors = _divisors(work.ranks) if _can_split(work) else [1]
    by_heads = [size for size in divisors if size == 1 or model.num_attention_heads % size == 0]
    most_context = 1 if settings.infilling.mem_length else settings.data.seq_length // _FEWEST_POSITIONS
    for tensor, stages, context, expert in product(
        [size for size in by_heads if card.per_host % size == 0],
        [size for size in divisors if size <= model.num_layers],
        [size for size in divisors if size <= max(1, most_context)],
        [size for size in divisors if model.num_experts % size == 0],
    ):
        parallel = replace(
            settings.parallel,
            tensor_model_parallel_size=tensor,
            pipeline_model_parallel_size=stages,
            num_layers_per_virtual_pipeline_stage=None,
            context_parallel_size=context,
            expert_parallel_size=expert,
        )
        if parallel.fewest_ranks > 1 and obstacle_to(parallel, 0, work.ranks, model):
            continue
        if not any(_batches(work, work.ranks // parallel.ranks_for_a_sample)):
            continue
        yield parallel
        if stages > 1 and model.num_layers % stages == 0:
            for chunk in _divisors(model.num_layers // stages)[:-1]:
                yield replace(parallel, num_layers_per_virtual_pipeline_stage=chunk)


def _shardings(work: Workload, parallel: ParallelSettings) -> Iterator[tuple[DeepSpeedJson, int]]:
    """Yield each ZeRO stage with the run's own DeepSpeed config, and then the shipped configs that may replace it."""
    own = work.deepspeed
    highest = 0 if work.settings.engine.engine == "ddp" else highest_stage(parallel)
    lowest = 3 if own.offloads("param") else 1 if own.offloads("optimizer") else 0
    refuses_stage_3 = work.tunable("zero_hpz_partition_size") > 1 and parallel.fewest_ranks > 1
    yield from ((own, stage) for stage in range(lowest, min(highest, 2 if refuses_stage_3 else 3) + 1))
    if own.scheduler or own.monitors:  # no flag can stand for these
        return
    if own.choices or own.rest.get("zero_optimization"):
        yield from ((_shipped(own, stage, False), stage) for stage in range(highest + 1))
    if work.device == "cuda" and not work.settings.engine.bitwise:
        yield from ((_shipped(own, stage, True), stage) for stage in range(2, highest + 1))


def _shipped(own: DeepSpeedJson, stage: int, offloads: bool) -> DeepSpeedJson:
    name = f"ds_configs/zero{stage}{'_offload' if offloads else ''}.json"
    offloaded = ["offload_optimizer", "offload_param"][: stage - 1] if offloads else []
    rest = {**own.rest, "zero_optimization": {key: {"device": "cpu"} for key in offloaded}}
    return DeepSpeedJson(name, {"zero_stage": Choice(stage, name)}, rest=rest)


def _divisors(number: int) -> list[int]:
    small = [size for size in range(1, int(number**0.5) + 1) if number % size == 0]
    return sorted({*small, *(number // size for size in small)})
