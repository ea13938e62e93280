"""A task that the user brings: as a `Task`, as a `forward_step(model, batch)`, or as FILE.py:NAME."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from megatrain.contracts import Batch, Loss, Phase, Task, Term
from megatrain.errors import InputError
from megatrain.tasks.lm import LanguageModelling

ForwardStep = Callable[[nn.Module, Batch], Tensor | Loss | Mapping[str, Term]]


class ForwardStepTask(Task):
    def __init__(self, forward_step: ForwardStep) -> None:
        self._forward_step = forward_step

    def phases(self, model: nn.Module) -> Sequence[Phase]:
        return [Phase("model", model, None, self._terms)]

    def _terms(self, model: nn.Module, batch: Batch) -> Mapping[str, Term]:
        returned = self._forward_step(model, batch)
        # The output of a transformers model is a dictionary too, but of a class of its own.
        return returned if type(returned) is dict else {"lm": returned}  # type: ignore[dict-item]


def as_task(task: Any, forward_step: ForwardStep | None = None) -> Task:
    """Return an instance of the task, or of the `lm` task if neither is given."""
    if task is not None and forward_step is not None:
        raise InputError("task and forward_step both say what to train; pass one of them")
    if task is None:
        return ForwardStepTask(forward_step) if forward_step else LanguageModelling()
    if isinstance(task, type) and issubclass(task, Task):
        return task()
    check_instance(task, Task)
    return task


def check_instance(value: Any, kind: type) -> None:
    if not isinstance(value, kind):
        raise InputError(f"{value!r} is not an instance of a subclass of megatrain.{kind.__name__}; make it one")
