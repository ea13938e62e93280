"""Upcycling (Komatsuzaki and others, 2023): a dense model's weights as a mixture that computes the same.

Each expert is a copy of the dense layer or, if it is narrower, of one of its equal slices. The slices of one copy share
a row of the router, so a token always gets whole copies (He and others, 2024). Its gates add up to 1.
"""

import re

import torch
from torch import Tensor

from megatrain.checkpoint.stored_model import Overlay, Shapes, StoredModel
from megatrain.config.model import ModelSettings
from megatrain.contracts import WEIGHTS, tensors_of
from megatrain.models.experts.mixture import Mixture
from megatrain.models.initial_weights import InitialWeights
from megatrain.parallel.cuts import ColumnCut, RowCut, moved

_IN_AN_EXPERT = re.compile(r"(?P<layer>.*\.feed_forward)\.experts\.(?P<expert>\d+)\.(?P<tensor>.+)")


class Upcycled(Overlay):
    def __init__(self, inner: StoredModel, settings: ModelSettings, seed: int) -> None:
        super().__init__(inner)
        self._mixture = settings
        self._slices = settings.ffn_hidden_size // settings.expert_size
        self._initial = InitialWeights(settings, seed)
        with torch.device("meta"):
            own = tensors_of(Mixture(settings))
        layers = tuple(f"blocks.{layer}.feed_forward." for layer in settings.expert_layers)
        new = {layer + name: tuple(tensor.shape) for layer in layers for name, tensor in own.items()}
        self._dense = inner.shapes()
        self._shapes = {name: shape for name, shape in self._dense.items() if not name.startswith(layers)} | new
        self.changed = {*new, *getattr(inner, "changed", ())}
        self._new = new.keys()

    def shapes(self) -> Shapes:
        return self._shapes

    def read(self, name: str, start: int, stop: int) -> Tensor:
        if name.removeprefix(WEIGHTS) not in self._new:
            return self.inner.read(name, start, stop)
        if start == stop or ".shared.out." in name:  # a shared expert adds nothing at first
            return torch.zeros(stop - start)
        if found := _IN_AN_EXPERT.fullmatch(name):
            return self._of_an_expert(f"{found['layer']}.{found['tensor']}", int(found["expert"]), start, stop)
        if name.endswith(".router.weight"):
            copies = self._mixture.num_experts // self._slices
            rows = self._initial.read(name, 0, copies * self._mixture.hidden_size).view(copies, -1)
            return rows.repeat_interleave(self._slices, dim=0).flatten()[start:stop]
        return self._initial.read(name, start, stop)

    def _of_an_expert(self, dense: str, expert: int, start: int, stop: int) -> Tensor:
        settings, whole = self._mixture, self._dense[dense.removeprefix(WEIGHTS)]
        own = moved(range(settings.expert_size), expert % self._slices * settings.expert_size)
        if ".up." in dense:
            rows = [own, moved(own, settings.ffn_hidden_size)] if settings.is_gated else [own]
            return RowCut(whole, rows).read(self.inner, dense, start, stop)
        if dense.endswith(".bias"):
            return self.inner.read(dense, start, stop) / settings.moe_router_topk_scaling_factor
        # A slice gets only its share of a copy's gate.
        factor = self._slices / settings.moe_router_topk_scaling_factor
        return ColumnCut(whole, own).read(self.inner, dense, start, stop) * factor
