"""A run's output: the terminal, train.log, metrics.jsonl and TensorBoard. Only the first rank's goes anywhere."""

import json
import math
import sys
import time
from pathlib import Path
from typing import Any, TextIO

from tqdm import tqdm


class Journal:
    """Lines are held back from the run folder until `open`, so that a run that is refused leaves it as it was."""

    def __init__(self, is_first_rank: bool) -> None:
        self._active = is_first_rank
        self._held: list[str] | None = []
        self._log: TextIO | None = None
        self._metrics: TextIO | None = None
        self.summaries: Any = None

    def open(self, folder: Path | None, tensorboard: Path | None, first_iteration: int) -> None:
        held, self._held = self._held or [], None
        if self._active and folder:
            self._log, self._metrics = _append_to(folder / "train.log"), _append_to(folder / "metrics.jsonl")
            self._log.writelines(f"{line}\n" for line in held)
        if self._active and tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            # purge_step hides what an interrupted run wrote past its last checkpoint.
            self.summaries = SummaryWriter(str(tensorboard), purge_step=first_iteration, flush_secs=30)

    def say(self, *lines: str) -> None:
        if not self._active:
            return
        text = "\n".join(lines)
        tqdm.write(text, file=sys.stdout)
        sys.stdout.flush()
        if self._held is not None:
            self._held.append(text)
        if self._log:
            self._log.write(text + "\n")

    def record(self, event: str, **fields: Any) -> None:
        if self._metrics:
            self._metrics.write(json.dumps(finite({"event": event, **fields, "time": round(time.time(), 3)})) + "\n")

    def plot(self, group: str, iteration: int, values: dict[str, float]) -> None:
        if self.summaries:
            for name, value in values.items():
                self.summaries.add_scalar(f"{group}/{name}", value, iteration)

    def close(self) -> None:
        for output in (self._log, self._metrics, self.summaries):
            if output:
                output.close()


def finite(value: Any) -> Any:
    """With null for NaN and infinity, which JSON lacks."""
    if isinstance(value, dict):
        return {name: finite(item) for name, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _append_to(path: Path) -> TextIO:
    with path.open("ab+") as file:
        if file.tell():
            file.seek(-1, 2)
            if file.read() != b"\n":  # a kill cut the last line; don't spoil the next one too
                file.write(b"\n")
    return path.open("a", encoding="utf-8", errors="backslashreplace", buffering=1)
