"""Tries a layer of the user's on a few tokens, to learn what it allows and what it costs.

A layer that can't be trained rightly is refused here. Shapes: S positions, W the hidden size.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

from megatrain.config.model import ModelSettings
from megatrain.models.attention import AttentionContext, CoreAttention
from megatrain.models.layers import LayerBuilder, Linear, build_own_layer
from megatrain.models.masks import mask_for, plain
from megatrain.models.rotary import rotation_at
from megatrain.utils import torch_private

_STEP = 8  # a cost is measured at 1, 2 and 3 times this length
_BORDER = 11  # between two documents; a prime, so that no chunk of positions ends there
_ROUNDING = 1e-5
TRIAL_LENGTH = 3 * _STEP


class Unfit(Exception):
    """The layer breaks its contract. The message goes on from the layer's name."""


class Cost(NamedTuple):
    """An amount for one token, which may grow with the length of its sample."""

    fixed: float
    for_a_key: float

    def at(self, length: int) -> float:
        return self.fixed + self.for_a_key * length

    @classmethod
    def fitted(cls, first: float, second: float, third: float) -> "Cost":
        """Return the parabola through the totals of three samples, without what does not depend on the length."""
        square = max(0.0, (third - 2 * second + first) / (2 * _STEP**2))
        return cls((second - first) / _STEP - 3 * _STEP * square, square)


@dataclass(frozen=True)
class Traits:
    crosses_documents: bool  # a document's output depends on what lies before it in its row, or on its place there
    is_cacheable: bool  # it can be run on any part of the positions, as a cache and sequence ranks do
    is_random: bool  # in training
    branches: bool  # which of its parameters it uses depends on the input
    changes_products: bool  # in place
    undivided: str | None  # a parameter that tensor ranks could not divide
    flops: Cost  # of the products in a forward pass
    kept: Cost  # the elements that it keeps for the backward pass, beside its input
    products: int  # the features that its linear layers give


def probe(builder: LayerBuilder, settings: ModelSettings, is_attention: bool) -> Traits:
    """Build the layer in fp32 and run it. Torch's generators are left as they were."""
    device = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
    with torch.device("meta"):  # where a run builds it
        build_own_layer(builder, settings)
    with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.inference_mode(False), device:
        _seed(device)
        trial = _Trial(build_own_layer(builder, settings), settings, is_attention)
        return trial.traits(device)


def _seed(device: torch.device) -> None:
    torch.default_generator.manual_seed(0)
    if device.type == "cuda":
        torch.cuda.manual_seed(0)


