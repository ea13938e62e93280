"""Each layer's norms, the size of its output and its largest attention logit, which are alike on every layout."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from megatrain.contracts import MicroBatch
from megatrain.engine.health.logits import own_text, watching_logits
from megatrain.engine.norms import squared_norm_of
from megatrain.models.calling import settings_of
from megatrain.models.compile import blocks_of
from megatrain.optim.contract import Shard
from megatrain.parallel.collectives import padded_rows
from megatrain.parallel.mesh import Mesh
from megatrain.utils import torch_private

Stats = dict[str, dict[str, float]]

_NORMS = ("grad_norm", "weight_norm", "update_norm")
_SUMS = (*_NORMS, "squares", "elements")


def layer_of(parameter: str) -> str:
    """Return the name up to its first number, such as `blocks.3`, or else that of the module which holds it."""
    numbered = re.match(r"(.*?\.)??\d+(?=\.|$)", parameter)
    return numbered[0] if numbered else parameter.rpartition(".")[0] or parameter


class LayerStats:
    """Measures the iterations for which `is_wanted` holds. `shards` have each trained element once, over all ranks."""

    def __init__(self, model: nn.Module, shards: Sequence[Shard], mesh: Mesh) -> None:
        self.is_wanted: Callable[[], bool] = lambda: False  # on every rank alike
        self._model = model
        self._mesh = mesh
        self._shards = _by_layer(shards)
        self._measured = {shard.name for shard in shards}
        own = list(dict.fromkeys(layer_of(name) for name, _ in model.named_parameters()))
        orders, trained = zip(*mesh.world.gather((own, list(self._shards))), strict=True)
        self._names = _in_order([name for order in orders for name in order], set().union(*trained))
        self._sums: defaultdict[tuple[str, str], Any] = defaultdict(float)
        self._logits: dict[str, Tensor] = {}
        self._has_measured = False

    @contextmanager
    def around_pass(self, batch: MicroBatch) -> Iterator[None]:
        with ExitStack() as hooks:
            if self.is_wanted():
                is_text, blocks = own_text(self._model, batch), set(blocks_of(self._model))
                for name, module in self._model.named_modules():
                    if module in blocks and name in self._names and not isinstance(module, torch.jit.ScriptModule):
                        hooks.enter_context(module.register_forward_hook(partial(self._note_output, name, is_text)))
                hooks.enter_context(watching_logits(self._model, is_text, self._note_logits))
            yield

    def after_passes(self) -> None:
        self._has_measured |= self.is_wanted()

    @contextmanager
    def around_update(self, shards: Sequence[Shard], unscale: float, is_taken: bool) -> Iterator[None]:
        layers = _by_layer([shard for shard in shards if shard.name in self._measured] if self.is_wanted() else [])
        for name, own in layers.items():
            self._sums[name, "grad_norm"] += squared_norm_of([each.within(each.gradient) for each in own]) * unscale**2
        before = {name: [shard.values.clone() for shard in own] for name, own in layers.items() if is_taken}
        yield
        for name, copies in before.items():
            torch_private.foreach_sub_(copies, [shard.values for shard in layers[name]])
            self._sums[name, "update_norm"] += squared_norm_of(copies)

    def take(self, grad_norm: float) -> Stats:
        """Return the last iteration's statistics, or none if it was not measured. Every rank must call this."""
        if not self._has_measured:
            return {}
        for name, own in self._shards.items():
            self._sums[name, "weight_norm"] = squared_norm_of([shard.values for shard in own])
        world = self._mesh.world
        sums = iter(world.sum([self._sums[name, kind] for name in self._names for kind in _SUMS]))
        logits = world.max([self._logits.get(name, -math.inf) for name in self._names])
        self._sums.clear()
        self._logits.clear()
        self._has_measured = False
        stats = {}
        for name, logit in zip(self._names, logits, strict=True):
            totals = {kind: next(sums) for kind in _SUMS}
            stats[name] = own_stats = {kind: math.sqrt(totals[kind]) for kind in _NORMS}
            if not (math.isfinite(grad_norm) or totals["grad_norm"]):  # DeepSpeed has dropped an overflow unseen
                own_stats["grad_norm"] = math.nan
            if totals["elements"]:
                own_stats["activation_rms"] = math.sqrt(totals["squares"] / totals["elements"])
            if logit != -math.inf:
                own_stats["max_attention_logit"] = logit
        return stats

    def _note_output(self, name: str, is_text: Tensor | None, block: nn.Module, inputs: Any, output: Any) -> None:
        x = output[0] if isinstance(output, tuple | list) and output else output
        if not (isinstance(x, Tensor) and x.is_floating_point() and x.dim() and x.numel()):
            return
        if settings := settings_of(self._model):
            x = x[..., : settings.hidden_size]  # without a value residual
        if is_text is not None and self._mesh.is_sequence_parallel:
            ranks = self._mesh.tensor
            is_text = padded_rows(is_text.flatten(), ranks).view(ranks.size, 1, -1)[ranks.rank]
        squares = torch.linalg.vector_norm(x.detach(), dim=-1, dtype=torch.float32).square()
        if is_text is None or is_text.shape != squares.shape:
            is_text = torch.ones_like(squares, dtype=torch.bool)
        self._sums[name, "squares"] += squares.where(is_text, 0).sum()
        self._sums[name, "elements"] += is_text.sum() * x.shape[-1]

    def _note_logits(self, name: str, logits: Tensor) -> None:
        largest = logits.max()
        self._logits[name] = torch.maximum(self._logits.get(name, largest), largest)


def _by_layer(shards: Sequence[Shard]) -> dict[str, list[Shard]]:
    layers = defaultdict(list)
    for shard in shards:
        layers[layer_of(shard.name)].append(shard)
    return dict(layers)


def _in_order(names: Sequence[str], kept: set[str]) -> list[str]:
    """Return the kept names in the model's order. Interleaved stages list their blocks out of it."""
    stems = {name: name.rstrip("0123456789") for name in names}
    places = {stem: place for place, stem in enumerate(dict.fromkeys(stems.values()))}
    return sorted(kept, key=lambda name: (places[stems[name]], int(name[len(stems[name]) :] or 0)))
