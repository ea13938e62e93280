"""Tiny models of each family of `transformers`, drawn at random or fixed."""

import torch
import transformers
from hypothesis import strategies as st

VOCABULARY = 257
_NO_IDS = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"])
_LAYER_TYPES = ["sliding_attention", "full_attention"]
_HYBRID_TYPES = ["linear_attention", "full_attention"]


def _rope(pick):
    yarn = {"rope_type": "yarn", "factor": pick([4.0, 2.5]), "original_max_position_embeddings": pick([16, 24])}
    yarn |= pick([{"mscale": 0.7, "mscale_all_dim": 1.3}, {}, {"attention_factor": 1.4, "beta_fast": 2.0}])
    llama3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    kinds = [yarn, {"rope_type": "default"}, {"rope_type": "linear", "factor": 3.0}]
    return pick([*kinds, llama3 | {"original_max_position_embeddings": 32}]) | {"rope_theta": pick([50.0, 1e4])}


def config_of(kind, pick=lambda choices: choices[0], **changes):
    """`pick` chooses among each field's values. The first ones use the most features."""
    layers = pick([3, 1, 2, 4])
    fields = {
        "vocab_size": VOCABULARY,
        "hidden_size": pick([24, 12]),
        "num_hidden_layers": layers,
        "num_attention_heads": 6,
        "num_key_value_heads": pick([3, 1, 2, 6]),
        "head_dim": pick([8, 4]),
        "intermediate_size": pick([21, 16]),
        "max_position_embeddings": 64,
        "rms_norm_eps": pick([1e-3, 1e-6]),
        "tie_word_embeddings": pick([True, False]),
        "rope_parameters": _rope(pick),
    }
    windows = {"sliding_window": pick([5, 2, 40])}
    types = {"layer_types": [pick(_LAYER_TYPES[:: 1 - layer % 2 * 2]) for layer in range(layers)]}
    routing = {"num_experts_per_tok": pick([3, 1, 2]), "router_aux_loss_coef": 0.0}
    sparse = routing | {
        "num_experts": pick([6, 4]),
        "moe_intermediate_size": pick([7, 8]),
        "norm_topk_prob": pick([True, False]),
        "decoder_sparse_step": pick([1, 2]),
        "mlp_only_layers": pick([[0], []]),
    }
    if kind in ("qwen2", "qwen3", "qwen2_moe"):
        fields |= pick([windows | types | {"use_sliding_window": True}, {}])
    if kind == "qwen2_moe":
        fields |= sparse | {"shared_expert_intermediate_size": 10, "qkv_bias": pick([True, False])}
    if kind == "qwen3_moe":
        fields |= sparse | windows | {"use_sliding_window": pick([True, False])}
    if kind == "mixtral":
        fields |= routing | {"num_local_experts": pick([6, 4]), "sliding_window": pick([5, None])}
    if kind == "gemma3_text":
        local = {"rope_type": "default", "rope_theta": pick([20.0, 1e4])}
        fields["rope_parameters"] = dict(zip(_LAYER_TYPES, [local, fields["rope_parameters"]], strict=True))
        fields |= windows | types | {"query_pre_attn_scalar": pick([11, 8])}
    if kind in HYBRIDS:
        fields["rope_parameters"]["partial_rotary_factor"] = pick([0.5, 1.0])
        attending = min(1, layers - 1)  # transformers needs one such block
        fields["layer_types"] = ["full_attention" if n == attending else pick(_HYBRID_TYPES) for n in range(layers)]
        fields |= {"linear_num_key_heads": pick([3, 1]), "linear_num_value_heads": pick([6, 3])}
        fields |= {"linear_key_head_dim": pick([5, 8]), "linear_value_head_dim": pick([7, 8])}
        fields["linear_conv_kernel_dim"] = pick([4, 2, 1])
    if kind == "qwen3_next":
        fields |= sparse | {"shared_expert_intermediate_size": 10}
    if kind == "qwen3_5_moe_text":
        del fields["intermediate_size"]
        fields |= routing | {"num_experts": pick([6, 4]), "moe_intermediate_size": 7}
        fields["shared_expert_intermediate_size"] = 10
    if kind == "deepseek_v3":
        del fields["head_dim"]
        groups, chosen = pick([(4, 2), (2, 2), (1, 1)])
        fields |= {
            "num_key_value_heads": 6,
            "q_lora_rank": pick([7, None]),
            "kv_lora_rank": 9,
            "qk_nope_head_dim": pick([5, 2]),
            "qk_rope_head_dim": pick([8, 4]),
            "v_head_dim": pick([6, 14]),
            "rope_interleave": pick([True, False]),
            "n_routed_experts": 12,
            "n_shared_experts": pick([2, 1]),
            "n_group": groups,
            "topk_group": chosen,
            "num_experts_per_tok": pick([3, 1]),
            "moe_intermediate_size": 7,
            "first_k_dense_replace": pick([1, 0]),
            "norm_topk_prob": pick([True, False]),
            "routed_scaling_factor": pick([2.5, 1.0]),
        }
    return transformers.AutoConfig.for_model(kind, **fields | _NO_IDS | changes)


def drawn_config(kind, data):
    return config_of(kind, lambda choices: data.draw(st.sampled_from(choices)))


def random_model(config):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager").eval()
    adds_one = "gemma" in config.model_type or config.model_type in HYBRIDS
    for name, tensor in model.state_dict().items():
        mean = 1.0 if "norm" in name and not adds_one else 0.0  # a delta net's norm near 1 makes training chaotic
        tensor.normal_(*(-2.0, 2.0) if "A_log" in name else (mean, 0.2))  # some heads remember long, and some nothing
    return model


DENSE = ["qwen3", "gemma3_text", "olmo2", "qwen3_5_text"]
MIXTURES = ["mixtral", "qwen2_moe", "qwen3_moe", "deepseek_v3", "qwen3_next", "qwen3_5_moe_text"]
HYBRIDS = ["qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"]
