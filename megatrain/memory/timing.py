"""Estimates the time of an iteration from its FLOPs, the bytes that it moves and sends, and the pipeline's bubble.

docs/planning.md states the model, and benchmarks/published.py measures its error.
"""

from dataclasses import dataclass
from statistics import fmean

from megatrain.memory import fp8
from megatrain.memory.activations import element_bytes, kept_by_a_block, passes_of, tokens_in_a_pass
from megatrain.memory.model_sizes import Part
from megatrain.memory.traffic import Exchange, exchanges_in_a_pass, reduced_bytes
from megatrain.memory.workload import Workload
from megatrain.memory.zero import keeps_fp32_sums
from megatrain.models.transformer import delta_flops, flops_for_a_key, product_flops
from megatrain.utils.cards import Card

# The share of a card's peak that matrix products and attention reach. These two are fitted to published runs.
EFFICIENCY = {"products": 0.56, "attention": 0.18}
# The rest are assumptions.
_OF_A_DATA_SHEETS_RATE = 0.75  # what memory and links deliver
_TRIPS_OF_AN_ACTIVATION = {True: 3, False: 6}  # through memory outside the products, compiled and not
_LAUNCHING_A_BLOCK = {True: 5e-4, False: 1.5e-3}  # the host's seconds for its forward and backward pass
_LATENCY = 3e-6  # of each step around a ring
_NOT_HIDDEN = 0.2  # of communication that overlaps the passes
_TO_THE_HOST = 20e9  # bytes a second
_STEPPED_BY_THE_HOST = 5e8  # parameters a second, for each rank


@dataclass(frozen=True)
class Timing:
    """The seconds of one iteration on the slowest rank, by kind."""

    compute: float  # in the forward and backward passes
    communication: float  # that the passes do not hide
    bubble: float
    step: float  # of the optimizer

    @property
    def total(self) -> float:
        return self.compute + self.communication + self.bubble + self.step


def timing_of(work: Workload, card: Card) -> Timing:
    return max((_timing(work, card, part) for part in work.parts), key=lambda timing: timing.total)


def _timing(work: Workload, card: Card, part: Part) -> Timing:
    settings = work.settings
    passes = passes_of(settings)
    compute = _pass_seconds(work, card, part)
    within_the_model = sum(_exchange_seconds(card, each) for each in exchanges_in_a_pass(work, part))
    overlapping, at_the_end = _zero_seconds(work, card, part, compute)
    idle = (settings.parallel.pipeline_model_parallel_size - 1) / settings.parallel.chunks(settings.model.num_layers)
    return Timing(
        compute=passes * compute,
        communication=passes * (within_the_model + overlapping) + at_the_end,
        bubble=idle * (compute + within_the_model),
        step=_step_seconds(work, card, part),
    )


def _peak(work: Workload, card: Card) -> float:
    return 1e12 * card.tflops(work.settings.engine.precision, work.settings.engine.tf32)


def _pass_seconds(work: Workload, card: Card, part: Part) -> float:
    """Return the time that a rank computes for one micro-batch, forward and backward."""
    settings = work.settings
    model = settings.model
    counts = part.counts
    size = element_bytes(settings)
    compiled = bool(settings.engine.compile)
    again = {"none": 0, "selective": 0, "full": 1}[settings.engine.recomputation]  # forward passes of the products

    # The FLOPs of one token's forward pass. Frozen weights need no gradient, which is half of the backward pass.
    in_blocks = product_flops(model, part.layers, part.routed) - fp8.flops_spared(settings, card, part)
    in_head = 2 * model.hidden_size * model.vocab_size * part.is_last
    products = (in_blocks + in_head) * (2 + counts.trainable / counts.parameters) + in_blocks * again
    length = settings.data.seq_length
    window = min(model.window_size or length, length)
    reaches = [0 if model.is_delta(n) else window if model.has_window(n) else length for n in range(model.num_layers)]
    seen = length if model.block_lm else fmean(reach * (1 - reach / length / 2) for reach in reaches)  # by a query
    attention = part.layers * flops_for_a_key(model) * seen * (3.5 + again)  # its backward pass repeats a product
    attention += part.layers * model.delta_share * delta_flops(model) * (4 + again)  # and this its forward pass
    flops = products / EFFICIENCY["products"] + attention / EFFICIENCY["attention"]

    activations = (part.layers - part.routed) * kept_by_a_block(settings, work.device, False)
    activations += part.routed * kept_by_a_block(settings, work.device, True) if part.routed else 0
    repeated = 1 if settings.engine.recomputation == "none" else 4 / 3
    activations *= repeated
    logits = model.vocab_size * part.is_last * (size if work.source.has_fused_loss else 4)
    parts = settings.parallel.tensor_model_parallel_size
    tokens = tokens_in_a_pass(settings)
    moved = tokens * (activations + logits / parts) * _TRIPS_OF_AN_ACTIVATION[compiled]
    # Each pass reads the weights twice, writes a gradient, and adds that to a sum in fp32.
    summed = counts.trainable * (work.share_of(counts) if settings.engine.zero_stage > 1 else 1)
    moved += 2 * size * (counts.parameters + counts.trainable) + 8 * summed
    moved += fp8.moved_by_casts(settings, part, tokens) * repeated

    seconds = tokens * flops / parts / _peak(work, card) + moved / _delivered(card.memory_rate)
    hooked = 2 if settings.engine.zero_stage == 3 else 1  # its hooks run on the host
    of_teacher = work.teacher.flops_per_token if work.teacher and part.is_last else 0  # which no rank divides
    teaching = tokens * of_teacher / EFFICIENCY["products"] / _peak(work, card)
    return max(seconds, part.layers * _LAUNCHING_A_BLOCK[compiled] * repeated * hooked) + teaching


