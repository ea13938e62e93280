"""The sizes of a model that its memory depends on: its parameter counts, and the activations that it keeps."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor, nn

from megatrain.config.glm_markers import embedding_rows
from megatrain.config.settings import Settings
from megatrain.models.compile import blocks_of, hidden_matrices
from megatrain.models.experts import Mixture
from megatrain.models.loss import rows_in_a_chunk
from megatrain.optim.table import OPTIMIZERS


@dataclass(frozen=True)
class ParamCounts:
    parameters: int
    trainable: int
    moments: int  # the numbers in the optimizer's state
    in_experts: int  # counts only trainable ones
    largest_tensor: int
    largest_block: int


def count_parameters(model: nn.Module, optimizer: str) -> ParamCounts:
    """Count the parameters of a model, which may be on the meta device."""

    def count(tensors: Iterable[Tensor]) -> int:
        return sum(tensor.numel() for tensor in tensors)

    experts = (module.experts for module in model.modules() if isinstance(module, Mixture))
    trainable = count(parameter for parameter in model.parameters() if parameter.requires_grad)
    chosen = OPTIMIZERS[optimizer]
    taken = count(map(model.get_parameter, hidden_matrices(model))) if chosen.takes_whole_matrices else trainable
    return ParamCounts(
        in_experts=count(parameter for each in experts for parameter in each.parameters() if parameter.requires_grad),
        parameters=count(model.parameters()),
        trainable=trainable,
        moments=chosen.moments * taken + OPTIMIZERS["adam"].moments * (trainable - taken),
        largest_tensor=max((parameter.numel() for parameter in model.parameters()), default=0),
        largest_block=max(count(block.parameters()) for block in blocks_of(model)),
    )


def element_bytes(settings: Settings) -> int:
    return 4 if settings.engine.precision == "fp32" else 2


def kept_by_a_block(settings: Settings, device: str, has_experts: bool, recomputation: str = "none") -> float:
    """Return the bytes that a block keeps for its backward pass, for one token.

    `w` is the hidden size, `q` and `k` the widths of all queries and of all keys, and `i` the feed-forward layer's.
    Tensor ranks divide the last three, and sequence ranks the tokens.
    """
    model = settings.model
    size = element_bytes(settings)
    length = settings.data.seq_length
    is_eager = has_experts or not settings.engine.compile
    parts = settings.parallel.tensor_model_parallel_size
    copies = model.topk if has_experts else 1
    w, i = model.hidden_size, copies * model.ffn_hidden_size / parts
    q, k = model.query_size / parts, model.key_size / parts
    if recomputation == "full":
        return size * w
    qkv = q + 2 * k
    up = 2 * i if model.swiglu else i
    if recomputation == "selective":  # the input, and the result of each product
        return size * (w + qkv + q + w + up + (w * copies if is_eager else 0))

    # Without a fused kernel, RMSNorm keeps what it has normalised as well as its input and its output.
    norm = 3 if model.normalization == "rmsnorm" and is_eager and device == "cpu" else 2
    elements = 2 * norm * w + qkv + q + up + (2 * i if model.swiglu and is_eager else i)
    if has_experts:  # what goes to the experts, and what comes back
        elements += 2 * copies * w
    if settings.parallel.sequence_parallel_size > 1:  # attention's tensors, rearranged
        elements += 2 * (q + k)
    if model.use_rotary_position_embeddings or model.qk_layernorm:
        elements += q + k
    if model.qk_layernorm and norm == 3:
        elements += q + k
    has_mask = settings.data.reset_attention_mask or model.block_lm or (model.window_size or length) < length
    if has_mask and (device == "cpu" or is_eager):  # a row of the mask
        elements += length
    kept = size * elements
    if model.hidden_dropout:  # its two masks
        kept += 2 * w * (size if is_eager and device == "cpu" else 1)
    if model.attention_dropout and device == "cpu":  # the attention scores
        kept += 3 * 4 * model.num_attention_heads / parts * length
    return kept


def activation_bytes(settings: Settings, device: str, layers: range, passes: int) -> float:
    """Return the bytes of `passes` micro-batches after their forward passes, and of one block's backward pass."""
    model = settings.model
    recomputation = settings.engine.recomputation
    routed = sum(layer in model.expert_layers for layer in layers)
    kept = (len(layers) - routed) * kept_by_a_block(settings, device, False, recomputation)
    kept += routed * kept_by_a_block(settings, device, True, recomputation)
    at_work = kept_by_a_block(settings, device, routed > 0) * (0.5 if recomputation == "none" else 1.5)
    at_the_ends = 4 * model.hidden_size * element_bytes(settings)
    per_token = (passes * kept + at_work) / settings.parallel.sequence_parallel_size + at_the_ends
    return settings.training.micro_batch_size * settings.data.seq_length * per_token


def logit_bytes(settings: Settings, device: str, training: bool) -> float:
    """Return the bytes of one chunk of logits and its copies. Evaluation holds its log-softmax too, both in fp32."""
    parts = settings.parallel.tensor_model_parallel_size
    size = element_bytes(settings)
    tokens = settings.training.micro_batch_size * settings.data.seq_length
    vocabulary = -(-embedding_rows(settings.model) // parts)
    rows = rows_in_a_chunk(-(-tokens // settings.parallel.sequence_parallel_size), vocabulary, device)
    if size < 4 and (parts > 1 or (device == "cuda" and not settings.engine.compile)):
        size += 4  # a copy in fp32
    return rows * vocabulary * (size if training else 8)
