"""For a model whose ranks may use different parameters in a pass, such as one that branches on its data.

ZeRO reduces the gradients that a rank has, in the order in which it has them. Of two layers of one size, it would add
one rank's first to another's second, and notice nothing.
"""

import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from megatrain.distributed import Ranks
from megatrain.errors import InputError


def fill_missing_gradients(optimizer: Any, parameters: Iterable[nn.Parameter]) -> None:
    """For stage 1, which reduces once."""
    if hasattr(optimizer, "fp32_groups_has_gradients"):  # for bf16: it reduces all, but measures only the rank's own
        optimizer.fp32_groups_has_gradients = [[True] * len(group) for group in optimizer.fp32_groups_has_gradients]
        return
    for parameter in parameters:
        if optimizer.get_gradient_for_reduction(parameter) is not None:
            continue
        if optimizer.use_grad_accum_attribute:
            vars(parameter)["grad_accum"] = torch.zeros_like(parameter, dtype=optimizer.gradient_accumulation_dtype)
        else:
            parameter.grad = torch.zeros_like(parameter)


@contextmanager
def refusing_other_orders(names: Mapping[nn.Parameter, str], ranks: Ranks) -> Iterator[None]:
    """For stages 2 and 3, which reduce during each pass. If the ranks' gradients came in other orders, all raise."""
    order: list[str] = []
    with ExitStack() as hooks:
        for parameter in names:
            hooks.enter_context(parameter.register_post_accumulate_grad_hook(lambda own: order.append(names[own])))
        yield
    checksum = zlib.crc32(" ".join(order).encode()) % 2**18  # so small that the sums below are exact
    total, squares = map(round, ranks.sum([checksum, checksum**2]))
    if total**2 != ranks.size * squares:  # their variance is not 0
        raise InputError(
            "the ranks used different parameters in a pass, whose gradients ZeRO 2 and 3 would mix up; use "
            "--zero-stage 1, or have every pass use the same parameters in the same order"
        )
