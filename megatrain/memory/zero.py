"""The bytes of weights, gradients and optimizer state that ZeRO leaves on a rank."""

import math
from typing import NamedTuple

from megatrain.config.zero_defaults import MOST_THAT_EXCHANGE
from megatrain.memory.activations import element_bytes
from megatrain.memory.model_sizes import BITWISE_BUCKET_BYTES, ParamCounts, Part
from megatrain.memory.workload import Workload


class Weights(NamedTuple):
    held: float
    gathered: float = 0  # by ZeRO-3, at the most
    lingering: float = 0  # of those, the ones that are not in use


class Gradients(NamedTuple):
    held: float = 0  # for good
    summed: float = 0  # from the first backward pass until the step
    at_step: float = 0  # what the reduction or the step adds to those
    reducing: float = 0  # on a GPU, in the pool of the stream that reduces them


def keeps_fp32_sums(work: Workload) -> bool:
    """Return whether this is ZeRO-1 in bf16, which holds its gradients for good and reduce-scatters them in place."""
    engine = work.settings.engine
    return engine.zero_stage == 1 and engine.precision == "bf16" and not work.offloads("optimizer")


def sent_element_bytes(work: Workload) -> int:
    """Return the size of a gradient's element on its way to the other replicas."""
    return 4 if work.deepspeed.rest.get("communication_data_type", "fp32") == "fp32" else 2


def exchanges_gradients(work: Workload) -> bool:
    """Return whether ZeRO-3 sends gradients to their owners in 16 bits, instead of around a ring in fp32."""
    engine = work.settings.engine
    is_ours = engine.zero_stage == 3 and work.device == "cuda" and not (work.offloads_any or engine.bitwise)
    is_narrow = element_bytes(work.settings) < sent_element_bytes(work)
    return is_ours and is_narrow and work.replicas <= MOST_THAT_EXCHANGE


def optimizer_bytes(work: Workload, counts: ParamCounts) -> float:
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


def offloaded_gradient_bytes(work: Workload, counts: ParamCounts) -> float:
    return 4 * counts.trainable * work.share_of(counts) if work.offloads("optimizer") else 0


def weight_bytes(work: Workload, part: Part) -> Weights:
    counts = part.counts
    size = element_bytes(work.settings)
    if work.settings.engine.zero_stage < 3 or work.replicas == 1:
        return Weights(size * counts.parameters)
    prefetched = work.tunable("stage3_prefetch_bucket_size")
    in_use = max(counts.largest_block, counts.largest_tensor)
    if work.device == "cpu":
        lingering = max(0, work.tunable("stage3_max_reuse_distance") / 2 - counts.largest_tensor) + prefetched
        gathered = lingering + 2 * in_use
    else:  # the last tensor to be prefetched may be half of a block
        lingering = gathered_once(work, part)
        gathered = max(lingering, in_use + max(prefetched, counts.largest_block / 2))
    host = min(work.tunable("zero_hpz_partition_size"), work.replicas)  # hpZ divides a second copy among these
    share = 1 / work.replicas + (1 / host if host > 1 else 0)
    whole = counts.parameters
    return Weights(size * whole * share, size * min(whole, gathered), size * min(whole, lingering))


def gathered_once(work: Workload, part: Part) -> float:
    """Return how many weights ZeRO-3 keeps from a forward pass until its backward pass.

    It keeps the output layer, and each block after which fewer than the reuse distance are used. The embedding sees
    only the output layer, twice.
    """
    counts, distance = part.counts, work.tunable("stage3_max_reuse_distance")
    if not distance:
        return 0
    outside = max(0, counts.parameters - part.layers * counts.largest_block)
    is_tied = not work.settings.model.untie_embeddings_and_output_weights
    head = outside if is_tied else outside / 2
    blocks = min(part.layers, max(0, math.ceil((distance - head) / max(1, counts.largest_block))))
    return min(counts.parameters, blocks * counts.largest_block + (outside if 2 * head < distance else head))


