"""The peak memory of one rank, by kind."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from megatrain.config.compat.deepspeed_json import CPU_BUCKET
from megatrain.config.settings import Settings
from megatrain.memory.model_sizes import ParamCounts, activation_bytes, element_bytes, logit_bytes
from megatrain.utils.hardware import gives_memory_back

_MB = 2**20
# On a CPU these were fitted by benchmarks/memory.py. On a GPU they are allowances for CUDA's and NCCL's own memory.
_RUNTIME = {"cpu": 400 * _MB, "cuda": 1500 * _MB}
_COMPILER = {"cpu": 100 * _MB, "cuda": 0}
_UNUSED = {"cpu": 0.3, "cuda": 0.1}  # for each byte that comes and goes, what the allocator holds in gaps

_DEFAULTS = {
    "reduce_bucket_size": 5e8,
    "stage3_max_reuse_distance": 1e9,
    "stage3_prefetch_bucket_size": 5e7,
    "zero_hpz_partition_size": 1,
}


@dataclass(frozen=True)
class Part:
    """What one rank holds of the model, before ZeRO shards it."""

    counts: ParamCounts
    stage: int
    layers: range


@dataclass(frozen=True)
class Workload:
    """All that a rank's memory depends on. The settings' precision and compiling are settled."""

    settings: Settings
    zero: Mapping[str, Any]  # the user's "zero_optimization"
    counts: ParamCounts  # of the whole model
    parts: Sequence[Part]  # those that may be the largest
    ranks: int
    device: str
    is_built_in: bool  # or else its activations are unknown
    validates: bool

    @property
    def data_ranks(self) -> int:
        return self.ranks // self.settings.parallel.ranks_for_a_sample

    @property
    def replicas(self) -> int:
        """The ranks that ZeRO shards over."""
        return self.data_ranks * self.settings.parallel.sequence_parallel_size

    @property
    def keeps_averages(self) -> bool:
        return self.settings.optimizer.ema_decay > 0

    def share_of(self, counts: ParamCounts) -> float:
        """What ZeRO leaves a rank of its part. Experts have fewer replicas."""
        in_experts = counts.in_experts / max(1, counts.trainable)
        return (1 + in_experts * (self.settings.parallel.expert_parallel_size - 1)) / self.replicas

    def offloads(self, what: str) -> bool:
        return self.zero.get(f"offload_{what}", {}).get("device") == "cpu"

    def tunable(self, key: str) -> float:
        default = CPU_BUCKET if key == "reduce_bucket_size" and self.device == "cpu" else _DEFAULTS[key]
        value = self.zero.get(key)
        return value if isinstance(value, int | float) else default

    @property
    def checkpoint_bytes(self) -> int:
        """Frozen pretrained weights stay where they are."""
        counts, has_base = self.counts, self.settings.checkpoints.load_pretrained
        return 4 * (
            (counts.trainable if has_base else counts.parameters)
            + counts.moments
            + counts.trainable * self.keeps_averages
        )


@dataclass(frozen=True)
class Footprint:
    """Bytes. The kinds are each at their own largest, which they do not all reach at once."""

    weights: int
    gradients: int
    optimizer: int  # the moments and the fp32 masters
    activations: int
    save_buffer: int
    runtime: int
    peak: int  # on the device; on a CPU, of the whole process
    on_host: int  # beside a GPU: what is offloaded, and the save's copy


def footprint_of(work: Workload) -> Footprint:
    """Of the rank that needs most."""
    return max((_footprint(work, part) for part in work.parts), key=lambda footprint: footprint.peak)


def _footprint(work: Workload, part: Part) -> Footprint:
    settings, counts, device, on_cpu = work.settings, part.counts, work.device, work.device == "cpu"
    (weights, gathered), optimizer = _weights(work, counts), _optimizer(work, counts)
    (standing, at_step), offloaded_gradients = _gradients(work, counts), _offloaded_gradients(work, counts)
    save, save_beside_training = _save(work)

    activations = logits = evaluation = 0.0
    if work.is_built_in:
        stages_left = settings.parallel.pipeline_model_parallel_size - part.stage
        if stages_left == 1:
            logits, evaluation = (logit_bytes(settings, device, training) for training in (True, False))
        under_way = min(stages_left, settings.training.gradient_accumulation_steps)
        activations = activation_bytes(settings, device, part.layers, under_way) + logits
    largest = element_bytes(settings) * counts.largest_tensor
    # Before the first backward pass of an iteration, only ZeRO-3 holds room for gradients.
    is_standing = settings.engine.zero_stage == 3 or settings.training.gradient_accumulation_steps > 1
    coming_and_going = max(
        gathered + activations + largest + standing * is_standing,  # at the loss
        gathered + standing + largest * (2 + (work.replicas > 1) + 2 * work.offloads("optimizer")),  # at the embedding
        standing + at_step,
        gathered + evaluation * work.validates,
    )
    unused = 0 if gives_memory_back(device, settings.engine.zero_stage, work.ranks) else _UNUSED[device]
    heap = coming_and_going + unused * (coming_and_going + logits)

    runtime = _RUNTIME[device] + _COMPILER[device] * bool(settings.engine.compile)
    if on_cpu and work.replicas > 1 and settings.engine.zero_stage in (1, 2):
        runtime += element_bytes(settings) * min(counts.trainable, 10**9)  # gloo gathers into a copy of its own
    away = offloaded_gradients + optimizer * work.offloads("optimizer") + weights * work.offloads("param")
    everything = runtime + weights + optimizer + offloaded_gradients
    sizes = {
        "weights": weights + gathered,
        "gradients": standing + at_step + offloaded_gradients,
        "optimizer": optimizer,
        "activations": activations,
        "save_buffer": save,
        "runtime": runtime,
        "peak": everything + max(heap + save_beside_training, save) if on_cpu else everything - away + heap,
        "on_host": 0 if on_cpu else away + save,
    }
    return Footprint(**{kind: round(size) for kind, size in sizes.items()})


def _optimizer(work: Workload, counts: ParamCounts) -> float:
    engine, is_offloaded = work.settings.engine, work.offloads("optimizer")
    is_own_master = engine.precision == "fp32" and engine.zero_stage < 3 and not is_offloaded
    size = 4 * (counts.moments + counts.trainable * ((not is_own_master) + work.keeps_averages))
    size += element_bytes(work.settings) * counts.trainable * (is_offloaded and engine.zero_stage < 3)  # to send back
    return size * (work.share_of(counts) if engine.zero_stage else 1)


def _offloaded_gradients(work: Workload, counts: ParamCounts) -> float:
    return 4 * counts.trainable * work.share_of(counts) * work.offloads("optimizer")


def _save(work: Workload) -> tuple[float, float]:
    """The host's copy of a save, and the largest that is written while training goes on."""
    checkpoints, settings = work.settings.checkpoints, work.settings
    if not checkpoints.save:
        return 0, 0
    save = min(checkpoints.save_buffer_mb * _MB or 2**30, work.checkpoint_bytes / work.ranks)
    interval = min(filter(None, [checkpoints.save_interval, checkpoints.keep_every]), default=math.inf)
    if settings.finetuning.train_data or interval < settings.training.train_iters:
        return save, save * bool(checkpoints.save_buffer_mb)
    has_bests = work.validates and settings.reports.eval_interval < settings.training.train_iters
    return save, min(save, 4 * work.counts.trainable / work.ranks) * has_bests


