"""Each parameter's learning rate, as a multiple of the schedule's."""

from collections.abc import Collection

from torch import Tensor, nn

from megatrain.config.settings import PhaseSettings
from megatrain.models.calling import settings_of
from megatrain.models.compile import hidden_matrices
from megatrain.models.transformer import Head
from megatrain.optim.registry import OPTIMIZERS


def rate_scales(model: nn.Module, settings: PhaseSettings) -> dict[Tensor, float]:
    """Return the multiples for a model that settings describe. Any other parameter has the schedule's rate.

    A wider model follows the maximal update parametrisation (Yang and others, 2022): a matrix that reads the residual
    stream sums more terms, so its rate falls, while those of embeddings and vectors stay.
    """
    own = settings.optimizer
    if (sizes := settings_of(model)) is None:
        return {}
    narrowing = own.lr_base_width / sizes.hidden_size if own.lr_base_width else 1.0
    power = OPTIMIZERS[own.optimizer].width_power(settings.rule)
    scales: dict[Tensor, float] = dict.fromkeys(map(model.get_parameter, hidden_matrices(model)), narrowing**power)
    scales |= dict.fromkeys(_weights_of(model, nn.Embedding), own.embedding_lr_scale)
    if score := getattr(model, "score", None):
        return scales | dict.fromkeys(score.parameters(), own.output_lr_scale * narrowing)
    is_tied = not sizes.untie_embeddings_and_output_weights
    of_the_head = own.embedding_lr_scale if is_tied else own.output_lr_scale * narrowing
    return scales | dict.fromkeys(_weights_of(model, Head), of_the_head)


def _weights_of(model: nn.Module, kind: type[nn.Module]) -> Collection[Tensor]:
    return [module.get_parameter("weight") for module in model.modules() if isinstance(module, kind)]
