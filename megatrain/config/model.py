"""The settings of the built-in model, the sets of them that have a name, and the sizes that follow from them."""

import dataclasses
from dataclasses import dataclass
from typing import Any, NamedTuple

from megatrain.config.options import option

_NOT_ARCHITECTURE = {
    *("model", "hidden_dropout", "attention_dropout", "init_method_std", "zero_init_projections", "z_loss"),
    *("moe_loss_coeff", "moe_router_load_balancing_type", "moe_router_bias_update_rate"),
    *("moe_balance_across_layers", "moe_train_capacity_factor", "disable_moe_token_dropping"),
}


def _basic(llama: bool) -> dict[str, Any]:
    return {
        "use_rotary_position_embeddings": llama,
        "normalization": "rmsnorm" if llama else "layernorm",
        "swiglu": llama,
        "disable_bias_linear": llama,
        "untie_embeddings_and_output_weights": llama,
        "block_lm": False,
    }


_GEMMA3 = {
    "swiglu": False,
    "geglu": True,
    "qk_layernorm": True,
    "norm_position": "both",
    "apply_layernorm_1p": True,
    "scale_embeddings": True,
    "untie_embeddings_and_output_weights": False,
}
_DEEPSEEK = {
    "multi_latent_attention": True,
    "rotary_interleaved": True,
    "moe_router_score_function": "sigmoid",
    "moe_router_enable_expert_bias": True,
}
_QWEN3_NEXT = {
    "linear_attention_freq": 4,
    "attention_output_gate": True,
    "rotary_percent": 0.25,
    "qk_layernorm": True,
    "apply_layernorm_1p": True,
    "moe_shared_expert_gate": True,
}

# The sets of flags that `--model` names.
MODEL_KINDS = {
    "gpt": _basic(llama=False),
    "llama": _basic(llama=True),
    "glm": _basic(llama=False) | {"block_lm": True},
    "qwen3": _basic(llama=True) | {"qk_layernorm": True},
    "gemma3": _basic(llama=True) | _GEMMA3,
    "olmo2": _basic(llama=True) | {"qk_norm_across_heads": True, "norm_position": "after"},
    "deepseek": _basic(llama=True) | _DEEPSEEK,
    "qwen3-next": _basic(llama=True) | _QWEN3_NEXT,
    "qwen3.5": _basic(llama=True) | _QWEN3_NEXT,  # the same, but it exports as another class
}


class DeltaSizes(NamedTuple):
    """The sizes of a gated delta net. Queries are as keys."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int  # of its convolution

    @property
    def group(self) -> int:
        """The value heads of each key head."""
        return self.value_heads // self.key_heads

    @property
    def parts_of_a_head(self) -> list[int]:
        """The features of a key head's query, its key, and all its values."""
        return [self.key_size, self.key_size, self.group * self.value_size]

    @property
    def mixed_features(self) -> int:
        """The width of all queries, keys and values, which go through the convolution."""
        return self.key_heads * sum(self.parts_of_a_head)

    @property
    def value_features(self) -> int:
        return self.value_heads * self.value_size