def _weights(work: Workload, counts: ParamCounts) -> tuple[float, float]:
    """What a rank always holds, and what ZeRO-3 gathers for the passes."""
    size = element_bytes(work.settings)
    if work.settings.engine.zero_stage < 3 or work.replicas == 1:
        return size * counts.parameters, 0
    # The last blocks stay for the backward pass, if it will be back to them within the reuse distance.
    lingering = work.tunable("stage3_max_reuse_distance") / 2
    in_use = work.tunable("stage3_prefetch_bucket_size") + 2 * max(counts.largest_block, counts.largest_tensor)
    host = min(work.tunable("zero_hpz_partition_size"), work.replicas)  # hpZ divides a second copy among these
    share = 1 / work.replicas + (1 / host if host > 1 else 0)
    return size * counts.parameters * share, size * min(counts.parameters, lingering + in_use)


def _gradients(work: Workload, counts: ParamCounts) -> tuple[float, float]:
    """What stands after a backward pass, and what the reduction or the step adds to that."""
    settings, ranks = work.settings, work.replicas
    count, size, stage = counts.trainable, element_bytes(settings), settings.engine.zero_stage
    is_fp32, share = size == 4, 4 * count * work.share_of(counts)
    bucket = size * work.tunable("reduce_bucket_size") * (2 if work.device == "cuda" and ranks > 1 else 1)
    if work.offloads("optimizer"):
        return (size * count if stage == 1 else 0) + bucket, 0
    if stage == 0:
        in_bucket = min(count, 5e8) * (ranks > 1)
        if not is_fp32 and settings.training.gradient_accumulation_steps > 1:
            # The sums are in fp32. DeepSpeed measures a narrow copy, and reduces a narrow copy of its bucket.
            return 4 * count, max(size * count, (4 + size) * in_bucket)
        return size * count, max(4 * count * (not is_fp32), size * in_bucket)
    if stage == 1:
        return (4 * count, share * (1 + (ranks > 1))) if is_fp32 else (6 * count, 0)
    if stage == 2:
        return share + bucket * (ranks > 1 or not is_fp32), share * is_fp32
    return share + bucket, min(share, 4e9)  # a step takes a billion parameters at a time
