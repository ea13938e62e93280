"""The bytes that a rank sends in an iteration, with each collective counted as a ring."""

from megatrain.config.glm_markers import embedding_rows
from megatrain.memory.activations import element_bytes, passes_of
from megatrain.memory.model_sizes import ParamCounts, Part
from megatrain.memory.workload import Workload
from megatrain.memory.zero import exchanges_gradients, gathered_once, keeps_fp32_sums, sent_element_bytes
from megatrain.models.own_layers import own_layers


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


def tensor_sums(work: Workload) -> list[float]:
    """Return the features of each all-reduce in a block's forward pass. An own layer sums all its products."""
    own = own_layers(work.settings.model).values()
    return [*[work.settings.model.hidden_size] * (2 - len(own)), *(layer.traits.products for layer in own)]


def _to_replicas(work: Workload, part: Part) -> float:
    stage, counts = work.settings.engine.zero_stage, part.counts
    passes = passes_of(work.settings) if stage >= 2 else 1
    weights: float = counts.trainable if stage else 0
    if stage == 3:
        weights = passes * (2 * counts.parameters - gathered_once(work, part))
    return (passes * reduced_bytes(work, counts) + element_bytes(work.settings) * weights) * (1 - work.share_of(counts))


def _to_other_parts(work: Workload, part: Part) -> float:
    settings = work.settings
    model, parallel, engine = settings.model, settings.parallel, settings.engine
    size, is_first = element_bytes(settings), part.stage == 0
    # Through each block, forward or backward. Uncompiled, selective recomputation repeats attention's all-reduce.
    sweeps = 3 if engine.recomputation == "full" else 2
    tensor_sweeps = 2.5 if engine.recomputation != "none" and not engine.compile else sweeps

    summed = part.layers * tensor_sweeps * sum(tensor_sums(work)) + (is_first + part.is_last) * model.hidden_size
    features = 2 * summed * _to_others(parallel.tensor_model_parallel_size)
    attended = 2 * (model.query_size + model.key_size)
    features += sweeps * part.layers * attended * _to_others(parallel.context_parallel_size)
    features += 2 * (parallel.context_parallel_size - 1) * model.hidden_size  # the last block's output goes to all
    features += sweeps * part.routed * 2 * model.topk * model.hidden_size * _to_others(parallel.expert_parallel_size)
    features += (2 * parallel.chunks(model.num_layers) - is_first - part.is_last) * model.hidden_size
    tokens = settings.training.micro_batch_size * settings.data.seq_length / parallel.context_parallel_size
    return passes_of(settings) * tokens * features * size + _to_the_other_end(work, part)


def _to_the_other_end(work: Workload, part: Part) -> float:
    """A tied embedding's gradient goes from a pipeline's last stage to its first, and the new weights come back."""
    model = work.settings.model
    is_first = part.stage == 0
    if model.untie_embeddings_and_output_weights or is_first == part.is_last or not work.source.has_fused_loss:
        return 0
    elements = embedding_rows(model) * model.hidden_size / work.settings.parallel.tensor_model_parallel_size
    return elements * (4 if part.is_last else element_bytes(work.settings))


def _to_others(ranks: int) -> float:
    return (ranks - 1) / ranks
