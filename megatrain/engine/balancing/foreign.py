"""The load-balancing loss of a mixture of experts that `transformers` builds."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from megatrain.contracts import Batch
from megatrain.engine.balancing.contract import FIXED_POINT, Balancing, ExpertLoad
from megatrain.errors import InputError
from megatrain.models.calling import text_config_of, text_mask
from megatrain.parallel.mesh import Mesh


class ForeignBalancing(Balancing):
    """Adds the loss that such a model adds only to a loss of its own, and only with `output_router_logits`.

    Published configs leave that off, because inference has no use for it. Its classifiers never add it.
    """

    def __init__(self, model: Any, mesh: Mesh, weight: float, choices: int) -> None:
        self._model = model
        self._mesh = mesh
        self._weight = weight
        self._choices = choices
        self._penalties: list[Tensor] = []
        self.begin()

    @classmethod
    def of(cls, model: Any, mesh: Mesh, weight: float | None) -> Balancing | None:
        """Return the model's balancing, if it needs any. A `weight` of None stands for that of its config."""
        config = text_config_of(model)
        config = getattr(config, "ffn_config", config)  # DBRX's
        choices = _first_of(config, "num_experts_per_tok", "moe_top_k")
        if weight and not choices:
            raise InputError(
                "--router-aux-loss-coef is for a mixture that transformers builds; remove it, or for the built-in "
                "mixture use --moe-loss-coeff"
            )
        if weight is None:
            weight = _first_of(config, "router_aux_loss_coef", "aux_loss_coef", "moe_loss_weight")
        return cls(model, mesh, weight, choices) if weight and choices else None

    def begin(self, examples: float = 1) -> None:
        self._chosen: Tensor | None = None  # for each layer, how often each expert was chosen
        self._imbalance = torch.zeros((), dtype=torch.int64, device=self._mesh.world.device)

    @contextmanager
    def watching(self, batch: Batch, share: float) -> Iterator[None]:
        calls: list[Sequence[Tensor]] = []
        is_text = text_mask(batch)
        is_callers = False

        def note_who_asks(module: nn.Module, inputs: Any, keywords: dict[str, Any]) -> None:
            """Leave the loss to a caller that passes labels or asks for the routers' logits itself."""
            nonlocal is_callers
            is_callers = is_text is None or "labels" in keywords or "output_router_logits" in keywords

        def ask(module: nn.Module, inputs: Any, keywords: dict[str, Any]) -> Any:
            return inputs, keywords if is_callers else keywords | {"output_router_logits": True}

        def keep(module: nn.Module, inputs: Any, output: Any) -> None:
            layers = [each for each in getattr(output, "router_logits", None) or () if each is not None]
            if layers and not is_callers:
                calls.append(layers)

        with (
            self._model.register_forward_pre_hook(note_who_asks, with_kwargs=True),
            self._model.base_model.register_forward_pre_hook(ask, with_kwargs=True),
            self._model.base_model.register_forward_hook(keep),
        ):
            yield
        self._penalties = []
        if is_text is not None:
            self._penalties = [self._penalty(layers, is_text.flatten(), share / len(calls)) for layers in calls]

    def _penalty(self, layers: Sequence[Tensor], is_text: Tensor, share: float) -> Tensor:
        """Return the loss of `transformers`: over the tokens of all layers together, and top-k for an even load."""
        if any(logits.shape[:-1].numel() != len(is_text) for logits in layers):
            raise InputError("this model's routers can't be balanced here; train it with --router-aux-loss-coef 0")
        probabilities = torch.stack([logits.flatten(0, -2).float().softmax(-1) for logits in layers])
        is_chosen = torch.zeros_like(probabilities).scatter_(-1, probabilities.topk(self._choices).indices, 1.0)
        chosen = (is_chosen * is_text[:, None]).sum(1)
        rows = len(layers) * is_text.sum().clamp(min=1)
        expected = (probabilities * is_text[:, None]).sum((0, 1)) / rows
        penalty = share * len(expected) * (chosen.sum(0) / rows * expected).sum()
        if self._chosen is None:
            self._chosen = torch.zeros_like(chosen)
        if share:
            self._chosen += chosen
            self._imbalance += (penalty.detach() / self._choices * FIXED_POINT).long()
        return penalty

    def added_to(self, objective: Tensor, scale: float) -> Tensor:
        penalties, self._penalties = self._penalties, []
        return objective + scale * (self._weight * sum(penalties))

    def own_sums(self) -> Sequence[Tensor]:
        return [] if self._chosen is None else [self._imbalance, self._chosen]

    def load(self, totals: Sequence[float]) -> ExpertLoad | None:
        if self._chosen is None:
            return None
        imbalance, *counts = totals
        return ExpertLoad(torch.tensor(counts).view(self._chosen.shape).tolist(), 0.0, imbalance / FIXED_POINT)


def _first_of(config: Any, *names: str) -> Any:
    """Return the first of these fields that the config has. Families have their own names for one setting."""
    return next((getattr(config, name) for name in names if getattr(config, name, None) is not None), None)
