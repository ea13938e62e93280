"""The delta rule over whole rows, as an operator: a compiled block calls it, and does not unroll its chunks.

In 16 bits on a GPU it runs the kernels of `flash-linear-attention`, if that is installed. Shapes are those of
`chunks.py`.
"""

from importlib import import_module
from importlib.metadata import distributions
from typing import Any

import torch
from torch import Tensor

from megatrain.models.delta.chunks import Tokens, run_in_chunks, segment_length
from megatrain.models.delta.gradients import gradients_in_chunks

# `fla-core` has its kernels. Releases before 0.6 were not checked, and some take no groups of value heads.
HAS_FLA = any(tuple(map(int, each.version.split(".")[:2])) >= (0, 6) for each in distributions(name="fla-core"))
_WIDEST_FLA_KEY = 256


def delta_rule(tokens: Tokens) -> Tensor:
    """Return the outputs (B, S, K, G, E) from an empty state."""
    return _delta_rule(*tokens, uses_fla(tokens.keys.device, tokens.keys.dtype, tokens.keys.shape[-1]))[0]


def uses_fla(device: torch.device, dtype: torch.dtype, key_size: int) -> bool:
    """Return whether the library runs the rule. Its kernels are chosen by timing, so a deterministic run has ours."""
    fits = device.type == "cuda" and dtype.itemsize == 2 and key_size <= _WIDEST_FLA_KEY
    return HAS_FLA and fits and not torch.are_deterministic_algorithms_enabled()


@torch.library.custom_op("megatrain::delta_rule", mutates_args=())
def _delta_rule(
    queries: Tensor, keys: Tensor, values: Tensor, log_decays: Tensor, betas: Tensor, by_fla: bool
) -> tuple[Tensor, Tensor]:
    """Return the outputs, and the states that the backward pass starts its segments from."""
    tokens = Tokens(queries, keys, values, log_decays, betas)
    if by_fla:
        return _run_fla(*_for_fla(tokens)).view(values.shape), _room_for_states(tokens, by_fla)
    outputs, states = run_in_chunks(tokens)
    return outputs.contiguous(), torch.stack(states[:-1])


@torch.library.custom_op("megatrain::delta_rule_backward", mutates_args=())
def _gradients(of_outputs: Tensor, inputs: list[Tensor], states: Tensor, by_fla: bool) -> list[Tensor]:
    """Return the inputs' gradients. The library's graph can't leave an operator, so its forward pass runs again."""
    if not by_fla:
        return list(gradients_in_chunks(of_outputs, Tokens(*inputs), states))
    with torch.enable_grad():
        leaves = [each.detach().requires_grad_() for each in _for_fla(Tokens(*inputs))]
        gradients = torch.autograd.grad(_run_fla(*leaves), leaves, of_outputs.flatten(2, 3))
    return [gradient.contiguous().view(each.shape) for gradient, each in zip(gradients, inputs, strict=True)]


def _for_fla(tokens: Tokens) -> list[Tensor]:
    return [*(each.flatten(2, 3) for each in tokens[:3]), *(each.flatten(2) for each in tokens[3:])]


def _run_fla(queries: Tensor, keys: Tensor, values: Tensor, log_decays: Tensor, betas: Tensor) -> Tensor:
    run = import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule
    return run(queries, keys, values, g=log_decays, beta=betas, scale=1.0)[0]


def _room_for_states(tokens: Tokens, by_fla: bool) -> Tensor:
    samples, length, heads, group, width = tokens.values.shape
    step = segment_length(tokens.values)
    segments = 0 if by_fla else (length + step - 1) // step
    return tokens.log_decays.new_empty(segments, samples, heads, group, tokens.keys.shape[-1], width)


def _outline(*inputs: Any) -> tuple[Tensor, Tensor]:
    tokens = Tokens(*inputs[:-1])
    return tokens.values.new_empty(tokens.values.shape), _room_for_states(tokens, inputs[-1])


def _keep_inputs(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tokens, ctx.by_fla = inputs
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tokens, output[1])


def _backward(ctx: Any, of_outputs: Tensor, of_states: Tensor | None) -> tuple[Tensor | None, ...]:
    *tokens, states = ctx.saved_tensors
    return *_gradients(of_outputs, tokens, states, ctx.by_fla), None


_delta_rule.register_fake(_outline)
_delta_rule.register_autograd(_backward, setup_context=_keep_inputs)
_gradients.register_fake(lambda of_outputs, inputs, *rest: [each.new_empty(each.shape) for each in inputs])
