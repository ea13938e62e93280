"""Refuses flags of the built-in model that do not go together, or would have no effect."""

from megatrain.config.model import ModelSettings
from megatrain.config.options import Choices, flag_of, refuse_any
from megatrain.errors import InputError

_LATENT = ["kv_lora_rank", "q_lora_rank", "qk_head_dim", "qk_pos_emb_head_dim", "v_head_dim", "rotary_interleaved"]
_NOT_LATENT = [
    *("kv_channels", "qk_layernorm", "qk_norm_across_heads", "value_residual", "add_qkv_bias"),
    "attention_output_gate",
]
_OF_DELTA = [
    *("experimental_attention_variant", "linear_num_key_heads", "linear_num_value_heads", "linear_key_head_dim"),
    *("linear_value_head_dim", "linear_conv_kernel_dim"),
]
# Each with the reason, and the way out.
_NOT_DELTA = {
    "block_lm": "reads only forwards, and a GLM's text is read both ways; use another --model, or --no-block-lm",
    "value_residual": "has no values that a later block's attention could take; add --no-value-residual",
    "attention_layer": "and --attention-layer both take the place of attention; add --linear-attention-freq 1",
}
_YARN = ["yarn_beta_fast", "yarn_beta_slow", "yarn_attention_factor"]
_OF_EXPERTS = [
    *("moe_ffn_hidden_size", "moe_shared_expert_intermediate_size", "moe_dense_layers", "moe_router_score_function"),
    *("moe_router_topk_scaling_factor", "moe_router_num_groups", "moe_router_enable_expert_bias"),
]


def check_model(model: ModelSettings, asked: Choices) -> None:
    activations = {"swiglu": "SwiGLU", "geglu": "GeGLU", "squared_relu": "the squared ReLU"}
    if len(chosen := [name for name in activations if getattr(model, name)]) > 1:
        ways = " or ".join(flag_of(f"no_{name}") for name in chosen[:2])
        raise InputError(f"{activations[chosen[0]]} and {activations[chosen[1]]} are both on; add {ways}")
    for name in ["apply_layernorm_1p", "qk_norm_across_heads"]:
        if getattr(model, name) and model.normalization != "rmsnorm":
            raise InputError(f"{flag_of(name)} is for RMSNorm; add --normalization rmsnorm")
    if model.apply_layernorm_1p and (model.qk_norm_across_heads or model.multi_latent_attention):
        raise InputError("--apply-layernorm-1p is not for latent attention or --qk-norm-across-heads; remove one")
    for name in ["full_attention_layers", "moe_dense_layers"]:
        if name in asked and max(asked[name].value, default=0) >= model.num_layers:
            raise InputError(f"{asked[name]} names a block that the model lacks; its last is {model.num_layers - 1}")
    if model.attention_layer and model.multi_latent_attention:
        raise InputError("--attention-layer takes the place of latent attention; add --no-multi-latent-attention")
    if model.feed_forward_layer and model.num_experts > 1:
        raise InputError("--feed-forward-layer takes the place of a mixture of experts; use --num-experts 1")
    _check_attention(model, asked)
    _check_rotation(model, asked)
    _check_delta(model, asked)
    _check_experts(model, asked)


def _check_attention(model: ModelSettings, asked: Choices) -> None:
    if not model.window_size:
        of_windows = ["window_rope_theta", *["full_attention_layers"] * (model.linear_attention_freq == 1)]
        refuse_any(asked, of_windows, "needs a window; add --window-size")
    if model.attention_output_gate and model.qk_norm_across_heads:
        raise InputError("--attention-output-gate is not for --qk-norm-across-heads; turn one off")
    if not model.rope_scaling_factor:
        refuse_any(asked, ["rope_scaling_type"], "needs a factor; add --rope-scaling-factor")
    if model.rope_scaling_type != "yarn":
        refuse_any(asked, _YARN, "is for YaRN; add --rope-scaling-type yarn")
    if not model.multi_latent_attention:
        refuse_any(asked, _LATENT, "is for latent attention; add --multi-latent-attention")
        return
    if name := next((name for name in _NOT_LATENT if getattr(model, name)), None):
        raise InputError(f"{asked.get(name, flag_of(name))} is not for latent attention; turn one off")
    if model.num_key_value_heads != model.num_attention_heads:
        raise InputError(f"latent attention has no groups; use --num-key-value-heads {model.num_attention_heads}")
    if not model.use_rotary_position_embeddings:
        raise InputError("latent attention needs rotary positions; add --use-rotary-position-embeddings")


def _check_rotation(model: ModelSettings, asked: Choices) -> None:
    if model.rotary_percent == 1:
        return
    if not model.use_rotary_position_embeddings or model.multi_latent_attention:
        refuse_any(asked, ["rotary_percent"], "is for rotary positions, and not those of latent attention; remove it")
    elif model.rotary_percent > 1:
        raise InputError(f"--rotary-percent {model.rotary_percent:g} is a share, such as 0.25; give at most 1")


def _check_delta(model: ModelSettings, asked: Choices) -> None:
    if model.linear_attention_freq == 1:
        refuse_any(asked, _OF_DELTA, "is for a gated delta net; add --linear-attention-freq 4")
    if not model.delta_layers:
        return
    if why := next((why for name, why in _NOT_DELTA.items() if getattr(model, name)), None):
        raise InputError(f"a gated delta net {why}")
    sizes = model.delta_sizes
    if sizes.value_heads % sizes.key_heads:
        raise InputError(
            f"--linear-num-value-heads {sizes.value_heads} is not a multiple of the {sizes.key_heads} key heads; "
            f"try {(sizes.group + 1) * sizes.key_heads}, or another --linear-num-key-heads"
        )


def _check_experts(model: ModelSettings, asked: Choices) -> None:
    if model.num_experts == 1:
        refuse_any(asked, _OF_EXPERTS + ["topk"] * (model.topk > 1), "needs experts; add --num-experts 8")
        return
    if not model.expert_layers:
        cause = "--moe-dense-layers" if model.moe_dense_layers else f"--expert-interval {model.expert_interval}"
        raise InputError(f"{cause} leaves no block with experts; lower it")
    groups, chosen_groups = model.moe_router_num_groups, model.moe_router_group_topk
    if model.num_experts % groups:
        raise InputError(f"--moe-router-num-groups {groups} does not divide --num-experts {model.num_experts}")
    if chosen_groups > groups:
        raise InputError(f"--moe-router-group-topk {chosen_groups} is more than the {groups} groups; lower it")
    if model.topk > (most := model.num_experts // groups * chosen_groups):
        raise InputError(f"--topk {model.topk} is more than the {most} experts that a token can choose from; lower it")
    if (
        "moe_shared_expert_gate" in asked
        and model.moe_shared_expert_gate
        and not model.moe_shared_expert_intermediate_size
    ):
        raise InputError("--moe-shared-expert-gate needs that expert; add --moe-shared-expert-intermediate-size")
    if not model.moe_router_enable_expert_bias:
        refuse_any(asked, ["moe_router_bias_update_rate"], "needs the bias; add --moe-router-enable-expert-bias")
    if model.balancing_type == "none" and not model.moe_router_load_balancing_type:
        why = "has no effect with an expert bias; add --moe-router-load-balancing-type global_aux_loss to have both"
        refuse_any(asked, ["moe_loss_coeff"], why)
