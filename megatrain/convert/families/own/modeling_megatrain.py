"""A model that megatrain trained, for `transformers`. Load it with `trust_remote_code=True`.

`config.settings` holds the flags that it was trained with. A GLM takes `spans` too: 0 in its text, which all tokens
see, and counting from 1 in each piece that fills a blank. Shapes: B samples, S positions, L keys, H heads.
"""

from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import DynamicCache, GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast, SequenceClassifierOutput

Settings = SimpleNamespace


class MegatrainConfig(PreTrainedConfig):
    model_type = "megatrain"


class RmsNorm(nn.Module):
    def __init__(self, width: int, epsilon: float, offset: float = 0) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.full([width], 1.0 - offset))
        self.epsilon, self.offset = epsilon, offset

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.float(), self.weight.shape, self.weight.float() + self.offset, self.epsilon).to(x.dtype)


def make_norm(s: Settings, width: int, is_wanted: bool = True) -> nn.Module:
    if not is_wanted:
        return nn.Identity()
    if s.normalization == "layernorm":
        return nn.LayerNorm(width, s.layernorm_epsilon)
    return RmsNorm(width, s.layernorm_epsilon, offset=s.apply_layernorm_1p)


class Attention(nn.Module):
    def __init__(self, s: Settings) -> None:
        super().__init__()
        self.s = s
        self.widths = [heads * s.head_size for heads in (s.num_attention_heads, *[s.num_key_value_heads] * 2)]
        self.qkv = nn.Linear(s.hidden_size, sum(self.widths), s.add_qkv_bias or not s.disable_bias_linear)
        self.out = nn.Linear(self.widths[0], s.hidden_size, not s.disable_bias_linear)
        self.normalised = self.widths[:2] if s.qk_norm_across_heads else [s.head_size] * 2
        has_norms = s.qk_layernorm or s.qk_norm_across_heads
        self.query_norm, self.key_norm = (make_norm(s, width, has_norms) for width in self.normalised)

    def forward(self, x: Tensor) -> list[Tensor]:
        """Return the queries, keys and values, (B, S, H, features)."""
        queries, keys, values = self.qkv(x).split(self.widths, -1)
        queries = self.query_norm(queries.unflatten(-1, (-1, self.normalised[0])))
        keys = self.key_norm(keys.unflatten(-1, (-1, self.normalised[1])))
        return [each.reshape(*x.shape[:2], -1, self.s.head_size) for each in (queries, keys, values)]


class LatentAttention(nn.Module):
    def __init__(self, s: Settings) -> None:
        super().__init__()
        self.s = s
        heads = s.num_attention_heads
        self.query_down = nn.Linear(s.hidden_size, s.q_lora_rank, False) if s.q_lora_rank else nn.Identity()
        self.query_norm = RmsNorm(s.q_lora_rank, 1e-6) if s.q_lora_rank else nn.Identity()
        self.query_up = nn.Linear(s.q_lora_rank or s.hidden_size, heads * s.head_size, False)
        self.key_value_down = nn.Linear(s.hidden_size, s.kv_lora_rank + s.qk_pos_emb_head_dim, False)
        self.key_value_norm = RmsNorm(s.kv_lora_rank, 1e-6)
        self.key_value_up = nn.Linear(s.kv_lora_rank, heads * (s.qk_head_dim + s.v_head_dim), False)
        self.out = nn.Linear(heads * s.v_head_dim, s.hidden_size, False)

    def forward(self, x: Tensor) -> list[Tensor]:
        s = self.s
        by_head = (*x.shape[:2], s.num_attention_heads, -1)
        queries = self.query_up(self.query_norm(self.query_down(x))).view(by_head)
        latent, shared = self.key_value_down(x).tensor_split([s.kv_lora_rank], -1)
        keys, values = self.key_value_up(self.key_value_norm(latent)).view(by_head).tensor_split([s.qk_head_dim], -1)
        keys = torch.cat([keys, shared[:, :, None].expand(by_head)], -1)
        order = list(range(s.head_size))
        if s.rotary_interleaved:
            order[s.qk_head_dim :] = order[s.qk_head_dim :: 2] + order[s.qk_head_dim + 1 :: 2]
        return [queries[..., order], keys[..., order], values]


