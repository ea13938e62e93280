"""Cross-entropy through the output layer, a chunk of rows at a time, so that all the logits never exist at once.

Each chunk's gradients are computed while its logits are at hand, so nothing is computed twice.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from megatrain.models.products import multiply

Kernel = Callable[[Tensor, Tensor | None, Tensor], tuple[Tensor, Tensor]]

LOGITS_IN_A_CHUNK = {"cpu": 2**26, "cuda": 2**28}
ALIGNMENT = 64
_LOGITS_IN_A_CORES_CACHE = 2**19
_LARGEST_SAFE_LOSS = 50  # fp32 ends at e^88, and the exponentials are yet to be multiplied
expected_gradient: ContextVar[float] = ContextVar("expected_gradient", default=1.0)


@dataclass(frozen=True)
class VocabularyPart:
    """This rank's ids, if tensor ranks divide the output layer. They exchange three numbers for each row."""

    ids: range
    widest: int  # the most ids on any rank
    vocabulary: int  # the ids on all
    all_reduce: Callable[[Tensor, str], Tensor]


def rows_among(own: range, ids: Tensor) -> tuple[Tensor, Tensor]:
    """Return a row of this rank's for each id, and whether that row really is the id's."""
    return (ids - own.start).clamp(0, len(own) - 1), (own.start <= ids) & (ids < own.stop)


@contextmanager
def expecting_gradient(factor: float) -> Iterator[None]:
    """Announce what the loss will be multiplied by, fp16's loss scale included.

    The gradients are computed before the backward pass brings that factor, and without it fp16 would flush the small
    ones to zero. A wrong announcement costs only range: the backward pass corrects for it.
    """
    token = expected_gradient.set(factor or 1.0)
    try:
        yield
    finally:
        expected_gradient.reset(token)


def exponentiate(logits: Tensor, shifts: Tensor | None, factor: Tensor) -> tuple[Tensor, Tensor]:
    """Overwrite each row with a multiple of its softmax, and return its log normaliser and that multiple.

    Each row is first lowered by its shift, or else by its largest value. The cheapest multiple is the exponentials' own
    sum; fp16 lacks the range for it, and takes the gradient's `factor`.
    """
    values = logits.float()
    shifts = values.amax(1, keepdim=True) if shifts is None else shifts.float()
    values.sub_(shifts).exp_()
    if logits.dtype == torch.float16:
        total = values.sum(1, keepdim=True)
        logits.copy_(values.mul_(factor / total))
        return shifts + total.log(), factor.expand_as(total)
    # Summed once they are stored. From `values`, the compiler would write all to a second buffer and copy that.
    total = logits.copy_(values).sum(1, keepdim=True, dtype=torch.float32)
    return shifts + total.log(), total


