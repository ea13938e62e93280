"""A run's output: the terminal, train.log, metrics.jsonl and the curves. Only the first rank's goes anywhere."""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from tqdm import tqdm

from megatrain.monitor.wandb_mirror import WandbMirror
from megatrain.utils.files import discard_standard_output, finite


class RunLogger:
    """Lines are held back from the run folder until `open`, so that a run that is refused leaves it as it was."""

    def __init__(self, is_first_rank: bool) -> None:
        self._active = is_first_rank
        self._held: list[str] | None = []
        self._log: TextIO | None = None
        self._metrics: TextIO | None = None
        self.summaries: Any = None
        self.mirror: WandbMirror | None = None
        self._unwritable: set[str] = set()

    def open(self, folder: Path | None, tensorboard: Path | None, first_iteration: int) -> None:
        held, self._held = self._held or [], None
        if self._active and folder:
            self._log, self._metrics = _append_to(folder / "train.log"), _append_to(folder / "metrics.jsonl")
            for text in held:
                self.note(text)
        if self._active and tensorboard:
            self.summaries = _summary_writer(str(tensorboard), first_iteration)

    def hide_curves_from(self, iteration: int) -> None:
        if self.summaries:
            with self.writing("TensorBoard's files"):
                self.summaries.close()
                self.summaries = _summary_writer(self.summaries.log_dir, iteration)

    def say(self, *lines: str) -> None:
        if not self._active:
            return
        text = "\n".join(lines)
        with self.writing("standard output"):
            try:
                tqdm.write(text, file=sys.stdout)
                sys.stdout.flush()
            except BrokenPipeError:
                discard_standard_output()
                raise
        self.note(text)

    def note(self, text: str) -> None:
        """For train.log alone."""
        if self._held is not None:
            self._held.append(text)
        if self._log:
            with self.writing(self._log.name):
                self._log.write(text + "\n")

    def record(self, event: str, /, **fields: Any) -> None:
        if self._metrics:
            line = json.dumps(
                finite({"event": event, "iteration": None, **fields} | {"event": event, "time": round(time.time(), 3)})
            )
            with self.writing(self._metrics.name):
                self._metrics.write(line + "\n")

    def plot(self, group: str, iteration: int, values: dict[str, float]) -> None:
        if self.summaries:
            with self.writing("TensorBoard's files"):
                for name, value in values.items():
                    self.summaries.add_scalar(f"{group}/{name}", value, iteration)
        if self.mirror and values:
            with self.writing("Weights & Biases' files"):
                self.mirror.log(iteration, {f"{group}/{name}": value for name, value in values.items()})

    def close(self) -> None:
        if self.mirror:
            self.mirror.close(has_failed=sys.exc_info()[0] is not None)
        for output in filter(None, (self._log, self._metrics, self.summaries)):
            with suppress(OSError):
                output.close()

    @contextmanager
    def writing(self, name: str) -> Iterator[None]:
        """A full disk or a closed pipe costs log lines, but must not keep the run from saving."""
        try:
            yield
        except OSError as error:
            if name not in self._unwritable:
                self._unwritable.add(name)
                with suppress(OSError):
                    print(f"warning: could not write {name}: {error.strerror}", file=sys.stderr)


def _summary_writer(folder: str, first_iteration: int) -> Any:
    from torch.utils.tensorboard import SummaryWriter

    # purge_step hides what was written past the checkpoint that the run goes on from.
    return SummaryWriter(folder, purge_step=first_iteration, flush_secs=30)


def _append_to(path: Path) -> TextIO:
    with path.open("ab+") as file:
        if file.tell():
            file.seek(-1, 2)
            if file.read() != b"\n":  # a kill cut the last line; don't spoil the next one too
                file.write(b"\n")
    return path.open("a", encoding="utf-8", errors="backslashreplace", buffering=1)
