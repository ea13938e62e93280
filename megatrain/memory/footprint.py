"""The peak memory of one rank, by kind."""

import math
from dataclasses import dataclass

import torch

from megatrain.memory.activations import activation_bytes, element_bytes, logit_bytes, whole_logit_bytes, widening_bytes
from megatrain.memory.model_sizes import BITWISE_BUCKET_BYTES, ParamCounts, Part
from megatrain.memory.workload import Workload
from megatrain.utils.hardware import computes_natively, gives_memory_back

_MB = 2**20
# On a CPU these were fitted by benchmarks/memory.py. On a GPU they are allowances for CUDA's and NCCL's own memory.
_RUNTIME = {"cpu": 400 * _MB, "cuda": 1500 * _MB}
_COMPILER = {"cpu": 100 * _MB, "cuda": 0}
_UNUSED = {"cpu": 0.3, "cuda": 0.1}  # for each byte that comes and goes, what the allocator holds in gaps


@dataclass(frozen=True)
class Footprint:
    """A rank's memory in bytes. Each kind is given at its own largest, which they do not all reach at once."""

    weights: int
    gradients: int
    optimizer: int  # the moments and the fp32 masters
    activations: int
    teacher: int  # its weights, and what its forward pass holds
    save_buffer: int
    runtime: int
    peak: int  # on the device; on a CPU, of the whole process
    on_host: int  # beside a GPU: what is offloaded, and the save's copy


def footprint_of(work: Workload, stage: int | None = None) -> Footprint:
    """Return the footprint of the rank that needs most, in this pipeline stage or in any."""
    if stage is not None:
        return _footprint(work, work.outline.part_of_stage(work.settings.model, work.settings.parallel, stage))
    return max((_footprint(work, part) for part in work.parts), key=lambda footprint: footprint.peak)


def keeps_fp32_sums(work: Workload) -> bool:
    """Return whether this is ZeRO-1 in bf16, which holds its gradients for good and reduce-scatters them in place."""
    engine = work.settings.engine
    return engine.zero_stage == 1 and engine.precision == "bf16" and not work.offloads("optimizer")


def sent_element_bytes(work: Workload) -> int:
    """Return the size of a gradient's element on its way to the other replicas."""
    return 4 if work.deepspeed.rest.get("communication_data_type", "fp32") == "fp32" else 2


