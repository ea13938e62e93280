"""Loads a stored model that is only run, and never trained: whole on each rank or, if it is large, divided."""

import math
from contextlib import nullcontext

import torch
from torch import nn

from megatrain.checkpoint.stored_model import StoredModel
from megatrain.convert.loading import model_of
from megatrain.distributed.ranks import Ranks
from megatrain.engine.gathering import divide, large_parameters
from megatrain.engine.user_model import cast_at_the_borders
from megatrain.memory.teacher import MOST_BYTES_HELD_WHOLE
from megatrain.models.deferred import DeferredWeights
from megatrain.models.model_source import ModelSource
from megatrain.training.user_code import build_seeded


def is_worth_dividing(stored: StoredModel, dtype: torch.dtype, ranks: Ranks) -> bool:
    return ranks.size > 1 and sum(map(math.prod, stored.shapes().values())) * dtype.itemsize > MOST_BYTES_HELD_WHOLE


def load_replica(
    stored: StoredModel, dtype: torch.dtype, ranks: Ranks, is_divided: bool, source: ModelSource | None = None
) -> nn.Module:
    """Return the model on this rank's device, in evaluation mode. A `source` stands in for the stored one.

    If it `is_divided`, the ranks must all call it together, and use the same layers.
    """
    source = source or stored.model_source
    deferred = DeferredWeights(skips_draws=not source.draws_own_weights)
    with deferred if is_divided or not source.draws_own_weights else nullcontext():
        model = build_seeded(source, stored.model_settings, stored.labels, stored.settings.get("seed", 0))
    deferred.settle(model)
    model_of(stored, model, without=large_parameters(model) if is_divided else frozenset())
    if is_divided:
        divide(model, stored, dtype, ranks)
        stored.close()
    if is_divided or dtype != torch.float32:
        for parameter in model.parameters():  # buffers, such as rotary frequencies, keep their digits
            parameter.data = parameter.data.to(dtype)
    if dtype != torch.float32 and source.needs_casts:
        cast_at_the_borders(model, dtype)
    return model.to(ranks.device).eval()
