"""The loss: (1 - weight) x the cross-entropy + weight x temperature^2 x KL(teacher || student), a few rows at a time.

The value that is logged is the cross-entropy alone, so that it compares with that of a run with no teacher.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatrain.checkpoint.stored_model import StoredModel
from megatrain.config.settings import DistillationSettings, Settings
from megatrain.contracts import Batch, Loss, Metric, Phase, Term
from megatrain.data.text.packing import NO_LABEL
from megatrain.models.calling import has_fused_loss, logits_of, scored
from megatrain.models.loss import OutputLayer, VocabularyPart, corrected, expected_gradient, rows_among, rows_in_a_chunk
from megatrain.models.products import linear, multiply
from megatrain.parallel.mesh import Mesh
from megatrain.training.distillation.teacher import load_teacher, read_batch

_COPIES = 16  # room for this many of a chunk's logits, since the two distributions are worked on in fp32


def distilling(phase: Phase, stored: StoredModel, settings: Settings, mesh: Mesh) -> Phase:
    """Load the teacher, and return the phase of `lm` or `sft` with that teacher in its training loss."""
    teacher = load_teacher(stored, settings, mesh)

    def losses(model: nn.Module, batch: Batch) -> Mapping[str, Term]:
        if not torch.is_grad_enabled():
            return phase.losses(model, batch)
        criterion = _Distillation(teacher, batch, settings.distillation)
        if has_fused_loss(model):
            sums = scored(model, batch, criterion)
        else:
            sums = _WithGradients.apply(logits_of(model, batch).flatten(0, -2), None, criterion, 0.0, None)
        count = (batch["labels"] != NO_LABEL).sum()
        return {"lm": Loss(sums[0], count), "teacher_kl": Metric(sums[1], count)}

    return replace(phase, losses=losses)


@dataclass(frozen=True)
class _Distillation:
    """A `Criterion` that gives the summed cross-entropy, which carries the whole loss's gradient, and the summed KL."""

    teacher: nn.Module | None
    batch: Batch
    settings: DistillationSettings
    shape = (2,)

    def __call__(self, hidden: Tensor, layer: OutputLayer) -> Tensor:
        return _WithGradients.apply(hidden, layer.weight, self, layer.z_loss, layer.part)


class _WithGradients(torch.autograd.Function):
    """Computes each chunk's gradients while its logits are at hand. With no `weight`, `hidden` holds the logits."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor | None, job: _Distillation, z_loss: float, part: VocabularyPart | None
    ) -> Tensor:
        assert job.teacher is not None
        ctx.factor = expected_gradient.get()
        labels = job.batch["labels"].flatten()[:, None]
        width = hidden.shape[1] if weight is None else len(weight)
        ids = part.ids if part else range(width)
        vocabulary = part.vocabulary if part else width
        step = rows_in_a_chunk(max(1, len(hidden)), _COPIES * (part.widest if part else width), hidden.device.type)
        hidden_gradient = torch.empty_like(hidden)
        weight_gradient = torch.zeros_like(weight) if weight is not None and ctx.needs_input_grad[1] else None
        sums = torch.zeros(2, device=hidden.device)
        with torch.autocast(hidden.device.type, enabled=False):
            teachers_logits = read_batch(job.teacher, job.batch)
            for start in range(0, len(hidden), step):
                rows = slice(start, start + step)
                logits = hidden[rows] if weight is None else linear(hidden[rows], weight)
                taught = _distribution(teachers_logits(rows), vocabulary, job.settings.distill_temperature)
                own, gradient = _of_chunk(
                    logits.float(), taught[:, ids.start : ids.stop], labels[rows], job, z_loss, part
                )
                sums += own
                gradient = gradient.mul_((labels[rows] >= 0) * ctx.factor).to(hidden.dtype)
                if weight is None:
                    hidden_gradient[rows] = gradient
                    continue
                multiply(gradient, weight, out=hidden_gradient[rows])
                if weight_gradient is not None:
                    multiply(gradient.T, hidden[rows], out=weight_gradient, adds=True)
        ctx.save_for_backward(hidden_gradient, weight_gradient)
        return part.all_reduce(sums, "sum") if part else sums

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return *corrected(ctx.saved_tensors, gradient[0], ctx.factor), None, None, None


def _distribution(logits: Tensor, vocabulary: int, temperature: float) -> Tensor:
    """Return the teacher's probabilities over the student's ids. Their embeddings may be padded unequally."""
    return (F.pad(logits.float(), (0, vocabulary - logits.shape[1]), value=-math.inf) / temperature).softmax(1)


def _of_chunk(
    logits: Tensor, taught: Tensor, labels: Tensor, job: _Distillation, z_loss: float, part: VocabularyPart | None
) -> tuple[Tensor, Tensor]:
    """Return this rank's share of the two sums, and the gradient of each row's loss for its logits."""
    weight, temperature = job.settings.distill_weight, job.settings.distill_temperature
    normaliser = _log_normaliser(logits, part)
    plain = logits - normaliser
    soft = plain if temperature == 1 else (cooled := logits / temperature) - _log_normaliser(cooled, part)
    places, is_own = rows_among(part.ids if part else range(logits.shape[1]), labels)
    cross_entropy = -plain.gather(1, places).where(is_own, 0).sum()
    divergence = (torch.xlogy(taught, taught) - taught * soft).sum(1, keepdim=True).where(labels >= 0, 0).sum()

    probabilities = plain.exp()
    gradient = ((probabilities if temperature == 1 else soft.exp()) - taught).mul_(weight * temperature)
    gradient.addcmul_(probabilities, 1 - weight + 2 * z_loss * normaliser)
    gradient.scatter_add_(1, places, is_own * (weight - 1.0))
    return torch.stack([cross_entropy, divergence]), gradient


def _log_normaliser(logits: Tensor, part: VocabularyPart | None) -> Tensor:
    own = logits.logsumexp(1, keepdim=True)
    if part is None:
        return own
    shift = part.all_reduce(own, "max")
    return shift + part.all_reduce((own - shift).exp(), "sum").log()
