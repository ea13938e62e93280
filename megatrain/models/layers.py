"""The small layers of the built-in model.

The model builds them without values. `InitialWeights` or a checkpoint fills them.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from megatrain.config.model import ModelSettings
from megatrain.models.products import linear

LayerBuilder = Callable[[ModelSettings], nn.Module]

_initialiser: ContextVar[Callable[[nn.Linear], object]] = ContextVar("initialiser", default=nn.Linear.reset_parameters)


class Replacement(nn.Module):
    """The base of a module that takes another's place, to split, adapt or compile it.

    It shares the original's parameters, submodules and hooks, so no name in the state dict changes. A subclass also
    derives from the original's class, whose `__init__` is not run again.
    """

    def __init__(self, original: nn.Module) -> None:
        vars(self).update(vars(original))
        vars(self)["_original"] = original  # an assignment would register it as a submodule

    def restored(self) -> nn.Module:
        """Return the original, brought up to date with this module's parameters and mode."""
        original = vars(self)["_original"]
        vars(original).update({name: vars(self)[name] for name in vars(original)})
        return original


def undo_replacements(model: nn.Module, kind: type[Replacement]) -> None:
    """Put the originals back in place of all submodules of this kind."""
    for name, module in list(model.named_modules()):
        if isinstance(module, kind):
            model.set_submodule(name, module.restored())


@contextmanager
def initialising_by(initialiser: Callable[[nn.Linear], object]) -> Iterator[None]:
    """Have this function give each new `Linear` its values, in place of torch's rule."""
    token = _initialiser.set(initialiser)
    try:
        yield
    finally:
        _initialiser.reset(token)


class Linear(nn.Linear):
    """An `nn.Linear` that tensor ranks can divide. In the built-in model, it starts as that model's weights do."""

    training_product: Callable[[Tensor, Tensor, Tensor | None], Tensor] = staticmethod(linear)  # which FP8 replaces

    def reset_parameters(self) -> None:
        _initialiser.get()(self)

    def forward(self, x: Tensor) -> Tensor:
        product = self.training_product if self.training else F.linear  # so that logits round as in `transformers`
        return product(x, self.weight, self.added_bias())

    def added_bias(self) -> Tensor | None:
        """Return what this rank adds to the product. A split layer overrides this."""
        return self.bias


class EmbeddingTable(nn.Embedding):
    def reset_parameters(self) -> None:
        pass


class _RmsNormPlusOne(nn.RMSNorm):
    """An RMSNorm that multiplies by 1 + its weight. The sum is in fp32, to keep the weight's digits."""

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.float(), self.normalized_shape, 1 + self.weight.float(), self.eps).to(x.dtype)


def make_norm(settings: ModelSettings, width: int | None = None) -> nn.Module:
    kind = nn.RMSNorm if settings.normalization == "rmsnorm" else nn.LayerNorm
    kind = _RmsNormPlusOne if settings.apply_layernorm_1p else kind
    return kind(width or settings.hidden_size, eps=settings.layernorm_epsilon)


class FeedForward(nn.Module):
    """The built-in feed-forward layer: `up` to the `inner` features, then `activate`, then `out`."""

    recomputes_activation = False  # in the backward pass, instead of keeping its output

    def __init__(self, settings: ModelSettings, inner: int | None = None) -> None:
        super().__init__()
        inner = inner or settings.ffn_hidden_size
        width = settings.hidden_size
        bias = not settings.disable_bias_linear
        self.gated = settings.is_gated
        self._activation = F.silu if settings.swiglu else _squared_relu if settings.squared_relu else _gelu
        self.up = Linear(width, 2 * inner if self.gated else inner, bias)  # the gate's rows come first
        self.out = Linear(inner, width, bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.out(self.activate(self.up(x)))

    def activate(self, x: Tensor) -> Tensor:
        if self.recomputes_activation:
            return checkpoint(self._activate, x, use_reentrant=False, preserve_rng_state=False)
        return self._activate(x)

    def _activate(self, x: Tensor) -> Tensor:
        if not self.gated:
            return self._activation(x)
        gate, value = x.chunk(2, dim=-1)
        return self._activation(gate) * value


def _squared_relu(x: Tensor) -> Tensor:
    return F.relu(x).square()


def _gelu(x: Tensor) -> Tensor:
    """Apply GELU in GPT-2's tanh approximation."""
    if torch.compiler.is_compiling() and x.is_cpu:  # the same function; a CPU's tanh is much slower than its exp
        return x * torch.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))
    return F.gelu(x, approximate="tanh")


def build_own_layer(builder: LayerBuilder, settings: ModelSettings) -> nn.Module:
    """Build a layer of the user's, with every tensor that it holds in its `state_dict`.

    A model is built on the meta device, so only those tensors get values. Buffers and new tensors may be in fp32
    whatever the weights' type, so each input is cast to its layer's.
    """
    layer = builder(settings)
    for module in layer.modules():
        held = {name: value for name, value in vars(module).items() if isinstance(value, Tensor)}
        for name, tensor in (held | dict(module.named_buffers(recurse=False))).items():
            vars(module).pop(name, None)
            module.register_buffer(name, tensor.detach())
        if next(module.parameters(recurse=False), None) is not None:
            module.register_forward_pre_hook(_in_the_weights_type)
    layer.register_forward_hook(
        lambda _, inputs, output: output.to(inputs[0].dtype) if torch.is_tensor(output) else output
    )
    return layer


def _in_the_weights_type(module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    dtype = next(module.parameters()).dtype
    return tuple(x.to(dtype) if isinstance(x, Tensor) and x.is_floating_point() else x for x in inputs)
