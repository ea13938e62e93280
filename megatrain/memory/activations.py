"""The bytes that the built-in model keeps for its backward pass.

W is the hidden size, Q and K the widths of all queries and of all keys, and I the feed-forward layer's. Tensor
ranks divide the last three, and sequence ranks the tokens.
"""

from megatrain.config.glm_markers import embedding_rows
from megatrain.config.settings import Settings
from megatrain.models.loss import rows_in_a_chunk


def element_bytes(settings: Settings) -> int:
    return 4 if settings.engine.precision == "fp32" else 2


def kept_by_a_block(settings: Settings, device: str, has_experts: bool, recomputation: str = "none") -> float:
    """For one token."""
    model, size, eager = settings.model, element_bytes(settings), not settings.engine.compile
    parts, copies = settings.parallel.tensor_model_parallel_size, model.topk if has_experts else 1
    w, i, length = model.hidden_size, copies * model.ffn_hidden_size / parts, settings.data.seq_length
    q, k = model.query_size / parts, model.key_size / parts
    eager = eager or has_experts
    if recomputation == "full":
        return size * w
    qkv, up = q + 2 * k, i * (1 + model.swiglu)
    if recomputation == "selective":  # the input, and the result of each product
        return size * (w + qkv + q + w + up + w * eager * copies)

    # Without a fused kernel, RMSNorm keeps what it has normalised as well as its input and its output.
    norm = 3 if model.normalization == "rmsnorm" and eager and device == "cpu" else 2
    elements = 2 * norm * w + qkv + q + up + i * (1 + (model.swiglu and eager))
    elements += 2 * copies * w * has_experts  # what goes to the experts, and what comes back
    elements += 2 * (q + k) * (settings.parallel.sequence_parallel_size > 1)  # attention's tensors, rearranged
    elements += (q + k) * (model.use_rotary_position_embeddings or model.qk_layernorm)
    elements += (q + k) * (model.qk_layernorm and norm == 3)
    if settings.data.reset_attention_mask or model.block_lm or (model.window_size or length) < length:
        elements += length * (device == "cpu" or eager)  # a row of the mask
    masks = 2 * w * bool(model.hidden_dropout) * (size if eager and device == "cpu" else 1)
    scores = 3 * 4 * model.num_attention_heads / parts * length * bool(model.attention_dropout and device == "cpu")
    return size * elements + masks + scores


def activation_bytes(settings: Settings, device: str, layers: range, passes: int) -> float:
    """Of so many micro-batches at the end of their forward passes, with room for the backward pass of one block."""
    model, recomputation = settings.model, settings.engine.recomputation
    routed = sum(layer in model.expert_layers for layer in layers)
    kept = (len(layers) - routed) * kept_by_a_block(settings, device, False, recomputation)
    kept += routed * kept_by_a_block(settings, device, True, recomputation)
    at_work = kept_by_a_block(settings, device, routed > 0) * (0.5 if recomputation == "none" else 1.5)
    at_the_ends = 4 * model.hidden_size * element_bytes(settings)
    per_token = (passes * kept + at_work) / settings.parallel.sequence_parallel_size + at_the_ends
    return settings.training.micro_batch_size * settings.data.seq_length * per_token


def logit_bytes(settings: Settings, device: str, training: bool) -> float:
    """Of one chunk, with its copies. Evaluation holds its log-softmax too, and both in fp32."""
    parts, size = settings.parallel.tensor_model_parallel_size, element_bytes(settings)
    tokens = settings.training.micro_batch_size * settings.data.seq_length
    vocabulary = -(-embedding_rows(settings.model) // parts)
    rows = rows_in_a_chunk(-(-tokens // settings.parallel.sequence_parallel_size), vocabulary, device)
    widened = 4 * (size < 4 and (parts > 1 or (device == "cuda" and not settings.engine.compile)))
    return rows * vocabulary * (size + widened if training else 8)