def exponentiate_eagerly(logits: Tensor, shifts: Tensor | None, factor: Tensor) -> tuple[Tensor, Tensor]:
    """Call `exponentiate`, on a CPU for a few rows at a time, so that they stay in the cache between operations.

    Nothing that a call allocates outlives it. It would lie between that call's fp32 copies, whose gaps glibc then
    could neither join nor use again, and the heap would grow by twice the size of the logits.
    """
    if not logits.is_cpu:
        return exponentiate(logits, shifts, factor)
    rows = max(torch.get_num_threads(), _LOGITS_IN_A_CORES_CACHE // logits.shape[1])
    normalisers, multiples = logits.new_empty(2, len(logits), 1, dtype=torch.float32)
    for start in range(0, len(logits), rows):
        part = slice(start, start + rows)
        normalisers[part], multiples[part] = exponentiate(
            logits[part], None if shifts is None else shifts[part], factor
        )
    return normalisers, multiples


def _softmax(
    hidden: Tensor, weight: Tensor, labels: Tensor, logits: Tensor, vocabulary: int, kernel: Kernel, factor: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Fill `logits` with multiples of the softmax, and return each row's loss, log normaliser and multiple.

    On a CPU the label's logit serves as the shift, which saves the pass that finds the largest, unless that nearly
    overflows. On a GPU, checking for the overflow would need a synchronisation.
    """
    for by_label in [True, False] if hidden.is_cpu else [False]:
        multiply(hidden, weight.T, out=logits)[:, vocabulary:] = -math.inf
        picked = logits.gather(1, labels)
        normaliser, multiple = kernel(logits, picked if by_label else None, factor)
        losses = normaliser - picked
        if by_label and losses.max() < _LARGEST_SAFE_LOSS:
            break
    return losses, normaliser, multiple


def _softmax_over_ranks(
    logits: Tensor, labels: Tensor, kernel: Kernel, factor: Tensor, part: VocabularyPart
) -> tuple[Tensor, Tensor, Tensor]:
    """Do what `_softmax` does, given this rank's logits."""
    places, is_own = rows_among(part.ids, labels)
    picked = logits.gather(1, places).float().where(is_own, 0)
    shifts = part.all_reduce(logits.amax(1, keepdim=True).float(), "max")
    if logits.dtype != torch.float16:
        _, own_total = kernel(logits, shifts, factor)
        picked, total = part.all_reduce(torch.stack([picked, own_total]), "sum")
        multiple = total
    else:
        own_normaliser, multiple = kernel(logits, None, factor)  # it gives the softmax among this rank's ids
        own_total = (own_normaliser - shifts).exp()
        picked, total = part.all_reduce(torch.stack([picked, own_total]), "sum")
        logits.mul_(own_total / total)
    normaliser = shifts + total.log()
    return normaliser - picked, normaliser, multiple


def alignment_of(weight: Tensor) -> int:
    """Return the multiple to pad the vocabulary to. Fast products on a GPU, or in 16 bits, need aligned rows."""
    return 1 if weight.is_cpu and weight.itemsize >= 4 else ALIGNMENT


def rows_in_a_chunk(rows: int, vocabulary: int, device: str) -> int:
    """Return a chunk size that divides the rows evenly, so that one compiled kernel serves all chunks."""
    most = max(1, LOGITS_IN_A_CHUNK.get(device, LOGITS_IN_A_CHUNK["cpu"]) // vocabulary)
    return math.ceil(rows / math.ceil(rows / most))


@dataclass(frozen=True)
class OutputLayer:
    """This rank's part of the output layer, and how it computes a softmax."""

    weight: Tensor
    kernel: Kernel = exponentiate_eagerly
    z_loss: float = 0.0
    part: VocabularyPart | None = None

    def rows_at_once(self, rows: int) -> int:
        return rows_in_a_chunk(rows, self.part.widest if self.part else len(self.weight), self.weight.device.type)


class Criterion(Protocol):
    """Takes the place of a model's labels, for another result than their summed cross-entropy."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of that result."""

    def __call__(self, hidden: Tensor, layer: OutputLayer) -> Tensor: ...


def chunked_cross_entropy(hidden: Tensor, layer: OutputLayer, labels: Tensor) -> Tensor:
    """Return the summed cross-entropy of `hidden @ layer.weight.T`, in fp32. A label of -100 is ignored.

    The layer's `z_loss` times the square of each row's log normaliser adds to the gradient, but not to the value.
    """
    weight = layer.weight
    if not len(hidden):
        return hidden.sum().float() + 0 * weight[0, 0]  # with gradients, which the other ranks will wait for
    if torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad):
        return _ChunkedCrossEntropy.apply(hidden, weight, labels, layer)
    rows = layer.rows_at_once(len(hidden))
    chunks = zip(hidden.split(rows), labels.split(rows), strict=True)
    return torch.stack([_summed_loss(F.linear(x, weight).float(), targets, layer.part) for x, targets in chunks]).sum()


def _summed_loss(logits: Tensor, labels: Tensor, part: VocabularyPart | None) -> Tensor:
    if part is None:
        return F.cross_entropy(logits, labels, reduction="sum")
    losses, *_ = _softmax_over_ranks(logits, labels[:, None], exponentiate_eagerly, logits.new_ones(()), part)
    return losses.where(labels[:, None] >= 0, 0).sum()


def losses_and_gradients(
    hidden: Tensor, layer: OutputLayer, labels: Tensor, factor: float, weights: Tensor | None, of_the_layer: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Return each row's loss (N, 1), and the gradients of their sum, times `factor` and each row's weight (N, 1).

    With no `weights` there are no gradients. That of the layer's weight is computed only on request.
    """
    weight, kernel, part = layer.weight, layer.kernel, layer.part
    rows = layer.rows_at_once(len(hidden))
    vocabulary = len(weight)
    if padding := -vocabulary % alignment_of(weight):
        weight = F.pad(weight, (0, 0, 0, padding))
    labels = labels.clamp(min=0)[:, None]
    hidden_gradient = None if weights is None else torch.empty_like(hidden)
    weight_gradient = torch.empty_like(weight) if of_the_layer else None
    scale = torch.full((), factor, device=hidden.device)
    weights = None if weights is None else weights * scale
    buffer = hidden.new_empty(rows, len(weight))
    own_rows = torch.arange(rows, device=hidden.device)[:, None]
    losses = []
    for start in range(0, len(hidden), rows):
        chunk = slice(start, start + rows)
        logits = buffer[: len(labels[chunk])].detach()  # as a view, it would be compiled for each buffer
        if part is None:
            loss, normaliser, multiple = _softmax(
                hidden[chunk], weight, labels[chunk], logits, vocabulary, kernel, scale
            )
        else:
            multiply(hidden[chunk], weight.T, out=logits)[:, vocabulary:] = -math.inf
            loss, normaliser, multiple = _softmax_over_ranks(logits, labels[chunk], kernel, scale, part)
        losses.append(loss)
        if weights is None or hidden_gradient is None:
            continue
        # The gradient is the softmax, less 1 at the label. That entry is made in fp32, to keep its digits.
        at_label, factors = torch.expm1(-loss), weights[chunk]
        if layer.z_loss:
            pull = 2 * layer.z_loss * normaliser
            at_label, factors = at_label + pull / (1 + pull), factors * (1 + pull)
        at_label, factors = _product(at_label, multiple, logits.dtype), factors / multiple
        own_row = own_rows[: len(logits)]
        places = labels[chunk]
        if part is not None:
            places, is_own = rows_among(part.ids, places)
            at_label = at_label.where(is_own, logits[own_row, places])
        logits[own_row, places] = at_label  # on a CPU, `scatter_` would widen all to fp32
        # Each row's factor goes on the narrow side of the products, which saves a pass over the logits.
        multiply(logits, weight, out=hidden_gradient[chunk]).mul_(factors)
        if weight_gradient is not None:
            multiply(logits.T, _product(hidden[chunk], factors, logits.dtype), out=weight_gradient, adds=start > 0)
    if padding and weight_gradient is not None:
        weight_gradient = weight_gradient[:vocabulary]
    return torch.cat(losses), hidden_gradient, weight_gradient


def _product(rows: Tensor, factors: Tensor, dtype: torch.dtype) -> Tensor:
    """Multiply in fp32 and round to `dtype`, in one kernel."""
    return torch.mul(rows, factors, out=torch.empty_like(rows, dtype=dtype))


def corrected(saved: Sequence[Tensor | None], gradient: Tensor, expected: float) -> list[Tensor | None]:
    """Return gradients that were computed for the `expected` factor, now that the backward pass has brought it."""
    correction = gradient / expected
    exact = gradient.is_cpu and correction.item() == 1  # on a GPU, asking would cost more than multiplying
    return [each if exact or each is None else each * correction for each in saved]


class _ChunkedCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor, layer: OutputLayer) -> Tensor:
        ctx.factor = expected_gradient.get()
        counted = (labels >= 0)[:, None]
        losses, *gradients = losses_and_gradients(hidden, layer, labels, ctx.factor, counted, ctx.needs_input_grad[1])
        ctx.save_for_backward(*gradients)
        return losses.where(counted, 0).sum()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return *corrected(ctx.saved_tensors, gradient, ctx.factor), None, None
