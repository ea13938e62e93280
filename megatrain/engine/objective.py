"""Reduces a phase's loss terms over the ranks, to one number to backpropagate and to the scores of an evaluation.

The loss is a global sum over a global count. A mean of micro-batches' means would change with the layout.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn

from megatrain.contracts import Batch, Gathered, Loss, Metric, MicroBatch, Phase
from megatrain.data.batches import in_global_order
from megatrain.distributed.ranks import Ranks
from megatrain.engine.balancing.built_in import BuiltInBalancing
from megatrain.engine.balancing.contract import Balancing
from megatrain.engine.balancing.foreign import ForeignBalancing
from megatrain.engine.exact_sums import DIGITS, next_number, summed_digits
from megatrain.errors import InputError
from megatrain.models.loss import expecting_gradient
from megatrain.parallel.mesh import Mesh
from megatrain.parallel.placement import Placement, place


@dataclass(frozen=True)
class Means:
    """A phase's loss, its terms and its metrics, as means over all ranks."""

    loss: float
    terms: dict[str, float]
    metrics: dict[str, float]
    correction: float = 1.0  # the factor that the gradient lacks, apart from the loss scale
    counts: dict[str, float] = field(default_factory=dict)  # behind each term and metric, in an evaluation


def _scores_of(by_phase: Mapping[str, Means]) -> dict[str, float]:
    """Return the loss of all phases, followed by its terms and the metrics."""
    losses = [means.loss for means in by_phase.values() if means.terms]
    loss = {"loss": sum(losses) if losses else math.nan}
    terms = by_name({phase: means.terms for phase, means in by_phase.items()})
    metrics = by_name({phase: means.metrics for phase, means in by_phase.items()})
    return loss | (terms if len(terms) > 1 else {}) | metrics | loss


def by_name(by_phase: Mapping[str, Mapping[str, float]]) -> dict[str, float]:
    """Flatten the phases' values. If there are several phases, each name begins with its phase's."""
    return {
        f"{phase}/{name}" if len(by_phase) > 1 else name: value
        for phase, own in by_phase.items()
        for name, value in own.items()
    }


