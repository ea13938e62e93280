"""Loads the harness's tasks, and runs them. Every rank does both, and the ranks divide the model's work."""

import io
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

import torch

from megatrain.config.settings import BenchmarkSettings
from megatrain.contracts import Evaluator
from megatrain.data.samples import seed_host_generators
from megatrain.data.tables.framing import Frame
from megatrain.data.tokenizers.kinds import CharTokenizer, Tokenizer
from megatrain.errors import InputError, import_extra, suggestion

_SEED = 1234  # the harness's own default, so that the solved examples are the same as there
_TRIAL_DOCUMENTS = 8


class Benchmarks:
    """The tasks for a model with a context of `length`. A task's settings override the model's own `generation`."""

    def __init__(
        self,
        settings: BenchmarkSettings,
        tokenizer: Tokenizer | None,
        length: int,
        batch_size: int,
        generation: dict[str, Any],
    ) -> None:
        """Load the tasks, and try them with no model, so that they fail now if at all."""
        if tokenizer is None:
            raise InputError("--eval-tasks needs the model's tokenizer; name it with --tokenizer")
        self._settings = settings
        self._frame = Frame(tokenizer, length, None, "padded")
        self._batch_size = batch_size
        self._generation = generation
        self._names = [name for words in settings.eval_tasks for name in words.split(",") if name]
        import_extra("lm_eval", "eval")
        try:
            with _quietly():
                self._tasks = self._load()
                lacks_characters = isinstance(tokenizer, CharTokenizer)  # which any document might hold
                scores, _ = self._run(None, settings.eval_tasks_limit if lacks_characters else _TRIAL_DOCUMENTS)
                self.score_names = list(scores)
        except Exception as error:  # the harness, `datasets` and the tasks' own code raise many kinds
            cause = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}; mend the task"
            raise InputError(f"--eval-tasks {' '.join(self._names)} can't be run: {' '.join(cause.split())}") from None

    def scores(self, context: Evaluator, say: Callable[[str], None]) -> dict[str, float]:
        with _quietly():
            scores, model = self._run(context, self._settings.eval_tasks_limit)
        if model.cut_requests:
            say(
                f"warning: {model.cut_requests:,} of the benchmarks' {model.requests:,} prompts were too long for the "
                f"context of {self._frame.length:,} tokens, and were cut at their start, as the harness cuts them"
            )
        return scores

    @property
    def fingerprint(self) -> str:
        """What a score is measured on, beyond the task that its name gives."""
        return f"limit {self._settings.eval_tasks_limit}, shots {self._settings.num_fewshot}"

    def _load(self) -> Any:
        from lm_eval.tasks import TaskManager

        folder = self._settings.eval_tasks_path and Path(self._settings.eval_tasks_path).expanduser()
        if folder and not folder.is_dir():
            raise InputError(f"--eval-tasks-path {folder} is not a folder; check the path")
        manager = TaskManager(include_path=folder, include_defaults=False)
        if not set(self._names) <= set(manager.all_subtasks):  # indexing the harness's own takes seconds
            manager = TaskManager(include_path=folder)
        for name in self._names:
            if name not in manager.all_tasks:
                way_out = suggestion(name, manager.all_tasks) or "; give the folder of its file with --eval-tasks-path"
                raise InputError(f"no task is named {name}{way_out}")
        loaded = manager.load(self._names)
        for name, task in loaded["tasks"].items():
            if getattr(task, "UNSAFE_CODE", False):
                raise InputError(f"{name} would execute what the model writes; run it on an export, in a sandbox")
            own = task.get_config("num_fewshot")
            asked = self._settings.num_fewshot
            task.set_config("num_fewshot", (own or 0) if asked is None or own == 0 else asked)
        return loaded

    def _run(self, context: Evaluator | None, limit: int | None) -> tuple[dict[str, float], Any]:
        """Return the scores, and the model that was asked."""
        from lm_eval.evaluator import evaluate

        from megatrain.tasks.harness.model import HarnessModel

        for task in self._tasks["tasks"].values():
            task.set_fewshot_seed(_SEED)
        with torch.random.fork_rng([]):
            seed_host_generators(0)
            model = HarnessModel(context, self._frame, self._batch_size, self._generation)
            results = evaluate(model, self._tasks, limit=limit, bootstrap_iters=0, log_samples=False)["results"]
        return {f"{task}/{name}": value for task, own in results.items() for name, value in _named(own).items()}, model


def _named(results: dict[str, Any]) -> dict[str, float]:
    """Name the scores. The harness's keys are `METRIC,FILTER`, and a metric's first filter is left out."""
    scores: dict[str, float] = {}
    for key, value in results.items():
        metric, comma, _ = key.partition(",")
        if comma and not metric.endswith("_stderr") and not isinstance(value, str | None):
            scores[key if metric in scores else metric] = float(value)
    return scores


@contextmanager
def _quietly() -> Iterator[None]:
    """Hide the progress bars and remarks that every rank would print."""
    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()), redirect_stdout(io.StringIO()):
        yield
