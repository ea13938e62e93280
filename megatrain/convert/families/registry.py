"""The model families, and the choice among them for an import or an export."""

import json
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch

from megatrain.config.model import ModelSettings
from megatrain.convert.families import deepseek_v3, gemma3, gpt2, llama, mistral, olmo2, qwen2, qwen3, qwen3_next
from megatrain.convert.families.contract import Config, Family, Part
from megatrain.convert.families.own.family import Own
from megatrain.errors import import_hf
from megatrain.models.rotary import rotary_frequencies

# An export takes the first family that can express the model.
FAMILIES: list[Family] = [
    gpt2.Gpt2(),
    qwen2.Qwen2(),
    llama.Llama(),
    mistral.Mistral(),
    qwen3.Qwen3(),
    gemma3.Gemma3(),
    olmo2.Olmo2(),
    mistral.Mixtral(),
    qwen2.Qwen2Moe(),
    qwen3.Qwen3Moe(),
    deepseek_v3.DeepSeekV3(),
    qwen3_next.Qwen35(),
    qwen3_next.Qwen35Moe(),
    qwen3_next.Qwen3Next(),
    Own(),
]
# Models that also see, of which the built-in model takes the language model.
_WITH_A_TEXT_FAMILY = {"qwen3_5", "qwen3_5_moe"}


@dataclass(frozen=True)
class Target:
    """One way to export a model."""

    family: Family
    settings: ModelSettings  # the same model, perhaps with further tensors of zeros
    config: Config


def language_part(config: Config) -> Config:
    """Return the config that a family reads: that of the language model, if the model also sees."""
    if config["model_type"] not in _WITH_A_TEXT_FAMILY:
        return config
    text = config["text_config"]
    return text | {"tie_word_embeddings": text["tie_word_embeddings"] or config["tie_word_embeddings"]}


def family_of(config: Config) -> Family | None:
    return next((family for family in FAMILIES if family.model_type == config["model_type"]), None)


def obstacle_to_import(config: Config) -> str | None:
    """Return what the built-in model lacks to be this config's model, if anything."""
    family = family_of(config)
    return family.obstacle(config) if family else f"model_type {config['model_type']}"


def targets_for(settings: ModelSettings) -> Iterator[Target]:
    """Yield each way to export a model, the best first. There is always one."""
    for family in (family for family in FAMILIES if family.suits(settings)):
        exported = family.exported_settings(settings)
        config = {
            "model_type": family.model_type,
            "architectures": [family.architecture],
            "tie_word_embeddings": not settings.untie_embeddings_and_output_weights,
            **family.write_config(exported),
        }
        if isinstance(family, Own) or _reads_back(family, config, exported):
            yield Target(family, exported, config)


def filled_in(config: Any) -> Config:
    """Return a config object of `transformers` as plain data, with all its defaults."""
    return json.loads(json.dumps(config.to_dict() | {"_name_or_path": ""}))


def parts_of(family: Family, name: str, settings: ModelSettings) -> list[Part]:
    """Return the Hugging Face tensors that make up a built-in tensor. All families name their output layers alike."""
    if name == "head.weight":
        return [Part("lm_head.weight")]
    return [Part(name)] if name == "score.weight" else family.parts_of(name, settings)


def _reads_back(family: Family, config: Config, settings: ModelSettings) -> bool:
    loader = import_hf("transformers").AutoConfig
    no_ids = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"])  # its own may lie outside the vocabulary
    try:
        whole = filled_in(loader.for_model(**deepcopy(config), **no_ids))
    except Exception:  # each class has checks of its own, which raise many kinds
        return False
    return family.obstacle(whole) is None and _function_of(family.read_config(whole)) == _function_of(settings)


def _function_of(settings: ModelSettings) -> dict[str, Any]:
    """Return what decides a model's outputs, in a form that is the same however the flags say it."""
    layers = range(settings.num_layers)
    said_below: tuple[str, ...] = ("rope_", "yarn_", "window_", "full_attention_", "expert_interval", "moe_dense_")
    said_below += ("linear_", "rotary_percent")
    said_below += () if settings.expert_layers else ("moe_", "num_experts", "topk")
    said_below += () if settings.multi_latent_attention else ("kv_lora", "q_lora", "qk_head", "qk_pos", "v_", "rotary")
    windows = [settings.window_size if settings.has_window(layer) else None for layer in layers]
    function = {name: value for name, value in settings.architecture().items() if not name.startswith(said_below)}
    function |= {
        "kv_channels": settings.head_size,
        "softmax_scale": f"{settings.softmax_scale or settings.head_size**-0.5:.7g}",
        "add_qkv_bias": settings.add_qkv_bias or not settings.disable_bias_linear,
        "qk_layernorm": settings.qk_layernorm or settings.qk_norm_across_heads,
        "windows": windows,
        "deltas": dict.fromkeys(settings.delta_layers, settings.delta_sizes),
        "ffn_hidden_size": [None if layer in settings.expert_layers else settings.ffn_hidden_size for layer in layers],
    }
    if settings.expert_layers:
        function |= {"moe_ffn_hidden_size": settings.expert_size, "moe_norm_topk_prob": settings.normalises_gates}
        function["moe_shared_expert_gate"] &= bool(settings.moe_shared_expert_intermediate_size)
    for has_window in set(map(bool, windows)) if settings.use_rotary_position_embeddings else ():
        frequencies, amplitude = rotary_frequencies(settings, has_window, torch.device("cpu"))
        function[f"rotation with a window: {has_window}"] = (frequencies.tolist(), f"{amplitude:.7g}")
    return function
