"""One interface to any language model: the built-in one, one of `transformers`, or a module from tokens to logits."""

from collections.abc import Mapping
from typing import Any, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatrain.config.model import ModelSettings
from megatrain.models.attention import KeyValueCache
from megatrain.models.backbone import Backbone
from megatrain.models.loss import Criterion
from megatrain.models.own_layers import own_layers
from megatrain.models.token_losses import TokenLosses
from megatrain.models.transformer import Transformer


def is_transformers(model: nn.Module) -> bool:
    return hasattr(model, "config") and hasattr(model, "save_pretrained")


def settings_of(model: nn.Module) -> ModelSettings | None:
    """Return the settings that describe a model, if it was built from any."""
    return model.settings if isinstance(model, Backbone) else None


def text_config_of(model: Any) -> Any:
    """Return the config of a model's language part, if `transformers` built it."""
    return model.config.get_text_config() if is_transformers(model) and hasattr(model, "base_model") else None


def has_static_graph(model: nn.Module) -> bool:
    """Return whether every pass is known to use all the weights, in one order, and each inside one block at most."""
    return isinstance(model, Backbone) and not own_layers(model.settings)


def foreign_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Return the modules, by name, that are not megatrain's code: of a built-in model, those in its own layers."""
    if not isinstance(model, Backbone):
        return dict(model.named_modules())
    places = own_layers(model.settings).keys()
    named = model.named_modules()
    return {name: each for name, each in named if name.startswith("blocks.") and places & name.split(".")[2:3]}


def new_caches(model: nn.Module) -> list[KeyValueCache] | None:
    """Return an empty cache for each block, if the model takes megatrain's."""
    return [KeyValueCache() for _ in model.blocks] if isinstance(model, Transformer) else None


def has_fused_loss(model: nn.Module) -> TypeGuard[Transformer]:
    """Return whether the model takes labels or a criterion, and then never holds all of a batch's logits."""
    return isinstance(model, Transformer)


def logits_of(model: nn.Module, batch: Mapping[str, Tensor]) -> Tensor:
    """Return the logits in fp32: (B, S, V), or one row for each of the batch's `picks`."""
    if has_fused_loss(model):
        return model(batch["tokens"], picks=batch.get("picks"), **layout_of(batch)).float()
    output = model(batch["tokens"], **layout_of(batch))
    logits = getattr(output, "logits", output)
    return (logits.flatten(0, 1)[batch["picks"]] if "picks" in batch else logits).float()


def summed_loss(model: nn.Module, batch: Mapping[str, Tensor]) -> Tensor:
    if has_fused_loss(model):
        return scored(model, batch, batch["labels"])
    return F.cross_entropy(logits_of(model, batch).flatten(0, -2), batch["labels"].flatten(), reduction="sum")


def log_probabilities(model: nn.Module, batch: Mapping[str, Tensor]) -> Tensor:
    """Return the log-probability of the label of each of the batch's `picks`."""
    if has_fused_loss(model):
        return -scored(model, batch, TokenLosses(batch["labels"]))
    return -F.cross_entropy(logits_of(model, batch), batch["labels"], reduction="none")


def scored(model: Transformer, batch: Mapping[str, Tensor], labels: Tensor | Criterion) -> Tensor:
    return model(batch["tokens"], labels, picks=batch.get("picks"), **layout_of(batch))


def layout_of(batch: Mapping[str, Tensor]) -> dict[str, Any]:
    return {name: batch[name] for name in ("positions", "documents", "spans") if name in batch}


def text_mask(batch: Any) -> Tensor | None:
    """Return which tokens (B, S) are not padding, or None for a batch of another kind.

    The padding is taken to be what follows the last token of a text that is scored, wherever the text lies in its row.
    """
    inputs = batch.get("inputs", batch) if isinstance(batch, Mapping) else None
    if not isinstance(inputs, Mapping) or "tokens" not in inputs or not inputs.keys() & {"picks", "ends", "labels"}:
        return None
    tokens = inputs["tokens"]
    scored = inputs.get("picks", inputs.get("ends"))
    if scored is None and inputs["labels"].shape != tokens.shape:
        return None
    if scored is None:
        is_scored = inputs["labels"] >= 0
    else:
        is_scored = tokens.new_zeros(tokens.numel()).index_fill(0, scored, 1).view(tokens.shape)
    length = tokens.shape[1]
    places = torch.arange(length, device=tokens.device)
    next_scored = places.where(is_scored.bool(), length).flip(1).cummin(1).values.flip(1)
    documents = inputs.get("documents", torch.zeros_like(tokens))
    return F.pad(documents, (0, 1), value=-1).gather(1, next_scored) == documents
