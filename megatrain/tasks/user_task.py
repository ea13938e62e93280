"""A task that the user brings: as a `Task`, as a `forward_step(model, batch)`, or as FILE.py:NAME."""

import importlib.util
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from megatrain.contracts import Batch, Loss, Phase, Task, Term
from megatrain.errors import InputError, suggestion
from megatrain.tasks.lm import LanguageModelling
from megatrain.utils.seeds import derive_seed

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


def import_named(reference: str, flag: str) -> Any:
    """Return the object that FILE.py:NAME means."""
    file, _, name = reference.rpartition(":")
    path = Path(file).expanduser().resolve()
    if path.suffix != ".py" or not path.is_file():
        problem = f"{file} is not a Python file" if file else "that is not built in"
        raise InputError(f"{flag} {reference}: {problem}; give FILE.py:NAME, or see `megatrain pretrain --help`")
    module_name = f"megatrain_user_{derive_seed(str(path), path.stat().st_mtime_ns)}"
    if module_name not in sys.modules:
        spec = importlib.util.spec_from_file_location(module_name, path)
        assert spec and spec.loader
        sys.path.append(str(path.parent))  # so that it can import its neighbours
        sys.modules[module_name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[module_name])
        except Exception as error:
            del sys.modules[module_name]
            raise InputError(
                f"{flag} {reference} failed to import ({type(error).__name__}: {error}); mend it"
            ) from None
    names = vars(sys.modules[module_name])
    if name not in names:
        raise InputError(f"{flag} {reference}: {file} defines no {name}{suggestion(name, names) or '; check the name'}")
    return names[name]