@dataclass(frozen=True)
class ModelSettings:
    """Model"""

    model: str = option(
        "gpt",
        f"One of {', '.join(MODEL_KINDS)}, which are sets of the flags below, or FILE.py:NAME.",
        metavar="M",
    )
    num_layers: int = option(4, "Transformer blocks.", least=1)
    hidden_size: int = option(128, "Width of the model.", least=1)
    num_attention_heads: int = option(4, "Query heads.", least=1)
    num_key_value_heads: int = option(
        None, "Key and value heads, for grouped-query attention. Default: as many as query heads.", least=1
    )
    kv_channels: int | None = option(None, "Width of a head. Default: the hidden size over the heads.", least=1)
    window_size: int | None = option(
        None, "Attend to this many latest tokens only, as Mistral does. Megatron's LEFT,0 is LEFT + 1.", least=1
    )
    full_attention_layers: tuple[int, ...] = option(
        (), "The blocks, counted from 0, that have no such window, and no gated delta net.", least=0, metavar="N"
    )
    softmax_scale: float | None = option(
        None, "The factor of attention's scores. Default: 1 over the root of a head's width.", above=0
    )
    attention_output_gate: bool = option(False, "Weight each feature of attention's output by a sigmoid gate.")
    linear_attention_freq: int = option(
        1, "Only each block with a multiple of this number has attention. The others have a gated delta net.", least=1
    )
    linear_num_key_heads: int | None = option(
        None, "Its query and key heads. Default: --num-attention-heads (Megatron: 16).", least=1
    )
    linear_num_value_heads: int | None = option(
        None, "Its value heads, a multiple of those. Default: as many (Megatron: 32).", least=1
    )
    linear_key_head_dim: int | None = option(
        None, "Width of such a query or key. Default: that of attention's heads (Megatron: 128).", least=1
    )
    linear_value_head_dim: int | None = option(
        None, "Width of such a value. Default: that of its keys (Megatron: 128).", least=1
    )
    linear_conv_kernel_dim: int = option(4, "The latest tokens that its convolution sees.", least=1)
    multi_latent_attention: bool = option(False, "Make keys and values from one narrow vector, as DeepSeek does.")
    kv_lora_rank: int = option(32, "Width of that latent vector.", least=1)
    q_lora_rank: int | None = option(None, "Width of one for the queries. Default: they have none.", least=1)
    qk_head_dim: int = option(128, "Features of such a query or key that are not rotated.", least=1)
    qk_pos_emb_head_dim: int = option(64, "Features that are.", least=2)
    v_head_dim: int = option(128, "Features of such a value.", least=1)
    rotary_interleaved: bool = option(False, "Latent attention rotates neighbouring features together.")
    ffn_hidden_size: int = option(
        None, "Width of the feed-forward layer. Default: 4 x the hidden size, or 8/3 x if it is gated.", least=1
    )
    max_position_embeddings: int = option(None, "The longest context. Default: --seq-length.", least=1)
    vocab_size: int = option(
        None, "Rows of the embedding. Default: the tokenizer's size, or the data's largest id plus one.", least=1
    )
    use_rotary_position_embeddings: bool = option(False, "Rotary positions instead of learned ones.")
    rotary_percent: float = option(1.0, "The share of a head's features that are rotated, up to 1.", above=0)
    rope_theta: float = option(10000.0, "Base of the rotary frequencies.", above=0, aliases=["rotary_base"])
    window_rope_theta: float | None = option(
        None, "A base of their own for the blocks with a window, whose frequencies are then never scaled.", above=0
    )
    rope_scaling_type: str = option(
        "llama3",
        "Which frequencies slow down: all for linear, else the low ones.",
        choices=["llama3", "linear", "yarn"],
    )
    rope_scaling_factor: float | None = option(
        None, "How much they do, given that type or --use-rope-scaling, with which it is 8.", least=1
    )
    rope_original_context: int = option(8192, "The context before that scaling.", least=1)
    yarn_beta_fast: float = option(32.0, "YaRN keeps a frequency with more turns than this in that context.", above=0)
    yarn_beta_slow: float = option(1.0, "It slows one with fewer turns than this by the whole factor.", above=0)
    yarn_attention_factor: float | None = option(
        None, "YaRN's factor on rotated queries and keys. Default: 1 + ln(the scaling factor) / 10.", above=0
    )
    normalization: str = option("layernorm", "The kind of norm.", choices=["layernorm", "rmsnorm"])
    layernorm_epsilon: float = option(1e-5, "Epsilon of either norm.", above=0, aliases=["norm_epsilon"])
    norm_position: str = option(
        "before", "Normalise what a sublayer reads, or what it writes, or both.", choices=["before", "after", "both"]
    )
    apply_layernorm_1p: bool = option(False, "A norm multiplies by 1 + its weight, which starts at 0.")
    swiglu: bool = option(False, "SwiGLU instead of GELU.")
    geglu: bool = option(False, "A gated GELU instead of GELU.")
    squared_relu: bool = option(False, "The square of ReLU instead of GELU.")
    qk_layernorm: bool = option(False, "Normalise each head's queries and keys.", aliases=["qk_norm"])
    qk_norm_across_heads: bool = option(False, "Normalise all heads together instead, as OLMo 2 does.")
    value_residual: bool = option(
        False, "Average each block's attention values with the first block's, and halve those."
    )
    disable_bias_linear: bool = option(False, "No biases in the linear layers.")
    add_qkv_bias: bool = option(False, "Keep the biases of queries, keys and values, as Qwen2 does.")
    untie_embeddings_and_output_weights: bool = option(False, "Give the output layer weights of its own.")
    scale_embeddings: bool = option(False, "Multiply the tokens' embeddings by the root of the hidden size.")
    block_lm: bool = option(False, "Fill blanks as GLM does, instead of predicting each next token.")
    task_mask: bool = option(False, "Give GLM's sentences [sMASK] and its long span [gMASK], instead of [MASK].")
    attention_layer: str | None = option(
        None, "A class of your own as each block's attention.", metavar="FILE.py:NAME", takes_class=True
    )
    feed_forward_layer: str | None = option(
        None, "A class of your own as each block's feed-forward layer.", metavar="FILE.py:NAME", takes_class=True
    )
    hidden_dropout: float = option(0.0, "Dropout on embeddings and block outputs (Megatron: 0.1).", least=0, below=1)
    attention_dropout: float = option(0.0, "Dropout on attention weights (Megatron: 0.1).", least=0, below=1)
    init_method_std: float = option(0.02, "Standard deviation of the initial weights.", least=0)
    zero_init_projections: bool = option(False, "Start each block as the identity, with output projections of zero.")
    z_loss: float = option(
        0.0, "Weight of the logits' squared log normaliser, such as 1e-4. The logged loss leaves it out.", least=0
    )
    num_experts: int = option(1, "Feed-forward layers in a block, among which a router chooses.", least=1)
    topk: int = option(1, "Experts that each token goes to.", least=1, aliases=["moe_router_topk"])
    moe_ffn_hidden_size: int | None = option(None, "Width of an expert. Default: --ffn-hidden-size.", least=1)
    moe_shared_expert_intermediate_size: int | None = option(
        None, "Width of a further expert that every token goes to. Default: there is none.", least=1
    )
    moe_shared_expert_gate: bool = option(False, "Weight the shared expert by a sigmoid gate, as Qwen2-MoE does.")
    expert_interval: int = option(
        1, "Only each block with a multiple of this number has experts (Megatron: 2).", least=1
    )
    moe_dense_layers: tuple[int, ...] = option(
        (), "Further blocks, counted from 0, that have no experts.", least=0, metavar="N"
    )
    moe_router_score_function: str = option("softmax", "How experts are scored.", choices=["softmax", "sigmoid"])
    moe_norm_topk_prob: bool | None = option(
        None, "Scale the chosen experts' scores to add up to 1. Default: if several are chosen."
    )
    moe_router_topk_scaling_factor: float = option(1.0, "A further factor on those scores.", above=0)
    moe_router_num_groups: int = option(1, "Equal groups of experts, each scored by its best two.", least=1)
    moe_router_group_topk: int = option(1, "The best groups, from which a token's experts must come.", least=1)
    moe_router_enable_expert_bias: bool = option(
        False, "Balance by a bias on the scores, which only steers the choice, as DeepSeek-V3 does."
    )
    moe_router_bias_update_rate: float = option(
        2e-3, "The step of that bias in an iteration (Megatron: 1e-3).", least=0
    )
    moe_router_load_balancing_type: str | None = option(
        None,
        "The balancing loss: over the global batch, or aux_loss over each pass, which depends on the layout. "
        "Default: global_aux_loss, or none with an expert bias.",
        choices=["global_aux_loss", "aux_loss", "none"],
    )
    moe_loss_coeff: float = option(
        0.01,
        "Weight of each layer's balancing loss (Megatron: 0.1). The logged loss leaves it out.",
        least=0,
        aliases=["moe_aux_loss_coeff"],
    )
    moe_balance_across_layers: bool = option(
        False, "The global loss takes each expert's share over all layers together, as a model of transformers does."
    )
    moe_train_capacity_factor: float | None = option(
        None,
        "In training, an expert drops what exceeds this multiple of its even share of a pass. Default: it drops none.",
        above=0,
        aliases=["moe_expert_capacity_factor"],
    )
    disable_moe_token_dropping: bool = option(False, "Drop no token, whatever the capacity factor.")

    @property
    def named_layers(self) -> dict[str, str]:
        """FILE.py:NAME for each layer of the user's, by the layer's name in a block."""
        layers = {"attention": self.attention_layer, "feed_forward": self.feed_forward_layer}
        return {place: name for place, name in layers.items() if name}

    def without_named_layers(self) -> "ModelSettings":
        """Return the same model with the built-in layers, which can be built with no code of the user's."""
        return dataclasses.replace(self, attention_layer=None, feed_forward_layer=None)

    @property
    def head_size(self) -> int:
        """The features of a query or a key."""
        if self.multi_latent_attention:
            return self.qk_head_dim + self.qk_pos_emb_head_dim
        return self.kv_channels or self.hidden_size // self.num_attention_heads

    @property
    def padded_head_size(self) -> int:
        """The width to which latent attention pads queries, keys and values, since fused kernels need one for all."""
        return max(self.head_size, self.v_head_dim) if self.multi_latent_attention else self.head_size

    @property
    def rotated_size(self) -> int:
        return self.qk_pos_emb_head_dim if self.multi_latent_attention else int(self.head_size * self.rotary_percent)

    @property
    def query_size(self) -> int:
        """The width of all query heads together."""
        return self.num_attention_heads * self.head_size

    @property
    def key_size(self) -> int:
        """The width of all key heads together, which is also that of the value heads."""
        return self.num_key_value_heads * self.head_size

    @property
    def query_rows(self) -> int:
        """The features that attention projects to for its queries. Each head's are followed by those of any gate."""
        return self.query_size * (2 if self.attention_output_gate else 1)

    def has_window(self, layer: int) -> bool:
        return self.window_size is not None and layer not in self.full_attention_layers and not self.is_delta(layer)

    def is_delta(self, layer: int) -> bool:
        """Return whether a block has a gated delta net in place of attention."""
        return (layer + 1) % self.linear_attention_freq != 0 and layer not in self.full_attention_layers

    @property
    def delta_layers(self) -> list[int]:
        return [layer for layer in range(self.num_layers) if self.is_delta(layer)]

    @property
    def delta_share(self) -> float:
        """The share of the blocks that have a gated delta net. Estimates take each block as that mix of both kinds."""
        return len(self.delta_layers) / self.num_layers if self.linear_attention_freq > 1 else 0

    @property
    def delta_sizes(self) -> DeltaSizes:
        heads = self.linear_num_key_heads or self.num_attention_heads
        size = self.linear_key_head_dim or self.head_size
        value_heads, value_size = self.linear_num_value_heads or heads, self.linear_value_head_dim or size
        return DeltaSizes(heads, value_heads, size, value_size, self.linear_conv_kernel_dim)

    @property
    def is_gated(self) -> bool:
        return self.swiglu or self.geglu

    @property
    def has_dropout(self) -> bool:
        return bool(self.hidden_dropout or self.attention_dropout)

    @property
    def expert_layers(self) -> list[int]:
        """The blocks that have experts, counted from 0."""
        layers = range(self.expert_interval - 1, self.num_layers if self.num_experts > 1 else 0, self.expert_interval)
        return [layer for layer in layers if layer not in self.moe_dense_layers]

    @property
    def expert_size(self) -> int:
        return self.moe_ffn_hidden_size or self.ffn_hidden_size

    @property
    def expert_capacity(self) -> float | None:
        return None if self.disable_moe_token_dropping else self.moe_train_capacity_factor

    @property
    def normalises_gates(self) -> bool:
        """Whether gates add up to 1. By default a lone one is left as it is, or the router would learn nothing."""
        return self.topk > 1 if self.moe_norm_topk_prob is None else self.moe_norm_topk_prob

    @property
    def balancing_type(self) -> str:
        usual = "none" if self.moe_router_enable_expert_bias else "global_aux_loss"
        return self.moe_router_load_balancing_type or usual

    @property
    def losses_in_transformers(self) -> float:
        """Our balancing loss over that of `transformers`, which averages the layers and adds up the choices."""
        return len(self.expert_layers) / self.topk

    @property
    def routes_by_pass(self) -> bool:
        """Whether a mixture depends on which tokens share a micro-batch, and so on the layout."""
        is_balanced_so = self.balancing_type == "aux_loss" and self.moe_loss_coeff
        return bool(self.expert_layers and (is_balanced_so or self.expert_capacity))

    @property
    def weights_in_attention(self) -> float:
        """The elements of the matrices in a block's attention or delta net, as a mean over the blocks."""
        if not (share := self.delta_share):
            return self._weights_in_softmax_attention
        sizes = self.delta_sizes
        in_delta = self.hidden_size * (sizes.mixed_features + 2 * sizes.value_features + 2 * sizes.value_heads)
        return share * in_delta + (1 - share) * self._weights_in_softmax_attention

    @property
    def _weights_in_softmax_attention(self) -> int:
        width = self.hidden_size
        if not self.multi_latent_attention:
            return width * (self.query_rows + self.query_size + 2 * self.key_size)
        heads = self.num_attention_heads
        queries = self.q_lora_rank * (width + self.query_size) if self.q_lora_rank else width * self.query_size
        latent = width * (self.kv_lora_rank + self.qk_pos_emb_head_dim)
        expanded = self.kv_lora_rank * heads * (self.qk_head_dim + self.v_head_dim)
        return queries + latent + expanded + heads * self.v_head_dim * width

    def features_in_feed_forward(self, has_experts: bool) -> int:
        """Return the inner features that a block computes for one token."""
        routed = self.topk * self.expert_size + (self.moe_shared_expert_intermediate_size or 0)
        return routed if has_experts else self.ffn_hidden_size

    def weights_in_feed_forward(self, layers: int, routed: int) -> int:
        """Return the feed-forward weights that a token meets in some `layers`, of which `routed` have experts."""
        features = (layers - routed) * self.ffn_hidden_size + routed * self.features_in_feed_forward(True)
        return self.hidden_size * ((3 if self.is_gated else 2) * features + routed * self.num_experts)

    def architecture(self) -> dict[str, Any]:
        """Return the settings that give stored weights their meaning. A layer's file may move, so it is left out."""
        values = {name: value for name, value in dataclasses.asdict(self).items() if name not in _NOT_ARCHITECTURE}
        return values | {f"{place}_layer": name.rpartition(":")[2] for place, name in self.named_layers.items()}