def gradient_bytes(work: Workload, counts: ParamCounts) -> Gradients:
    settings = work.settings
    stage = settings.engine.zero_stage
    if settings.engine.bitwise:
        return _bitwise_gradients(work, counts)
    if keeps_fp32_sums(work):
        return Gradients(held=4 * counts.trainable)
    if stage == 0:
        return _unsharded_gradients(work, counts)
    if work.device == "cuda" and stage > 1 and not work.offloads_any:
        return _gradients_on_streams(work, counts)
    ranks, count, size = work.replicas, counts.trainable, element_bytes(settings)
    is_fp32 = size == 4
    share = 4 * count * work.share_of(counts)
    bucket = size * work.tunable("reduce_bucket_size") * (2 if work.device == "cuda" and ranks > 1 else 1)
    sent = sent_element_bytes(work)
    if ranks > 1 and stage == 3:  # its one bucket is in the type that is sent
        bucket = max(bucket, sent * work.tunable("reduce_bucket_size"))
    if ranks > 1 and stage >= 2 and sent > size:  # a full bucket is copied in that type, to be reduced
        bucket += sent * min(count, work.tunable("reduce_bucket_size"))
    if work.offloads("optimizer"):
        return Gradients(summed=(size * count if stage == 1 else 0) + bucket)
    if stage == 1:
        return Gradients(summed=4 * count, at_step=(2 * share if ranks > 1 else share) if is_fp32 else 0)
    if stage == 2:
        return Gradients(summed=share + bucket if ranks > 1 or not is_fp32 else share, at_step=share if is_fp32 else 0)
    return Gradients(summed=share + bucket, at_step=min(share, 4e9))  # a step takes a billion parameters at a time


def _unsharded_gradients(work: Workload, counts: ParamCounts) -> Gradients:
    count, size, sent = counts.trainable, element_bytes(work.settings), sent_element_bytes(work)
    # A bucket is copied to be reduced, and closes only after the tensor that overfills it.
    in_bucket = min(count, work.tunable("reduce_bucket_size") + counts.largest_tensor) if work.replicas > 1 else 0
    has_several_terms = work.settings.training.gradient_accumulation_steps > 1 or work.replicas > 1
    if size < 4 and (has_several_terms or work.settings.parallel.pipeline_model_parallel_size > 1):
        return Gradients(summed=4 * count, at_step=(4 if sent == 4 else 4 + sent) * in_bucket)
    return Gradients(summed=size * count, at_step=max(4 * count if size < 4 else 0, size * in_bucket))


def _gradients_on_streams(work: Workload, counts: ParamCounts) -> Gradients:
    """Return the gradients of ZeRO 2 and 3 on a GPU. Each stream has its own pool, whose memory no other can use."""
    size, sent = element_bytes(work.settings), sent_element_bytes(work)
    own = counts.trainable * work.share_of(counts)
    bucket = work.tunable("reduce_bucket_size")
    at_once = min(counts.trainable, max(bucket, counts.largest_tensor))  # a larger tensor is reduced alone
    if work.settings.engine.zero_stage == 3:
        return Gradients(4 * own, reducing=at_once * (size + 4 / work.replicas if exchanges_gradients(work) else 4))
    at_step = 4 * own if size == 4 else 0
    if work.replicas == 1:
        return Gradients(summed=4 * own + size * bucket, at_step=at_step)
    # In 16 bits it widens one rank's part at a time. In fp32 it has this pass's sums beside the earlier ones.
    beside = (
        sent * min(own, at_once) if size < 4 else 4 * own * (work.settings.training.gradient_accumulation_steps > 1)
    )
    return Gradients(summed=2 * size * bucket, at_step=at_step, reducing=4 * own + beside)


def _bitwise_gradients(work: Workload, counts: ParamCounts) -> Gradients:
    sums, stage = counts.bitwise_sum_bytes, work.settings.engine.zero_stage
    largest = min(sums, max(8 * min(counts.largest_tensor, counts.trainable), BITWISE_BUCKET_BYTES))
    if work.replicas == 1 or stage == 0:
        return Gradients(held=sums)
    shared_weights = largest / 8 * element_bytes(work.settings) if stage < 3 else 0
    if stage == 1:
        return Gradients(held=sums, at_step=shared_weights)
    own = sums * work.share_of(counts)
    return Gradients(own, min(sums, largest + 2 * BITWISE_BUCKET_BYTES), shared_weights)