def _exchange_seconds(card: Card, exchange: Exchange) -> float:
    """Return the time that a pass waits for the other ranks of a split model. None of it is hidden."""
    kind, size, ranks, apart, times = exchange
    if kind == "send":
        rate = card.link_rate if ranks <= card.per_host else card.network_gbps / 8
        return times * (size / _delivered(rate) + _LATENCY)
    return times * (_round_seconds if kind == "ring" else _all_to_all_seconds)(card, size, ranks, apart)


def _zero_seconds(work: Workload, card: Card, part: Part, compute: float) -> tuple[float, float]:
    """Return the wait for gradients and weights in each pass of `compute` seconds, and that after the last."""
    settings = work.settings
    counts = part.counts
    size = element_bytes(settings)
    stage = settings.engine.zero_stage
    tensor = settings.parallel.tensor_model_parallel_size
    expert = settings.parallel.expert_parallel_size

    def a_round(count: float, rounds: int = 1) -> float:
        in_experts = count * counts.in_experts / max(1, counts.trainable) if expert > 1 else 0
        seconds = _round_seconds(card, size * (count - in_experts) / rounds, work.replicas, tensor)
        if in_experts:
            seconds += _round_seconds(card, size * in_experts / rounds, work.replicas // expert, tensor * expert)
        return rounds * seconds

    def unhidden(seconds: float, behind: float) -> float:
        return seconds if work.device == "cpu" else max(seconds - behind, 0) + _NOT_HIDDEN * min(seconds, behind)

    backward = 2 / 3 * compute
    gradients = reduced_bytes(work, counts) / size
    offloaded = size * counts.trainable * work.share_of(counts) / _TO_THE_HOST if work.offloads("optimizer") else 0
    if stage == 3:  # each matrix is gathered for either pass, and buckets of gradients are scattered
        matrices = 4 * part.layers + 2 * (settings.model.num_experts - 1) * part.routed
        buckets = min(matrices, 1 + int(counts.trainable / work.tunable("reduce_bucket_size")))
        sent = 2 * a_round(counts.parameters, matrices) + a_round(gradients, buckets)
        fetched = 2 * size * counts.parameters / work.replicas / _TO_THE_HOST if work.offloads("param") else 0
        return unhidden(sent + fetched, compute) + offloaded, 0
    weights = a_round(counts.trainable)
    reduction = a_round(gradients, rounds=1 if keeps_fp32_sums(work) and not settings.engine.bitwise else 2)
    if stage == 2:
        return unhidden(reduction, backward) + offloaded, weights
    return 0, (unhidden(reduction, backward) + weights + offloaded if stage else reduction)


def _step_seconds(work: Workload, card: Card, part: Part) -> float:
    counts = part.counts
    share = work.share_of(counts) if work.settings.engine.zero_stage else 1
    # Muon's five steps have three products each.
    flops = 25 * work.settings.model.hidden_size * (counts.trainable - counts.under_adam) * share
    seconds = flops / EFFICIENCY["products"] / _peak(work, card)
    if work.offloads("optimizer"):
        return seconds + counts.trainable * share * (1 / _STEPPED_BY_THE_HOST + 2 / _TO_THE_HOST)
    return seconds + (24 * counts.trainable + 2 * work.moment_bytes(counts)) * share / _delivered(card.memory_rate)


def _round_seconds(card: Card, size: float, ranks: int, apart: int) -> float:
    """Return the time of an all-gather or a reduce-scatter of `size` bytes in all, among ranks so many places apart.

    Across hosts, a ring uses the network links of all its members on each.
    """
    rate = card.link_rate
    if ranks * apart > card.per_host:
        rate = min(rate, max(1, card.per_host // apart) * card.network_gbps / 8)
    return (ranks - 1) * (size / ranks / _delivered(rate) + _LATENCY)


def _all_to_all_seconds(card: Card, size: float, ranks: int, apart: int) -> float:
    """Return the time of an all-to-all of `size` bytes from each rank."""
    near = min(ranks, max(1, card.per_host // apart))
    slowest = max((near - 1) / _delivered(card.link_rate), (ranks - near) / _delivered(card.network_gbps / 8))
    return size / ranks * slowest + (ranks - 1) * _LATENCY


def _delivered(gigabytes_a_second: float) -> float:
    return 1e9 * gigabytes_a_second * _OF_A_DATA_SHEETS_RATE
