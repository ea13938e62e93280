"""Llama: rotary positions, RMSNorm and SwiGLU. Families that differ from it in a few points subclass it."""

from dataclasses import replace
from typing import Any

from megatrain.config.model import MODEL_KINDS, ModelSettings
from megatrain.convert.families.contract import Config, Family, Part, first_outside
from megatrain.convert.families.rope import read_rope, rope_obstacle, write_rope

Modules = dict[str, dict[str, int | None]]

# In each table the built-in model's name is the key.
_FIELDS = {
    "num_layers": "num_hidden_layers",
    "hidden_size": "hidden_size",
    "num_attention_heads": "num_attention_heads",
    "num_key_value_heads": "num_key_value_heads",
    "ffn_hidden_size": "intermediate_size",
    "max_position_embeddings": "max_position_embeddings",
    "vocab_size": "vocab_size",
    "layernorm_epsilon": "rms_norm_eps",
    "attention_dropout": "attention_dropout",
}
_OUTER_MODULES = {"embedding.tokens": "embed_tokens", "norm": "norm"}
_FULL, _SLIDING = "full_attention", "sliding_attention"


class LlamaLike(Family):
    """What these families share. Its model has no biases and no window."""

    backbone = "model"
    kind = "llama"  # the `--model` that it starts from
    has_layer_types = False  # whether `layer_types` says which layers have the `sliding_window`
    further_layer_types: tuple[str, ...] = ()

    def read_config(self, config: Config) -> ModelSettings:
        return ModelSettings(model=self.kind, **MODEL_KINDS[self.kind] | self.read_fields(config))

    def read_fields(self, config: Config) -> dict[str, Any]:
        values = {ours: config[theirs] for ours, theirs in _FIELDS.items()}
        values["kv_channels"] = config.get("head_dim")
        values["untie_embeddings_and_output_weights"] = not config["tie_word_embeddings"]
        if self.has_layer_types and _SLIDING in config["layer_types"]:
            values["window_size"] = config["sliding_window"]
            values["full_attention_layers"] = tuple(n for n, kind in enumerate(config["layer_types"]) if kind == _FULL)
        return values | read_rope(self.rope_of(config), config)

    def rope_of(self, config: Config) -> Config:
        return config["rope_parameters"]

    def supported(self, config: Config) -> dict[str, list[Any]]:
        """Return the values that the built-in model has for the fields that `read_fields` leaves out."""
        none = [None, False]
        return {"hidden_act": ["silu"], "attention_bias": none, "partial_rotary_factor": [None, 1]}

    def obstacle(self, config: Config) -> str | None:
        known = {_FULL, _SLIDING} if self.has_layer_types and config["sliding_window"] else {_FULL}
        if unknown := set(config.get("layer_types") or ()) - known - set(self.further_layer_types):
            return f"layer_types with {min(unknown)}"
        if config.get("per_layer_config"):
            return "per_layer_config"
        return first_outside(config, self.supported(config)) or rope_obstacle(self.rope_of(config))

    def write_config(self, settings: ModelSettings) -> Config:
        config = {theirs: getattr(settings, ours) for ours, theirs in _FIELDS.items()}
        if self.has_layer_types:
            config["layer_types"] = [_SLIDING if settings.has_window(n) else _FULL for n in range(settings.num_layers)]
        windows = {"sliding_window": settings.window_size}
        return config | {"head_dim": settings.head_size} | windows | write_rope(settings)

    def parts_of(self, name: str, settings: ModelSettings) -> list[Part]:
        module, kind = name.rsplit(".", 1)
        if module in _OUTER_MODULES:
            return [Part(f"model.{_OUTER_MODULES[module]}.{kind}")]
        _, layer, module = module.split(".", 2)
        parts = self.modules_of(module, settings)
        return [Part(f"model.layers.{layer}.{theirs}.{kind}", rows) for theirs, rows in parts.items()]

    def modules_of(self, module: str, settings: ModelSettings) -> dict[str, int | None]:
        """Return the Hugging Face modules for one of a built-in block, with their rows if there are several."""
        return self.block_modules(settings)[module]

    def block_modules(self, settings: ModelSettings) -> Modules:
        keys = settings.key_size
        return {
            "attention_norm": {"input_layernorm": None},
            "attention.qkv": {
                "self_attn.q_proj": settings.query_rows,
                "self_attn.k_proj": keys,
                "self_attn.v_proj": keys,
            },
            "attention.query_norm": {"self_attn.q_norm": None},
            "attention.key_norm": {"self_attn.k_norm": None},
            "attention.out": {"self_attn.o_proj": None},
            "feed_forward_norm": {"post_attention_layernorm": None},
            **feed_forward_modules("feed_forward", "mlp", settings.ffn_hidden_size),
        }


class Llama(LlamaLike):
    model_type = "llama"
    architecture = "LlamaForCausalLM"

    def read_fields(self, config: Config) -> dict[str, Any]:
        return super().read_fields(config) | {"disable_bias_linear": not config["attention_bias"]}

    def supported(self, config: Config) -> dict[str, list[Any]]:
        return super().supported(config) | {"attention_bias": [False, True], "mlp_bias": [config["attention_bias"]]}

    def write_config(self, settings: ModelSettings) -> Config:
        biases = dict.fromkeys(["attention_bias", "mlp_bias"], not settings.disable_bias_linear)
        return super().write_config(settings) | biases

    def exported_settings(self, settings: ModelSettings) -> ModelSettings:
        return replace(settings, disable_bias_linear=False) if settings.add_qkv_bias else settings


def feed_forward_modules(
    ours: str, theirs: str, inner: int, layers: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")
) -> Modules:
    gate, up, down = (f"{theirs}.{layer}" for layer in layers)
    return {f"{ours}.up": {gate: inner, up: inner}, f"{ours}.out": {down: None}}
