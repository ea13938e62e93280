"""The bytes that a rank sends in an iteration, with each collective counted as a ring."""

from typing import Literal, NamedTuple

from megatrain.config.glm_markers import embedding_rows
from megatrain.config.layouts import delta_teams
from megatrain.memory.activations import element_bytes, key_copies, passes_of, stream_features, tokens_in_a_pass
from megatrain.memory.model_sizes import ParamCounts, Part
from megatrain.memory.workload import Workload
from megatrain.memory.zero import exchanges_gradients, gathered_once, keeps_fp32_sums, sent_element_bytes
from megatrain.models.own_layers import own_layers


class Exchange(NamedTuple):
    """A collective that a pass waits for, among ranks that lie so many places apart."""

    kind: Literal["ring", "all-to-all", "send"]  # a round of a ring is an all-gather or a reduce-scatter
    size: float  # the bytes of the whole tensor
    ranks: int
    apart: int
    times: float

    @property
    def sent(self) -> float:
        return self.size if self.kind == "send" else self.size * (self.ranks - 1) / self.ranks


def sent_bytes(work: Workload) -> int:
    """Return what the busiest rank sends: to its replicas, and to the other parts of a split model."""
    model, parallel = work.settings.model, work.settings.parallel
    parts = [work.outline.part_of_stage(model, parallel, each) for each in range(parallel.pipeline_model_parallel_size)]
    return round(max(_to_replicas(work, part) + _to_other_parts(work, part) for part in parts))


def reduced_bytes(work: Workload, counts: ParamCounts) -> float:
    """Return the bytes in a reduction of the gradients. An all-reduce counts twice, as a scatter and a gather."""
    engine = work.settings.engine
    if engine.bitwise:
        return counts.bitwise_sum_bytes * (1 if engine.zero_stage and work.device != "cpu" else 2)
    if exchanges_gradients(work):
        return element_bytes(work.settings) * counts.trainable
    is_scattered = engine.zero_stage == 3 or keeps_fp32_sums(work)
    return (1 if is_scattered else 2) * sent_element_bytes(work) * counts.trainable


def exchanges_in_a_pass(work: Workload, part: Part) -> list[Exchange]:
    """Return what a rank exchanges with the other parts of a split model, for one micro-batch."""
    settings = work.settings
    model, parallel = settings.model, settings.parallel
    tensor = parallel.tensor_model_parallel_size
    feature = tokens_in_a_pass(settings) * element_bytes(settings)  # the bytes of one feature of all tokens
    # Through each block, forward or backward. Only compiled code keeps what a collective has brought.
    is_repeated = {"none": False, "selective": not settings.engine.compile, "full": True}[settings.engine.recomputation]
    sweeps = 3 if is_repeated else 2
    exchanges = [Exchange("ring", feature * width, tensor, 1, times) for width, times in _tensor_rounds(work, part)]
    for width, times in _context_exchanges(work, sweeps):
        size = feature * width / tensor
        exchanges.append(Exchange("all-to-all", size, parallel.context_parallel_size, tensor, part.layers * times))
    routed = feature * model.hidden_size * model.topk
    exchanges.append(Exchange("all-to-all", routed, parallel.expert_parallel_size, tensor, 2 * sweeps * part.routed))
    sends = 2 * parallel.chunks(model.num_layers) - (part.stage == 0) - part.is_last
    return [*exchanges, Exchange("send", feature * stream_features(settings), work.ranks, 1, sends)]


def _tensor_rounds(work: Workload, part: Part) -> list[tuple[float, float]]:
    """Return the features of the tensor ranks' all-gathers and reduce-scatters, each with how often it is sent.

    An all-reduce is one of each. An own layer sums all its products.
    """
    settings = work.settings
    engine, divides = settings.engine, settings.parallel.divides_tokens
    again = 0  # of a block's four in its forward pass
    if engine.recomputation != "none" and not engine.compile:  # it stops after the last product
        again = 3 if divides else 2
    elif engine.recomputation != "none":
        again = 4 if engine.recomputation == "full" else 2 * divides
    own = [layer.traits.products for layer in own_layers(settings.model).values()]
    in_blocks = [*[settings.model.hidden_size] * (2 - len(own)), *own]
    at_the_ends = ((part.stage == 0) + part.is_last) * (3 if divides else 2)
    return [*((width, part.layers * (4 + again / 2)) for width in in_blocks), (settings.model.hidden_size, at_the_ends)]


def _context_exchanges(work: Workload, sweeps: int) -> list[tuple[float, float]]:
    """Return the features of the context ranks' all-to-alls, each with how often it is sent in a mean block."""
    settings = work.settings
    model, parallel = settings.model, settings.parallel
    copies, attending = key_copies(settings), 1 - model.delta_share
    fetches = sweeps + (copies > 1 and bool(settings.engine.compile))
    exchanges = [(model.query_size, attending * 2 * sweeps), (2 * model.key_size * copies, attending * fetches)]
    if model.delta_share:
        teams = delta_teams(model, parallel.tensor_model_parallel_size, parallel.context_parallel_size)
        sizes = model.delta_sizes
        gates = 2 * sizes.value_heads * 4 / element_bytes(settings)  # in fp32
        widths = [teams * (sizes.mixed_features + gates), sizes.value_features]
        exchanges += [(width, model.delta_share * sweeps) for width in widths]
    return exchanges


def _to_replicas(work: Workload, part: Part) -> float:
    stage, counts = work.settings.engine.zero_stage, part.counts
    passes = passes_of(work.settings) if stage >= 2 else 1
    weights: float = counts.trainable if stage else 0
    if stage == 3:
        weights = passes * (2 * counts.parameters - gathered_once(work, part))
    return (passes * reduced_bytes(work, counts) + element_bytes(work.settings) * weights) * (1 - work.share_of(counts))


def _to_other_parts(work: Workload, part: Part) -> float:
    in_a_pass = sum(each.times * each.sent for each in exchanges_in_a_pass(work, part))
    return passes_of(work.settings) * in_a_pass + _to_the_other_end(work, part)


def _to_the_other_end(work: Workload, part: Part) -> float:
    """A tied embedding's gradient goes from a pipeline's last stage to its first, and the new weights come back."""
    model = work.settings.model
    is_first = part.stage == 0
    if model.untie_embeddings_and_output_weights or is_first == part.is_last or not work.source.has_fused_loss:
        return 0
    elements = embedding_rows(model) * model.hidden_size / work.settings.parallel.tensor_model_parallel_size
    return elements * (4 if part.is_last else element_bytes(work.settings))