class Objective(nn.Module):
    """The module that DeepSpeed or DDP wraps. The task runs inside its forward pass, and is handed the bare model."""

    def __init__(self, phase: Phase, placement: Placement, router_loss_weight: float | None = 0.0) -> None:
        super().__init__()
        self.model = phase.module
        self.averages_gradients = True  # over the ranks, as DeepSpeed and DDP do. Otherwise they are summed.
        self._phase = phase
        self._mesh = placement.mesh
        self._stage = placement.stage
        foreign = ForeignBalancing.of(self.model, self._mesh, router_loss_weight)
        self.balancing = foreign or BuiltInBalancing.of(self.model, self._mesh) or Balancing()
        self.begin()

    def begin(self, micro_batches: Sequence[MicroBatch] = (), loss_scale: float = 1.0) -> None:
        """Start new sums and, for training, agree on the counts of this iteration's `micro_batches`."""
        self._terms: dict[str, list[Metric]] = {}
        self._metrics: dict[str, list[Metric]] = {}
        self._gathered: dict[str, list[Tensor]] = {}
        self._scale = loss_scale * (self._mesh.data.size if self.averages_gradients else 1)
        self._planned: dict[str, float] = {}
        if not micro_batches:
            return
        with self._mesh.world.ahead_of_meeting():
            counts = [self._phase.counts(batch.on_host) if self._phase.counts else {} for batch in micro_batches]
        names = sorted(counts[0])
        own = [count for count, batch in zip(counts, micro_batches, strict=True) if batch.examples]
        examples = sum(batch.examples for batch in micro_batches)
        # With no counts the examples stand in, and `means` gives the correction.
        numbers = [examples, *(sum(int(count[name]) for count in own) for name in names)]
        self.examples, *totals = self._mesh.world.meet(numbers if self._mesh.reports_the_loss else [0] * len(numbers))
        self._planned = dict(zip(names, totals, strict=True))
        self.balancing.begin(self.examples)

    def forward(self, batch: MicroBatch, forward_override: Callable[[nn.Module, Batch], Any] | None = None) -> Any:
        if forward_override is not None:
            return forward_override(self.model, batch.data)
        if not self.training:
            self._add(batch)
            return None
        watching = self.balancing.watching(batch.data, share=batch.examples / self.examples)
        with expecting_gradient(self._weight(next(iter(self._planned), ""), batch)), watching:
            terms = self._add(batch)
        self._check(terms)
        objective = torch.stack([term.total * self._weight(name, batch) for name, term in terms.items()]).sum()
        objective = self.balancing.added_to(objective, self._scale)
        if self._stage:
            objective = self._stage.objective(objective)
        if not objective.requires_grad:
            raise InputError("the loss does not depend on any trainable weight; don't detach it or call .item() on it")
        return objective

    def finish(self) -> Means:
        """Return the means of all passes since `begin`."""
        return self.means(self._mesh.world.sum(self.own_sums()))

    def own_sums(self) -> Sequence[Tensor | float]:
        """Return the digits of this rank's total and count of each term and metric since `begin`."""
        kinds = [(kind, name) for kind in (self._terms, self._metrics) for name in sorted(kind)]
        if not self._mesh.reports_the_loss:
            return [0.0] * 2 * DIGITS * len(kinds)
        return [
            summed_digits(getattr(each, part) for each in kind[name])
            for kind, name in kinds
            for part in ("total", "count")
        ]

    def means(self, totals: Sequence[float]) -> Means:
        """Return the means, given `own_sums` summed over all ranks."""
        sums = iter(totals)
        terms, metrics = (
            {name: (next_number(sums), next_number(sums)) for name in sorted(kind)}
            for kind in (self._terms, self._metrics)
        )
        means = {name: terms[name][0] / terms[name][1] for name in self._terms if terms[name][1]}
        measured = {name: metrics[name][0] / metrics[name][1] for name in self._metrics if metrics[name][1]}
        if not means:
            return Means(math.nan, {}, measured, counts={name: count for name, (_, count) in metrics.items()})
        loss = self._weighted_sum(means)
        counts = {name: count for name, (_, count) in terms.items()}
        if self.training and self._phase.counts is None:
            return Means(loss, means, measured, self.examples / max(counts.values()))
        if self.training and counts != self._planned:
            raise InputError(
                f"phase {self._phase.name} promised the counts {self._planned}, but its losses have {counts}"
            )
        return Means(loss, means, measured, counts=counts | {name: count for name, (_, count) in metrics.items()})

    def pooled(self, parts: Sequence[Means]) -> Means:
        """Return the means that one evaluation of all the parts would give."""

        def pool(kind: Callable[[Means], dict[str, float]]) -> dict[str, float]:
            having = {name: [part for part in parts if name in kind(part)] for each in parts for name in kind(each)}
            return {
                name: fmean([kind(part)[name] for part in own], [part.counts[name] for part in own])
                for name, own in having.items()
            }

        if len(parts) == 1:
            return parts[0]
        terms = pool(lambda means: means.terms)
        return Means(self._weighted_sum(terms) if terms else math.nan, terms, pool(lambda means: means.metrics))

    def _weighted_sum(self, terms: Mapping[str, float]) -> float:
        return sum(self._phase.weights.get(name, 1.0) * terms[name] for name in sorted(terms))

    def gathered(self) -> dict[str, Tensor]:
        """Return all ranks' `Gathered` rows since `begin`, in the order of the data."""
        on_host = {name: [rows.cpu() for rows in own] for name, own in self._gathered.items()}
        by_rank = self._mesh.data.gather_on_host(on_host)
        return {
            name: torch.cat(in_global_order([own[name] for own in by_rank])).to(self._mesh.world.device)
            for name in self._gathered
        }

    def _check(self, terms: Mapping[str, Loss]) -> None:
        phase = self._phase
        if not terms:
            raise InputError(f"phase {phase.name} gives no loss to minimise; return at least one tensor or Loss")
        if phase.counts is not None and terms.keys() != self._planned.keys():
            raise InputError(f"phase {phase.name} counts {list(self._planned)}, but its losses are {list(terms)}")
        constant = [name for name, term in terms.items() if not term.total.requires_grad]
        if phase.counts is None and len(constant) < len(terms):
            # A constant 0 is a term that this batch lacks. Any other would move the loss that selects the best.
            for name in (name for name in constant if name not in phase.weights and terms[name].total != 0):
                raise InputError(
                    f"{name} has no gradient, yet would count in the loss; return a score as a megatrain.Metric, "
                    "or give the term a weight in its Phase if it is meant to count"
                )
        if unknown := phase.weights.keys() - terms.keys():
            raise InputError(f"phase {phase.name} weights {sorted(unknown)}, but its losses are {list(terms)}")

    def _weight(self, name: str, batch: MicroBatch) -> float:
        count = self.examples if self._phase.counts is None else self._planned.get(name, 0)
        return self._phase.weights.get(name, 1.0) * self._scale / count if count and batch.examples else 0.0

    def _add(self, batch: MicroBatch) -> Mapping[str, Loss]:
        """Run the task on a batch, record its values and return the terms to minimise.

        Of a filler batch, and of a pipeline's earlier chunks, only the names are recorded.
        """
        counts = batch.examples and (self._stage is None or self._stage.is_in_last_chunk)

        def keep(kind: dict[str, list[Any]], name: str, value: object) -> None:
            kind.setdefault(name, []).extend([value] if counts else [])

        returned = self._phase.losses(self.model, batch.data)
        terms = {}
        for name, value in returned.items():
            if isinstance(value, Gathered):
                keep(self._gathered, name, value.rows.detach())
            elif isinstance(value, Metric):
                keep(self._metrics, name, _kept(_number(name, value.total), value.count))
            else:
                terms[name] = term = _as_loss(value, batch.examples)
                keep(self._terms, name, _kept(term.total.detach(), term.count))
        has_counts = any(isinstance(value, Loss) for value in returned.values())
        if self.training and self._phase.counts is None and len(terms) > 1 and has_counts:
            raise InputError(f"phase {self._phase.name} has several loss terms, so it must give their counts")
        return terms


