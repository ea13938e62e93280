"""The table of model families, and the choice among them for an import or an export."""

from megatrain.config.settings import ModelSettings
from megatrain.convert.families import gpt2, llama, mistral, qwen2
from megatrain.convert.families.contract import Config, Family, Part
from megatrain.errors import InputError

# An export takes the first family that can express the model.
FAMILIES: list[Family] = [
    gpt2.Gpt2(),
    llama.Llama(),
    mistral.Mistral(),
    mistral.Mixtral(),
    qwen2.Qwen2(),
    qwen2.Qwen2Moe(),
]


def family_to_import(config: Config) -> Family | None:
    """Return the family that reads this config as the built-in model, if there is one."""
    named = (family for family in FAMILIES if family.model_type == config["model_type"])
    return next((family for family in named if family.can_import(config)), None)


def is_exactly_built_in(config: Config) -> bool:
    """Return whether a config that a family reads has none of the rarer fields that the built-in model lacks."""
    rope = config.get("rope_parameters") or {}
    return (
        (config | rope).get("partial_rotary_factor") in (None, 1)
        and set(config.get("layer_types") or []) <= {"full_attention"}
        and config.get("embd_pdrop") == config.get("resid_pdrop")
        and not config.get("add_cross_attention")
    )


def family_to_export(settings: ModelSettings, source: str) -> Family:
    """Return the first family that can express the model, or raise an error that names `source` and the obstacle."""
    if settings.block_lm:
        raise InputError(f"{source} is a GLM, whose blank infilling transformers lacks; use megatrain.load_model")
    if settings.value_residual:
        raise InputError(f"{source} has a value residual, which transformers lacks; use megatrain.load_model")
    for family in FAMILIES:
        if family.can_export(settings):
            return family
    names = ", ".join(family.model_type for family in FAMILIES if family.is_imported)
    if settings.qk_layernorm or settings.squared_relu:
        obstacle = f"has QK-norm or the squared ReLU, which none of {names} has, so transformers"
    elif settings.expert_layers:
        obstacle = "has experts, which transformers has only in models like those of --model llama, so it"
    else:
        obstacle = f"mixes parts in a way that none of {names} does, so transformers"
    raise InputError(f"{source} {obstacle} could not load it; use megatrain.load_model")


def config_of(settings: ModelSettings, source: str) -> Config:
    """Return the content of an export's config.json."""
    family = family_to_export(settings, source)
    return {
        "model_type": family.model_type,
        "architectures": [family.architecture],
        "tie_word_embeddings": not settings.untie_embeddings_and_output_weights,
        **family.write_config(settings),
    }


def parts_of(family: Family, name: str, settings: ModelSettings) -> list[Part]:
    """Return the Hugging Face tensors that make up a built-in tensor. All families name their output layers alike."""
    if name == "head.weight":
        return [Part("lm_head.weight")]
    return [Part(name)] if name == "score.weight" else family.parts_of(name, settings)