def _footprint(work: Workload, part: Part) -> Footprint:
    settings = work.settings
    counts = part.counts
    device = work.device
    on_cpu = work.device == "cpu"
    (weights, gathered, lingering) = _weights(work, counts)
    optimizer = _optimizer(work, counts)
    (standing, at_step) = _gradients(work, counts)
    offloaded_gradients = _offloaded_gradients(work, counts)
    save, save_beside_training = _save(work)

    activations = logits = evaluation = 0.0
    if work.source.has_fused_loss and part.is_last:
        logits, evaluation = (logit_bytes(settings, device, training) for training in (True, False))
    elif work.has_known_shape and not work.source.has_fused_loss:
        logits = evaluation = whole_logit_bytes(settings)
    if work.has_known_shape:
        activations = activation_bytes(settings, device, part.layers, part.routed, part.stage) + logits
    largest = element_bytes(settings) * min(counts.largest_tensor, counts.trainable)  # of the gradients
    # Of the others, only ZeRO-3 has room for its gradients before a backward pass.
    held = standing if keeps_fp32_sums(work) else 0
    if settings.engine.bitwise:
        held, standing, at_step = _bitwise_gradients(work, counts)
    standing -= held
    is_standing = settings.engine.zero_stage == 3 or settings.training.gradient_accumulation_steps > 1
    copies_of_largest = 3 if work.replicas > 1 else 2
    if work.offloads("optimizer"):
        copies_of_largest += 2
    transient = max(
        gathered + activations + largest + (standing if is_standing else 0),  # at the loss
        lingering + standing + largest * copies_of_largest,  # at the embedding
        standing + at_step,
        gathered + (evaluation if work.validates else 0),
    )
    if settings.engine.zero_stage == 2 and not settings.engine.bitwise:
        # It makes room for all gradients at the first, while the activations are there.
        transient = max(transient, activations - logits + largest + standing)
    if part.is_last and _emulates_bf16(work):  # the output layer's gradient is computed in fp32, beside its own memory
        in_use = min(gathered, lingering + largest)
        transient = max(transient, in_use + activations + 3 * largest + (standing if is_standing else 0))
    unused = 0 if gives_memory_back(device, settings.engine.zero_stage, work.ranks) else _UNUSED[device]
    heap = transient + unused * (transient + logits)
    if unused and on_cpu and work.has_known_shape:
        heap += part.layers * widening_bytes(settings)

    runtime = _RUNTIME[device] + (_COMPILER[device] if settings.engine.compile else 0)
    if on_cpu and work.replicas > 1 and settings.engine.zero_stage in (1, 2) and not settings.engine.bitwise:
        runtime += element_bytes(settings) * min(counts.trainable, 10**9)  # gloo gathers into a copy of its own
    offloaded = offloaded_gradients + (optimizer if work.offloads("optimizer") else 0)
    if work.offloads("param"):
        offloaded += weights
    teacher = _teacher(work) if part.is_last else 0
    everything = runtime + teacher + weights + optimizer + held + offloaded_gradients
    sizes = {
        "weights": weights + gathered,
        "gradients": held + standing + at_step + offloaded_gradients,
        "optimizer": optimizer,
        "activations": activations,
        "teacher": teacher,
        "save_buffer": save,
        "runtime": runtime,
        "peak": everything + max(heap + save_beside_training, save) if on_cpu else everything - offloaded + heap,
        "on_host": 0 if on_cpu else offloaded + save,
    }
    return Footprint(**{kind: round(size) for kind, size in sizes.items()})


def _teacher(work: Workload) -> float:
    """Return what a teacher adds to the ranks that compute the loss. Its logits lie beside the student's."""
    if work.teacher is None:
        return 0
    settings, element = work.settings, element_bytes(work.settings)
    tokens = settings.training.micro_batch_size * settings.data.seq_length
    passing = work.teacher.activation_bytes(element, tokens) + logit_bytes(settings, work.device, False)
    return work.teacher.weight_bytes(element, work.replicas) + passing


def _emulates_bf16(work: Workload) -> bool:
    is_bf16_on_cpu = work.device == "cpu" and work.settings.engine.precision == "bf16"
    return is_bf16_on_cpu and not computes_natively("bf16", torch.device("cpu"))


def _optimizer(work: Workload, counts: ParamCounts) -> float:
    engine = work.settings.engine
    is_offloaded = work.offloads("optimizer")
    size = work.moment_bytes(counts)
    has_masters = engine.precision != "fp32" or (engine.zero_stage == 3 and not engine.bitwise) or is_offloaded
    if has_masters:  # else the weights are their own
        size += 4 * counts.trainable
    if work.keeps_averages:
        size += 4 * counts.trainable
    if is_offloaded and engine.zero_stage < 3:  # the weights to send back
        size += element_bytes(work.settings) * counts.trainable
    return size * (work.share_of(counts) if engine.zero_stage else 1)


def _offloaded_gradients(work: Workload, counts: ParamCounts) -> float:
    return 4 * counts.trainable * work.share_of(counts) if work.offloads("optimizer") else 0


def _save(work: Workload) -> tuple[float, float]:
    """Return the bytes of the host's copy of a save, and of the largest that is written while training goes on."""
    checkpoints = work.settings.checkpoints
    settings = work.settings
    if not checkpoints.save:
        return 0, 0
    save = min(checkpoints.save_buffer_mb * _MB or 2**30, work.checkpoint_bytes / work.ranks)
    interval = min(filter(None, [checkpoints.save_interval, checkpoints.keep_every]), default=math.inf)
    if settings.finetuning.train_data or interval < settings.training.train_iters:
        return save, save if checkpoints.save_buffer_mb else 0
    has_bests = work.validates and settings.reports.eval_interval < settings.training.train_iters
    return save, min(save, 4 * work.counts.trainable / work.ranks) if has_bests else 0


