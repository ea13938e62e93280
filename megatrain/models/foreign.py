"""Builds the models of `transformers` that train as their own class: decoders, encoders and encoder-decoders."""

import re
from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn

from megatrain.errors import InputError, import_hf
from megatrain.models.calling import foreign_modules
from megatrain.models.lora import Update

Architecture = Literal["decoder", "encoder", "encoder-decoder"]

# The labels of an output layer with one output, which is no class.
REGRESSION = ["score"]
CHOICE = ["choice"]

OWN_CLASSIFIER = "megatrain_classifier"  # marks an export whose decoder is read back with its head

_NO_LIMIT = 2**31
_NOISE = re.compile(r"dropout|pdrop|layerdrop|drop_?(path|prob|rate)|jitter")


def config_of(plain: dict[str, Any]) -> Any:
    return import_hf("transformers").AutoConfig.for_model(**plain)


def architecture_of(plain: dict[str, Any] | None) -> Architecture:
    """Return the kind of model that a config describes. With no config, it is the built-in decoder."""
    if plain is None or plain.get("is_decoder"):
        return "decoder"
    if plain.get("is_encoder_decoder"):
        return "encoder-decoder"
    masked = import_hf("transformers.models.auto.modeling_auto").MODEL_FOR_MASKED_LM_MAPPING_NAMES
    return "encoder" if plain["model_type"] in masked else "decoder"


def labels_in(plain: dict[str, Any]) -> list[str] | None:
    """Return the classes of a model that was saved as a classifier."""
    saved_as = "".join(plain.get("architectures") or ())
    if saved_as.endswith("ForMultipleChoice"):
        return CHOICE
    if not saved_as.endswith("ForSequenceClassification") or plain.get("problem_type") == "multi_label_classification":
        return None
    labels = [str(plain["id2label"][number]) for number in sorted(plain["id2label"], key=int)]
    return labels if len(labels) > 1 else REGRESSION


def is_encoder_decoder(model: nn.Module) -> bool:
    return bool(getattr(getattr(model, "config", None), "is_encoder_decoder", False))


def positions_of(config: Any) -> int:
    """Return the longest sequence that a config allows. MPT has its own name for it, and some models no limit."""
    return getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None) or _NO_LIMIT


def usable_positions(model: Any) -> int:
    """Return the longest sequence that a model takes. RoBERTa counts its positions from after the padding's id."""
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return positions_of(model.config.get_text_config()) - (0 if padding is None else padding + 1)


def takes_segments(config: Any) -> bool:
    """Return whether an encoder is told which text of a pair each token belongs to, as BERT is."""
    return (getattr(config, "type_vocab_size", None) or 0) > 1


def call_encoder(model: nn.Module, inputs: Mapping[str, Tensor], **more: Tensor) -> Tensor:
    """Return the logits of an encoder or an encoder-decoder, in fp32."""
    taken = {
        name: values for name, values in inputs.items() if name != "token_type_ids" or takes_segments(model.config)
    }
    return model(**taken, **more).logits.float()


def remove_dropout(model: nn.Module) -> None:
    """Turn off the dropout and other noise of the modules that have no flag for them. LoRA keeps its own.

    A layer of `transformers` holds such a rate in a module of torch, in an attribute, or in its config.
    """
    for module in foreign_modules(model).values():
        if type(module).__module__ == nn.Dropout.__module__:
            vars(module)["p"] = 0.0
        for holder in [] if isinstance(module, Update) else [module, getattr(module, "config", None)]:
            rates = {name for name, value in getattr(holder, "__dict__", {}).items() if isinstance(value, float)}
            for name in filter(_NOISE.search, rates):
                vars(holder)[name] = 0.0


def auto_class(plain: dict[str, Any], labels: list[str] | None) -> Any:
    """Return the class that loads this model. An encoder with no labels is a classifier yet to train."""
    transformers = import_hf("transformers")
    architecture = architecture_of(plain)
    if labels == CHOICE:
        return transformers.AutoModelForMultipleChoice
    if labels or architecture == "encoder":
        return transformers.AutoModelForSequenceClassification
    return transformers.AutoModelForCausalLM if architecture == "decoder" else transformers.AutoModelForSeq2SeqLM


def build_foreign(plain: dict[str, Any], labels: list[str] | None) -> nn.Module:
    """Build a model of `transformers` with random weights. No code of the model's repository runs."""
    config = config_of(plain)
    config.use_cache = False
    if labels:
        config.id2label = dict(enumerate(labels))
        config.label2id = {label: n for n, label in enumerate(labels)}
        config.problem_type = "regression" if labels == REGRESSION else None
    try:
        model = auto_class(plain, labels).from_config(config, dtype=torch.float32, trust_remote_code=False)
    except ValueError:
        is_decoder = architecture_of(plain) == "decoder"
        way_out = "classify with a --pattern instead" if is_decoder else "choose another model"
        raise InputError(f"transformers has no such head for {plain['model_type']} models; {way_out}") from None
    if is_encoder_decoder(model):
        vars(model)["megatrain_stacks"] = [model.get_encoder(), model.get_decoder()]  # for `blocks_of`
    return model