def scores_of_parts(
    objectives: Mapping[str, Objective], parts: Sequence[Mapping[str, Means]]
) -> list[dict[str, float]]:
    """Return the scores of all the parts together, and then those of each."""
    whole = {name: objective.pooled([part[name] for part in parts]) for name, objective in objectives.items()}
    return list(map(_scores_of, [whole, *parts]))


def _kept(total: Tensor, count: Any) -> Metric:
    """Return a pass's numbers. On a CPU, a tiny tensor that outlives its pass leaves a large gap in the heap."""
    is_on_host = isinstance(count, Tensor) and count.is_cpu
    return Metric(total.item() if total.is_cpu else total, count.item() if is_on_host else count)


def _number(name: str, total: Tensor | float) -> Tensor:
    number = torch.as_tensor(total, dtype=None if isinstance(total, Tensor) else torch.float64).detach()
    if number.numel() != 1:
        raise InputError(f"the metric {name} has shape {list(number.shape)}; give megatrain.Metric a sum and its count")
    return number


def _as_loss(value: Loss | Tensor, examples: int) -> Loss:
    total = value.total if isinstance(value, Loss) else value
    if not isinstance(total, Tensor) or total.numel() != 1:
        found = f"a tensor of shape {list(total.shape)}" if isinstance(total, Tensor) else f"a {type(total).__name__}"
        raise InputError(f"the loss is {found}; return one mean over the examples, or megatrain.Loss(total, count)")
    total = total.float().reshape(())
    return Loss(total, value.count) if isinstance(value, Loss) else Loss(total * examples, examples)


class Replicas:
    """Scores a model that each rank holds whole, without DeepSpeed."""

    def __init__(self, model: nn.Module, phases: Sequence[Phase], ranks: Ranks, on_batch: Callable[[], Any]) -> None:
        _, placement = place(model, Mesh.unsplit(ranks))
        self._objectives = {phase.name: Objective(phase, placement).eval() for phase in phases}
        self._model = model
        self._on_batch = on_batch

    @torch.no_grad()
    def evaluate(self, parts: Sequence[Iterable[MicroBatch]]) -> list[dict[str, float]]:
        return scores_of_parts(self._objectives, list(map(self._means, parts)))

    def _means(self, micro_batches: Iterable[MicroBatch]) -> dict[str, Means]:
        for objective in self._objectives.values():
            objective.begin()
        for batch in micro_batches:
            for objective in self._objectives.values():
                objective(batch)
            self._on_batch()
        return {name: objective.finish() for name, objective in self._objectives.items()}

    @torch.no_grad()
    def infer(self, step: Callable[[nn.Module, Batch], Any], batch: MicroBatch) -> Any:
        self._on_batch()
        return step(self._model, batch.data)