def _weights(work: Workload, counts: ParamCounts) -> tuple[float, float, float]:
    """Return the bytes of weights that a rank always holds, that ZeRO-3 gathers, and of those that are not in use."""
    size = element_bytes(work.settings)
    if work.settings.engine.zero_stage < 3 or work.replicas == 1:
        return size * counts.parameters, 0, 0
    # The last blocks stay for the backward pass, if it will be back to them within the reuse distance. The output
    # layer takes up some of that.
    lingering = max(0, work.tunable("stage3_max_reuse_distance") / 2 - counts.largest_tensor)
    lingering += work.tunable("stage3_prefetch_bucket_size")
    gathered = lingering + 2 * max(counts.largest_block, counts.largest_tensor)
    host = min(work.tunable("zero_hpz_partition_size"), work.replicas)  # hpZ divides a second copy among these
    share = 1 / work.replicas + (1 / host if host > 1 else 0)
    whole = counts.parameters
    return size * whole * share, size * min(whole, gathered), size * min(whole, lingering)


def _gradients(work: Workload, counts: ParamCounts) -> tuple[float, float]:
    """Return the bytes of gradients after a backward pass, and those that the reduction or the step adds."""
    settings = work.settings
    ranks = work.replicas
    count = counts.trainable
    size = element_bytes(settings)
    stage = settings.engine.zero_stage
    is_fp32 = size == 4
    share = 4 * count * work.share_of(counts)
    bucket = size * work.tunable("reduce_bucket_size") * (2 if work.device == "cuda" and ranks > 1 else 1)
    sent = sent_element_bytes(work)
    if ranks > 1 and stage == 3:  # its one bucket is in the type that is sent
        bucket = max(bucket, sent * work.tunable("reduce_bucket_size"))
    if ranks > 1 and stage >= 2 and sent > size:  # a full bucket is copied in that type, to be reduced
        bucket += sent * min(count, work.tunable("reduce_bucket_size"))
    if work.offloads("optimizer"):
        return (size * count if stage == 1 else 0) + bucket, 0
    if stage == 0:
        in_bucket = min(count, 5e8) if ranks > 1 else 0
        has_several_terms = settings.training.gradient_accumulation_steps > 1 or work.ranks > 1
        if not is_fp32 and has_several_terms:
            # The sums are in fp32. DeepSpeed measures a narrow copy, and reduces a copy of its bucket.
            return 4 * count, max(size * count, (4 if sent == 4 else 4 + sent) * in_bucket)
        return size * count, max(0 if is_fp32 else 4 * count, size * in_bucket)
    if stage == 1:
        return (4 * count, 2 * share if ranks > 1 else share) if is_fp32 else (4 * count, 0)
    if stage == 2:
        standing = share + bucket if ranks > 1 or not is_fp32 else share
        return standing, share if is_fp32 else 0
    return share + bucket, min(share, 4e9)  # a step takes a billion parameters at a time


def _bitwise_gradients(work: Workload, counts: ParamCounts) -> tuple[float, float, float]:
    """Return the bytes of a bitwise run's sums, of those with the buckets under way, and of what the step adds."""
    sums, stage = counts.bitwise_sum_bytes, work.settings.engine.zero_stage
    largest = min(sums, max(8 * min(counts.largest_tensor, counts.trainable), BITWISE_BUCKET_BYTES))
    if work.replicas == 1 or stage == 0:
        return sums, sums, 0
    shared_weights = largest / 8 * element_bytes(work.settings) if stage < 3 else 0
    if stage == 1:
        return sums, sums, shared_weights
    own = sums * work.share_of(counts)
    return own, own + min(sums, largest + 2 * BITWISE_BUCKET_BYTES), shared_weights