def rotate(x: Tensor, positions: Tensor, frequencies: list[float], amplitude: float) -> Tensor:
    angles = positions[:, :, None, None] * torch.tensor(frequencies, dtype=torch.float32, device=x.device)
    cos, sin = amplitude * angles.cos(), amplitude * angles.sin()
    fixed, first, second = x.split([x.shape[-1] - 2 * len(frequencies), *[len(frequencies)] * 2], -1)
    return torch.cat([fixed, first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


class FeedForward(nn.Module):
    def __init__(self, s: Settings, inner: int) -> None:
        super().__init__()
        self.s = s
        self.up = nn.Linear(s.hidden_size, 2 * inner if s.swiglu or s.geglu else inner, not s.disable_bias_linear)
        self.out = nn.Linear(inner, s.hidden_size, not s.disable_bias_linear)

    def forward(self, x: Tensor) -> Tensor:
        x, *gated = self.up(x).split(self.out.in_features, -1)
        x = F.silu(x) if self.s.swiglu else F.relu(x) ** 2 if self.s.squared_relu else F.gelu(x, approximate="tanh")
        return self.out(x * gated[0] if gated else x)


class Mixture(nn.Module):
    def __init__(self, s: Settings) -> None:
        super().__init__()
        self.s = s
        shared = s.moe_shared_expert_intermediate_size
        self.router = nn.Linear(s.hidden_size, s.num_experts, False)
        self.experts = nn.ModuleList(FeedForward(s, s.expert_size) for _ in range(s.num_experts))
        self.shared = FeedForward(s, shared) if shared else None
        self.shared_gate = nn.Linear(s.hidden_size, 1, False) if s.moe_shared_expert_gate else None
        bias = torch.zeros(s.num_experts, dtype=torch.float32)
        self.expert_bias = nn.Buffer(bias) if s.moe_router_enable_expert_bias else None

    def forward(self, x: Tensor) -> Tensor:
        s = self.s
        is_precise = s.moe_router_score_function == "sigmoid"
        logits = F.linear(x.float(), self.router.weight.float()) if is_precise else self.router(x).float()
        scores = logits.softmax(-1) if s.moe_router_score_function == "softmax" else logits.sigmoid()
        groups = scores if self.expert_bias is None else scores + self.expert_bias
        groups = groups.unflatten(-1, (s.moe_router_num_groups, -1))
        ranks = groups.sort(-1).values[..., -2:].sum(-1).argsort(-1, descending=True).argsort(-1)
        choices = groups.where(ranks[..., None] < s.moe_router_group_topk, -torch.inf).flatten(-2).topk(s.topk).indices
        gates = scores.gather(-1, choices)
        gates = s.moe_router_topk_scaling_factor * (F.normalize(gates, 1, -1, 1e-20) if s.normalises_gates else gates)
        output = torch.zeros_like(x) if self.shared is None else self.shared(x)
        if self.shared_gate is not None:
            output = output * self.shared_gate(x).sigmoid()
        for number in choices.unique().tolist():
            *token, choice = (choices == number).nonzero(as_tuple=True)
            share = self.experts[number](x[tuple(token)]) * gates[(*token, choice)][:, None]
            output = output.index_put(tuple(token), share.to(x.dtype), accumulate=True)
        return output


class Block(nn.Module):
    def __init__(self, s: Settings, layer: int) -> None:
        super().__init__()
        self.s, self.layer = s, layer
        self.attention = LatentAttention(s) if s.multi_latent_attention else Attention(s)
        self.feed_forward = Mixture(s) if layer in s.expert_layers else FeedForward(s, s.ffn_hidden_size)
        self.attention_norm = make_norm(s, s.hidden_size, s.norm_position != "after")
        self.feed_forward_norm = make_norm(s, s.hidden_size, s.norm_position != "after")
        self.attention_output_norm = make_norm(s, s.hidden_size, s.norm_position != "before")
        self.feed_forward_output_norm = make_norm(s, s.hidden_size, s.norm_position != "before")
        self.dropout = nn.Dropout(s.hidden_dropout)

    def forward(self, x: Tensor, first: Any, positions: Tensor, mask: Tensor, cache: Any) -> tuple[Tensor, Tensor]:
        """Return the output, and the `first` block's values."""
        s = self.s
        queries, keys, own_values = self.attention(self.attention_norm(x))
        values = (own_values + (0 if first is None else first)) / 2 if s.value_residual else own_values
        if rotation := s.rotations[s.has_window[self.layer]]:
            queries, keys = rotate(queries, positions, **rotation), rotate(keys, positions, **rotation)
        queries, keys, values = (each.transpose(1, 2) for each in (queries, keys, values))
        if cache is not None:
            keys, values = cache.update(keys, values, self.layer)
        attended = F.scaled_dot_product_attention(
            queries, keys, values, mask, s.attention_dropout * self.training, scale=s.softmax_scale, enable_gqa=True
        )
        x = x + self.dropout(self.attention_output_norm(self.attention.out(attended.transpose(1, 2).flatten(2))))
        x = x + self.dropout(self.feed_forward_output_norm(self.feed_forward(self.feed_forward_norm(x))))
        return x, own_values if first is None else first


class Backbone(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.s = s = Settings(**config.settings)
        rows = {"tokens": config.vocab_size}
        rows |= {} if s.use_rotary_position_embeddings else {"positions": s.max_position_embeddings}
        rows |= {"spans": s.max_position_embeddings + 2} if s.block_lm else {}
        self.embedding = nn.ModuleDict({name: nn.Embedding(count, s.hidden_size) for name, count in rows.items()})
        self.blocks = nn.ModuleList(Block(s, layer) for layer in range(s.num_layers))
        self.norm = make_norm(s, s.hidden_size)

    def forward(self, tokens: Tensor, is_text: Any, positions: Any, spans: Any, cache: Any = None) -> Tensor:
        s = self.s
        past = 0 if cache is None else cache.get_seq_length()
        keys = torch.arange(past + tokens.shape[1], device=tokens.device)
        is_text = torch.ones_like(keys)[None] if is_text is None else is_text.long()
        if positions is None:
            positions = (is_text.cumsum(1) - 1).clamp(min=0)[:, past:]
        ids = {"positions": positions, "spans": torch.zeros_like(tokens) if spans is None else spans}

        distances = keys[past:, None] - keys
        is_seen = (distances >= 0)[None, None]  # (B, 1, S, L)
        if s.block_lm:
            is_seen = is_seen | F.pad(ids["spans"] == 0, (past, 0))[:, None, None]
        is_seen = (is_seen & is_text.bool()[:, None, None]) | (distances == 0)

        x = self.embedding["tokens"](tokens)
        x = x * x.new_tensor(s.hidden_size**0.5) if s.scale_embeddings else x
        x = x + sum(self.embedding[name](ids[name]) for name in ids if name in self.embedding)
        x, first = F.dropout(x, s.hidden_dropout, self.training), None
        for block, has_window in zip(self.blocks, s.has_window, strict=True):
            x, first = block(
                x, first, positions, is_seen & (distances < s.window_size) if has_window else is_seen, cache
            )
        return self.norm(x)


class MegatrainPreTrainedModel(PreTrainedModel):
    config_class = MegatrainConfig
    base_model_prefix = "model"
    _no_split_modules = ["Block"]  # noqa: RUF012
    _supports_sdpa = True

    def get_input_embeddings(self) -> nn.Module:
        return self.model.embedding["tokens"]


class MegatrainForCausalLM(MegatrainPreTrainedModel, GenerationMixin):
    _tied_weights_keys = {"lm_head.weight": "model.embedding.tokens.weight"}  # noqa: RUF012

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.model = Backbone(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, False)
        self.post_init()

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Any = None,
        labels: Tensor | None = None,
        spans: Tensor | None = None,
        use_cache: bool | None = None,
        **keywords: Any,
    ) -> Any:
        cache = DynamicCache() if use_cache and cache is None else cache
        logits = self.lm_head(self.model(input_ids, attention_mask, position_ids, spans, cache))
        loss = None if labels is None else self.loss_function(logits, labels, self.config.vocab_size, **keywords)
        return CausalLMOutputWithPast(loss=loss, logits=logits, cache=cache)


class MegatrainForSequenceClassification(MegatrainPreTrainedModel):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.model = Backbone(config)
        self.score = nn.Linear(config.hidden_size, config.num_labels, False)
        self.post_init()

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, labels: Tensor | None = None, **unused: Any
    ) -> Any:
        """Classify each text by its last token."""
        is_text = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        last = is_text.cumsum(1).argmax(1)
        logits = self.score(self.model(input_ids, is_text, None, None)[torch.arange(len(last)), last])
        return SequenceClassifierOutput(loss=None if labels is None else F.cross_entropy(logits, labels), logits=logits)
