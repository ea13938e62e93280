"""GPT-2: learned positions, LayerNorm and GELU, with its linear layers stored transposed."""

from dataclasses import replace
from typing import Any

from megatrain.config.model import MODEL_KINDS, ModelSettings
from megatrain.convert.families.contract import Config, Family, Part, first_outside

# In each table the built-in model's name is the key.
_FIELDS = {
    "num_layers": "n_layer",
    "hidden_size": "n_embd",
    "num_attention_heads": "n_head",
    "ffn_hidden_size": "n_inner",
    "max_position_embeddings": "n_positions",
    "vocab_size": "vocab_size",
    "layernorm_epsilon": "layer_norm_epsilon",
    "hidden_dropout": "resid_pdrop",
    "attention_dropout": "attn_pdrop",
}
_OUTER_MODULES = {"embedding.tokens": "wte", "embedding.positions": "wpe", "norm": "ln_f"}
_BLOCK_MODULES = {
    "attention_norm": "ln_1",
    "attention.qkv": "attn.c_attn",
    "attention.out": "attn.c_proj",
    "feed_forward_norm": "ln_2",
    "feed_forward.up": "mlp.c_fc",
    "feed_forward.out": "mlp.c_proj",
}


class Gpt2(Family):
    model_type = "gpt2"
    architecture = "GPT2LMHeadModel"
    backbone = "transformer"

    def read_config(self, config: Config) -> ModelSettings:
        values = {ours: config[theirs] for ours, theirs in _FIELDS.items()}
        values["ffn_hidden_size"] = config["n_inner"] or 4 * config["n_embd"]
        values["num_key_value_heads"] = config["n_head"]
        values["untie_embeddings_and_output_weights"] = not config["tie_word_embeddings"]
        return ModelSettings(model="gpt", **MODEL_KINDS["gpt"] | values)

    def obstacle(self, config: Config) -> str | None:
        supported: dict[str, list[Any]] = {
            "activation_function": ["gelu_new", "gelu_pytorch_tanh", "gelu_fast"],
            "scale_attn_weights": [True],
            "scale_attn_by_inverse_layer_idx": [False],
            "add_cross_attention": [False],
            "embd_pdrop": [config["resid_pdrop"]],
        }
        return first_outside(config, supported)

    def write_config(self, settings: ModelSettings) -> Config:
        config = {theirs: getattr(settings, ours) for ours, theirs in _FIELDS.items()}
        return config | {"embd_pdrop": settings.hidden_dropout}

    def parts_of(self, name: str, settings: ModelSettings) -> list[Part]:
        module, kind = name.rsplit(".", 1)
        if module in _OUTER_MODULES:
            return [Part(f"transformer.{_OUTER_MODULES[module]}.{kind}")]
        _, layer, module = module.split(".", 2)
        is_matrix = kind == "weight" and "norm" not in module
        return [Part(f"transformer.h.{layer}.{_BLOCK_MODULES[module]}.{kind}", transposed=is_matrix)]

    def exported_settings(self, settings: ModelSettings) -> ModelSettings:
        return replace(settings, disable_bias_linear=False)  # GPT-2 always has biases
