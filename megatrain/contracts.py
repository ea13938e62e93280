"""What a task tells the loop, and the shapes of data that pass between the layers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor, nn

Batch = Any

WEIGHTS = "weights/"  # begins the stored name of each parameter and buffer
AVERAGES = "ema/"  # and that of a parameter's moving average


@dataclass(frozen=True)
class Loss:
    """A sum and the count it is over, so that batches and ranks add up exactly."""

    total: Tensor
    count: int | Tensor


@dataclass(frozen=True)
class Metric:
    """A sum and its count, which are reduced and logged as a loss's are, but are not minimised."""

    total: Tensor | float
    count: int | Tensor


@dataclass(frozen=True)
class Gathered:
    """Rows for `Phase.after_step`, which gets those of the whole global batch. They are read after the passes."""

    rows: Tensor


Term = Loss | Tensor | Metric | Gathered


@dataclass(frozen=True)
class Phase:
    """One optimizer's turn in an iteration. It minimises the weighted sum of its terms' means over the global batch.

    `module` is the part of the model that it trains, and is what `losses` and `after_step` are given.
    `counts` gives each term's count before any forward pass. It may be None if there is one term, or none is a `Loss`.
    `losses` gives each term as a `Loss`, or as a tensor that is its mean over the batch's examples.
    `settings` holds keywords of the optimizer, the rate or the loss scale that differ from the run's.
    `after_step` runs on every rank with the same rows, unless the step was skipped.
    """

    name: str
    module: nn.Module
    counts: Callable[[Batch], Mapping[str, int]] | None
    losses: Callable[[nn.Module, Batch], Mapping[str, Term]]
    weights: Mapping[str, float] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)
    after_step: Callable[[nn.Module, Mapping[str, Tensor]], None] | None = None


@dataclass(frozen=True)
class Image:
    """Values from 0 to 1, as (height, width), (channels, height, width), or several of those for a grid."""

    pixels: Tensor


@dataclass(frozen=True)
class Audio:
    """Values from -1 to 1, as (samples,) or (channels, samples)."""

    waveform: Tensor
    sample_rate: int


@dataclass(frozen=True)
class Evaluation:
    scores: dict[str, float]
    predictions: Sequence[dict[str, Any]] = ()  # one for each example
    corpora: Mapping[str, dict[str, float]] = field(default_factory=dict)  # the scores of each, in a blend


class Evaluator(Protocol):
    """Runs the model over a dataset, on all ranks."""

    def loss(self, data: Any) -> float: ...

    def predict(self, data: Any, step: Callable[[nn.Module, Batch], Any] | None = None) -> Any: ...

    def on_any_rank(self, flag: bool) -> bool: ...

    def batched_by(self, collate: Callable[[list[Any]], Batch], size: int) -> "Evaluator":
        """Return an evaluator for other examples than the task's."""


class Task(ABC):
    """What is trained: how a model and a batch make a loss."""

    @abstractmethod
    def phases(self, model: nn.Module) -> Sequence[Phase]: ...

    def samples(self, model: nn.Module, context: Any) -> Mapping[str, str | Image | Audio]:
        """Return what the model makes, by name. Every rank calls this in evaluation mode, with the same seed."""
        return {}


class ScoredTask(Task):
    """A built-in task, which also knows its predictions and its scores."""

    score_names: Sequence[str]

    @abstractmethod
    def predict(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
        """Logits and labels."""

    @abstractmethod
    def evaluate(self, context: Evaluator, data: Any) -> Evaluation: ...


@dataclass(frozen=True)
class MicroBatch:
    """One pass of one rank."""

    data: Batch
    on_host: Batch  # the same before it moved, where counting makes no GPU wait
    examples: int  # 0 for a filler, which a rank that is short of data runs to keep in step with the others
    seed: int  # for dropout; a function of the micro-batch's place in the data


@dataclass(frozen=True)
class Piece:
    """A run of consecutive elements of a logical tensor, counted in row-major order.

    With `columns`, they are counted in the matrix that only those columns make.
    """

    name: str
    shape: tuple[int, ...]
    start: int
    values: Tensor
    columns: range | None = None


class TensorSource(Protocol):
    """Gives any run of any tensor: a checkpoint, or a rule for initial weights."""

    def read(self, name: str, start: int, stop: int) -> Tensor: ...


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """Parameters and persistent buffers. A tied one appears under each of its names."""
    return {name: value for name, value in model.state_dict(keep_vars=True).items() if isinstance(value, Tensor)}
