"""The sizes of a model that its memory depends on: its parameter counts, and the activations that it keeps."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor, nn

from megatrain.config.glm_markers import embedding_rows
from megatrain.config.settings import Settings
from megatrain.models.compile import blocks_of, hidden_matrices
from megatrain.models.experts import Mixture
from megatrain.models.loss import rows_in_a_chunk


@dataclass(frozen=True)
class ParamCounts:
    parameters: int
    trainable: int
    under_muon: int
    in_experts: int  # of those that train
    largest_tensor: int
    largest_block: int

    @property
    def moments(self) -> int:
        """Adam keeps two for each parameter, and Muon one."""
        return 2 * self.trainable - self.under_muon


def count_parameters(model: nn.Module, optimizer: str) -> ParamCounts:
    """The model may be on the meta device."""

    def count(tensors: Iterable[Tensor]) -> int:
        return sum(tensor.numel() for tensor in tensors)

    experts = (module.experts for module in model.modules() if isinstance(module, Mixture))
    return ParamCounts(
        in_experts=count(parameter for each in experts for parameter in each.parameters() if parameter.requires_grad),
        parameters=count(model.parameters()),
        trainable=count(parameter for parameter in model.parameters() if parameter.requires_grad),
        under_muon=count(map(model.get_parameter, hidden_matrices(model))) if optimizer == "muon" else 0,
        largest_tensor=max((parameter.numel() for parameter in model.parameters()), default=0),
        largest_block=max(count(block.parameters()) for block in blocks_of(model)),
    )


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
