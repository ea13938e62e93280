"""Trains a user's own module in place, and gives it back as a plain fp32 module."""

import copy
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from megatrain.contracts import WEIGHTS
from megatrain.distributed.ranks import Ranks
from megatrain.engine.backends import Backend
from megatrain.engine.shards import buffers_of
from megatrain.models.compile import TunedBlock
from megatrain.models.deferred import DeferredWeights
from megatrain.models.layers import undo_replacements
from megatrain.utils import torch_private

# Attributes that compiling, recomputation and ZeRO-3 put on a module.
_ADDED_NAMES = {
    "forward",
    "all_parameters",
    "pre_bwd_fn",
    "post_bwd_fn",
    "applied_pre_backward_ref_cnt",
    "_external_params",
    "_original_parameters",
    "_output_capturing_hooks_installed",  # by transformers, which must install them again once they are dropped
}


class UserModel:
    """A user's module while it trains.

    It is also the source of the initial weights: the first rank's, before any rounding to low precision. Under ZeRO-3
    a rank keeps only its own partition of them.
    """

    def __init__(
        self,
        model: nn.Module,
        parts: Sequence[nn.Module],
        deferred: DeferredWeights,
        loaded: Collection[str],
        backend: Backend,
        is_sharded: bool,
    ) -> None:
        """Prepare `model` for training. `parts` are the phases' modules. `loaded` tensors need no initial values."""
        ranks = backend.mesh.world
        never_held = sum(map(Tensor.numel, deferred.parameters))
        self.is_given_back = 2 * never_held <= sum(map(Tensor.numel, model.parameters()))  # or it may fit on no rank
        self._model = model
        self._dtype = backend.dtype
        self._device = next(model.parameters()).device
        self._before = {module: _structure(module) for module in model.modules()}
        self._parameters = {module: dict(torch_private.registered_parameters(module)) for module in model.modules()}
        sharded = {parameter for part in parts for parameter in part.parameters()} if is_sharded else set()
        # A frozen parameter has no fp32 master to come back from.
        self._kept = {name for name, each in model.named_parameters() if self.is_given_back and not each.requires_grad}
        self._initial: dict[str, tuple[int, Tensor]] = {}  # where each run of values starts, and that run
        buffers = buffers_of(model)
        for name, tensor in (dict(model.named_parameters()) | buffers).items():
            if name in self._kept or name not in loaded:
                values = _of_the_first_rank(tensor, deferred, ranks)
                rank, size = (ranks.rank, ranks.size) if tensor in sharded and name not in self._kept else (0, 1)
                width = -(-len(values) // size)
                self._initial[name] = (rank * width, values[rank * width : (rank + 1) * width].to("cpu", copy=True))
        with backend.sharding() as shard:
            for parameter in model.parameters():
                if parameter in deferred.parameters:
                    parameter.data = torch.empty(parameter.shape, dtype=self._dtype, device=ranks.device)
                parameter.data = parameter.data.to(ranks.device, self._dtype).contiguous()
                if parameter in sharded:
                    shard(parameter)
        for buffer in buffers.values():
            buffer.data = buffer.data.contiguous()
        model.to(ranks.device)
        if not model.training:  # as loaders leave it. Parts that the user alone set to evaluation stay so.
            model.train()
        if self._dtype != torch.float32:
            cast_at_the_borders(model, self._dtype, parts)

    def read(self, name: str, start: int, stop: int) -> Tensor:
        first, values = self._initial[name.removeprefix(WEIGHTS)]
        assert first <= start and stop <= first + len(values)
        return values[start - first : stop - first]

    def forget_initial_weights(self) -> None:
        """Free the initial weights, except for those that `give_back` needs."""
        self._initial = {name: self._initial[name] for name in self._kept}

    def give_back(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Make new parameters of `weights`, and drop every hook and attribute that training added."""
        undo_replacements(self._model, TunedBlock)
        old = dict(self._model.named_parameters())
        new: dict[nn.Parameter | None, nn.Parameter] = {}
        for name, values in weights:
            unrounded = self._initial[name][1] if name in self._initial else None
            if unrounded is not None and torch.equal(unrounded.to(self._dtype).float(), values.cpu().view(-1)):
                values = unrounded.view(values.shape)
            new[old[name]] = nn.Parameter(values.to(self._device), old[name].requires_grad)
        for module, before in self._before.items():
            attributes = vars(module)
            for name in attributes.keys() - before.keys():
                if _is_added_by_training(name):
                    del attributes[name]
            attributes.update({name: value for name, value in before.items() if _is_structure(name)})
            parameters = {name: new.get(value) for name, value in self._parameters[module].items()}
            torch_private.set_registered_parameters(module, parameters)
        self._model.to(self._device)


def _of_the_first_rank(tensor: Tensor, deferred: DeferredWeights, ranks: Ranks) -> Tensor:
    """Return the first rank's values of a tensor, flattened, on every rank. A parameter's are in fp32."""
    values = deferred.values_of(tensor) if ranks.is_first else tensor.detach().clone()
    values = (values.float() if isinstance(tensor, nn.Parameter) else values).contiguous().view(-1)
    if ranks.size > 1:
        dist.broadcast(values := values.to(ranks.device), 0)
    return values


def _is_structure(name: str) -> bool:
    return name in ("forward", "training") or torch_private.is_hook_table(name)


def _is_added_by_training(name: str) -> bool:
    return name in _ADDED_NAMES or name.startswith(("ds_", "_z3_"))


def _structure(module: nn.Module) -> dict[str, Any]:
    return {
        name: copy.copy(value) if isinstance(value, dict) and _is_structure(name) else value
        for name, value in vars(module).items()
    }


def cast_at_the_borders(model: nn.Module, dtype: torch.dtype, parts: Iterable[nn.Module] = ()) -> None:
    """Let code written for fp32 run: each layer's inputs take its weights' type, and the model's outputs are fp32."""

    def cast(values: Any, to: torch.dtype) -> Any:
        return torch_private.tree_map_only(Tensor, lambda x: x.to(to) if x.is_floating_point() else x, values)

    outermost = {model, *parts}
    for module in model.modules():
        if isinstance(module, torch_private.NormBase) and module.track_running_stats:
            module.forward = partial(_normalise_in_fp32, module, module.forward)
        if module in outermost or next(module.parameters(recurse=False), None) is not None:
            module.register_forward_pre_hook(lambda _, *inputs: cast(inputs, dtype), with_kwargs=True)
        if module in outermost:
            module.register_forward_hook(lambda _, inputs, output: cast(output, torch.float32))


def _normalise_in_fp32(norm: torch_private.NormBase, forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Run a batch norm in fp32.

    Running statistics stall in low precision, and torch wants the weights in the same type as the statistics.
    """
    widened = {name: value.float() for name, value in norm.named_parameters(recurse=False)}
    vars(norm).update(widened)  # an instance's attribute hides a parameter of the same name
    try:
        return forward(x.float()).to(x.dtype)
    finally:
        for name in widened:
            del vars(norm)[name]