class _Trial:
    def __init__(self, layer: nn.Module, settings: ModelSettings, is_attention: bool) -> None:
        self._layer = layer
        self._settings = settings
        self._is_attention = is_attention
        known = {*layer.modules(), *layer.parameters(), *layer.buffers()}
        for name, value in (pair for module in layer.modules() for pair in vars(module).items()):
            if any(
                isinstance(each, Tensor | nn.Module) and each not in known for each in torch_private.tree_leaves(value)
            ):
                raise Unfit(f"holds {name} in a plain list or dictionary; use an nn.ModuleList, or register_buffer")
        for name, parameter in layer.named_parameters():
            if nn.parameter.is_lazy(parameter):
                raise Unfit(f"has the lazy parameter {name}; give its size, from the settings")
            spread = parameter.shape[-1] ** -0.5 if parameter.dim() > 1 else 0.1
            parameter.detach().add_(torch.randn_like(parameter), alpha=spread)  # zeros would hide what it depends on

    @torch.no_grad()
    def traits(self, device: torch.device) -> Traits:
        layer = self._layer
        inputs = [torch.randn(1, steps * _STEP, self._settings.hidden_size) for steps in (1, 2, 3)]
        layer.eval()
        self._check_dependence(inputs[-1])
        crosses_documents = self._crosses_documents(inputs[-1])
        flops = Cost.fitted(*map(self._flops, inputs))
        products = self._products(inputs[0])
        branches = len({self._reached(inputs[-1][:, place, None]) for place in range(TRIAL_LENGTH)}) > 1
        changes_products = self._changes_products(inputs[0])

        layer.train()
        buffers = {name: buffer.clone() for name, buffer in layer.named_buffers()}
        is_random = _differ(self._output(inputs[-1]), self._output(inputs[-1]))
        for name, before in buffers.items():
            if not torch.equal(before, layer.get_buffer(name)):
                raise Unfit(f"changes its buffer {name} as it runs, which would depend on the layout; keep it constant")
        kept = Cost.fitted(*map(self._kept, inputs))

        undivided = self._undivided(inputs[0])
        is_cacheable = not crosses_documents and (not self._is_attention or getattr(layer, "is_cacheable", False))
        return Traits(
            crosses_documents, is_cacheable, is_random, branches, changes_products, undivided, flops, kept, products
        )

    def _output(self, x: Tensor, documents: Tensor | None = None) -> Tensor:
        contexts = [self._context(x, documents)] if self._is_attention else []
        output = self._layer(x, *contexts)
        if not isinstance(output, Tensor) or output.shape != x.shape:
            given = f"shape {list(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
            raise Unfit(f"returns {given} for an input of shape {list(x.shape)}; return one tensor of that shape")
        if any(each.first_values is not None and each.values is None for each in contexts):
            raise Unfit("does not call context.attend, which the value residual needs; add --no-value-residual")
        return output

    def _context(self, x: Tensor, documents: Tensor | None) -> AttentionContext:
        settings = self._settings
        positions = torch.arange(x.shape[1])[None]
        mask = mask_for(positions, 0, documents, None, None, plain)
        if documents is not None:  # the second counts its positions afresh
            positions = positions - documents * (1 - documents).sum()
        rotation = rotation_at(positions, settings) if settings.use_rotary_position_embeddings else None
        first_values = torch.zeros(*x.shape[:2], settings.key_size) if settings.value_residual else None
        core = CoreAttention(settings).train(self._layer.training)
        return AttentionContext(x, core, rotation, mask, None, first_values)

    def _check_dependence(self, x: Tensor) -> None:
        """Refuse a layer whose output for a token depends on more than that token and those before it."""
        other = torch.randn_like(x)
        if _differ(self._output(x), self._output(x)):
            raise Unfit("gives another output each time in evaluation; pass dropout self.training, and keep no state")
        if _differ(*(self._output(torch.cat([x, second, x]))[::2] for second in (x, other))):
            raise Unfit("mixes the samples of a batch, which lie along the first dimension; set batch_first=True")
        with_other_end = torch.cat([x[:, :_BORDER], other[:, _BORDER:]], dim=1)
        if _differ(self._output(x)[:, :_BORDER], self._output(with_other_end)[:, :_BORDER]):
            way_out = "apply context.mask" if self._is_attention else "pad a convolution on the left only"
            raise Unfit(f"lets a token see later ones, which the model is to predict; {way_out}")

    def _crosses_documents(self, x: Tensor) -> bool:
        """Compare a document at the start of a row with the same one after another."""
        rest = TRIAL_LENGTH - _BORDER
        first, second = ((torch.arange(TRIAL_LENGTH) >= border).long()[None] for border in (rest, _BORDER))
        return _differ(self._output(x, first)[:, :rest], self._output(x.roll(_BORDER, 1), second)[:, _BORDER:])

    @torch.enable_grad()
    def _reached(self, x: Tensor) -> tuple[bool, ...]:
        """Return which of the trainable parameters get a gradient."""
        x = x.clone().requires_grad_()
        trainable = [each for each in self._layer.parameters() if each.requires_grad]
        gradients = torch.autograd.grad((self._output(x) + x).sum(), [x, *trainable], allow_unused=True)
        return tuple(each is not None for each in gradients)

    def _flops(self, x: Tensor) -> int:
        with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):  # whose products are counted
            self._output(x)
        return counter.get_total_flops()

    def _products(self, x: Tensor) -> int:
        elements: list[int] = []
        linear = [module for module in self._layer.modules() if isinstance(module, nn.Linear)]
        hooks = [module.register_forward_hook(lambda _, __, y: elements.append(y.numel())) for module in linear]
        self._output(x)
        for hook in hooks:
            hook.remove()
        return sum(elements) // x.shape[1]

    @torch.enable_grad()
    def _undivided(self, x: Tensor) -> str | None:
        """Return a matrix that is in no `Linear` of ours, or a parameter of one that is also read outside it."""
        ours = [module for module in self._layer.modules() if type(module) is Linear]
        hooks = [module.register_forward_hook(lambda _, inputs, y: y.detach() + inputs[0].sum()) for module in ours]
        (self._output(x) + x.clone().requires_grad_()).sum().backward()
        for hook in hooks:
            hook.remove()
        only_called = {each: each.grad is None for module in ours for each in module.parameters()}
        named = self._layer.named_parameters()
        return min((name for name, each in named if not only_called.get(each, each.dim() < 2)), default=None)

    @torch.enable_grad()
    def _changes_products(self, x: Tensor) -> bool:
        """Compare the gradient under selective recomputation, since torch notices only some such changes."""
        x = x.clone().requires_grad_()
        products = [torch.ops.aten.mm.default, torch.ops.aten.addmm.default]
        keeping = partial(create_selective_checkpoint_contexts, products)
        [expected] = torch.autograd.grad(self._output(x), x, x)
        try:
            [found] = torch.autograd.grad(checkpoint(self._output, x, use_reentrant=False, context_fn=keeping), x, x)
        except RuntimeError:
            return True
        return _differ(expected, found)

    @torch.enable_grad()
    def _kept(self, x: Tensor) -> float:
        x = x.clone().requires_grad_()
        storages: set[Any] = set()
        with torch.autograd.graph.saved_tensors_hooks(lambda each: storages.add(each.untyped_storage()), lambda _: x):
            self._output(x)
        storages -= {each.untyped_storage() for each in [x, *self._layer.parameters(), *self._layer.buffers()]}
        return sum(storage.nbytes() for storage in storages) / x.itemsize


def _differ(one: Tensor, other: Tensor) -> bool:
    return bool((one - other).abs().max() > _ROUNDING * one.abs().max())
