"""Writes a run's output: the terminal, train.log, metrics.jsonl, TensorBoard and Weights & Biases.

The log lines are in the dialect of Megatron-DeepSpeed, and are made from the records of metrics.jsonl.
"""

import json
import math
import secrets
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from tqdm import tqdm

from megatrain.config.settings import ReportSettings
from megatrain.errors import InputError, redacted
from megatrain.utils.files import discard_standard_output, finite, write_atomically, writing_to

Record = Mapping[str, Any]


def iteration_line(record: Record, train_iters: int) -> str:
    fields = [
        f"iteration {record['iteration']:8d}/{train_iters:8d}",
        f"consumed samples: {record['consumed_samples']:12d}",
        f"consumed tokens: {record['consumed_tokens']:12d}" if record["consumed_tokens"] else "",
        f"elapsed time per iteration (ms): {record['iteration_ms']:.1f}",
        f"learning rate: {record['lr']:.3E}",
        f"global batch size: {record['global_batch_size']:5d}",
        f"lm loss: {record['loss']:.6E}",
        f"loss scale: {record['loss_scale']:.1f}",
        f"grad norm: {record['grad_norm']:.3f}",
        f"number of skipped iterations: {record['skipped']:3d}",
        f"number of nan iterations: {record['nan']:3d}",
        f"samples per second: {record['samples_per_second']:.3f}",
        f"tokens per second: {record['tokens_per_second']:.1f}" if "tokens_per_second" in record else "",
        f"TFLOPs: {_rate(record['tflops_per_rank'])}" if "tflops_per_rank" in record else "",
        f"MFU: {record['mfu']:.2%}" if "mfu" in record else "",
    ]
    return " " + " | ".join(filter(None, fields)) + " |"


def _rate(tflops: float) -> str:
    return f"{tflops:.2f}" if tflops >= 1 else f"{tflops:.4f}"


def timer_lines(record: Record, ranks: int) -> list[str]:
    lines = [" | ".join(["time (ms)", *(f"{name}: {mean:.2f}" for name, mean in record["timers_ms"].items())])]
    if ranks > 1:
        lines.append("(min, max) time across ranks (ms):")
        for name, least in record["timers_min_ms"].items():
            lines.append(f"    {name + ' ':.<48}: ({least:.2f}, {record['timers_max_ms'][name]:.2f})")
    if "slowest_rank" in record:
        lines.append(f"    slowest rank: {record['slowest_rank']}")
    return lines


def detail_lines(record: Record) -> list[str]:
    groups = {f"phase {name}": numbers for name, numbers in record.get("phases", {}).items()}
    groups |= {key: record[key] for key in ("losses", "metrics") if key in record}
    return [*(named_line(title, numbers) for title, numbers in groups.items()), *_expert_lines(record)]


def named_line(title: str, numbers: Mapping[str, float]) -> str:
    return " | ".join([f"    {title}", *(f"{name}: {value:.6g}" for name, value in numbers.items())])


def _expert_lines(record: Record) -> list[str]:
    if "expert_load" not in record:
        return []
    lines = [f"experts | balancing loss: {record['balancing_loss']:.4f} | dropped: {record['dropped_share']:.2%}"]
    for layer, shares in enumerate(record["expert_load"]):
        lines.append(f"    expert load (%) in mixture {layer:<3}" + "".join(f"{100 * share:6.1f}" for share in shares))
    return lines


def memory_line(rank: int, iteration: int, readings: Mapping[str, float]) -> str:
    fields = (f"{name.replace('_', ' ')}: {size}" for name, size in readings.items())
    return " | ".join([f"[Rank {rank}] (after {iteration} iterations) memory (MB)", *fields])


def validation_lines(when: str, loss: float) -> list[str]:
    perplexity = math.exp(min(loss, 20))
    line = f" validation loss at {when} | lm loss value: {loss:.6E} | lm loss PPL: {perplexity:.6E} | "
    return ["-" * len(line), line, "-" * len(line)]


def scores_line(when: str, scores: Mapping[str, float]) -> str:
    """Return the line of validation scores. It is like GLM's, but accuracies are fractions."""
    shown = " ".join(f"{name} = {value:.4f}" for name, value in scores.items())
    return f" >> |{when}| overall: {shown or 'no labels'}"


class WandbMirror:
    """Logs to Weights & Biases, in the same run after a resume. The x-axis is `iteration`, which rollbacks repeat."""

    def __init__(self, settings: ReportSettings, config: dict[str, Any], run_folder: Path | None) -> None:
        import wandb

        folder = Path(settings.wandb_save_dir or run_folder or ".").expanduser()
        with writing_to(folder / "wandb", "--wandb-save-dir"):
            identity = _identity(run_folder)
        try:
            self._run = wandb.init(
                project=settings.wandb_project,
                entity=settings.wandb_entity,
                name=settings.wandb_exp_name or (run_folder.resolve().name if run_folder else None),
                id=identity,
                resume="allow",
                dir=folder,
                config=config,
                settings=wandb.Settings(console="off"),
            )
        except (wandb.Error, ValueError) as error:
            raise InputError(
                f"Weights & Biases did not start ({' '.join(str(error).split())}); run `wandb login`, set "
                "WANDB_MODE=offline, or leave out --wandb-project"
            ) from None
        self._run.define_metric("*", step_metric="iteration")

    def log(self, iteration: int, values: dict[str, float]) -> None:
        self._run.log({"iteration": iteration, **values})

    def close(self, has_failed: bool) -> None:
        self._run.finish(exit_code=int(has_failed))


def _identity(run_folder: Path | None) -> str:
    if run_folder is None:
        return secrets.token_hex(8)
    if not (path := run_folder / "wandb-id.txt").exists():
        write_atomically(path, secrets.token_hex(8))
    return path.read_text(errors="replace").strip()


class RunLogger:
    """The first rank's logger. It buffers lines until `open`, so that a refused run leaves its folder unchanged."""

    def __init__(self, is_first_rank: bool) -> None:
        self._active = is_first_rank
        self._held: list[str] | None = []
        self._log: TextIO | None = None
        self._metrics: TextIO | None = None
        self.summaries: Any = None
        self.mirror: WandbMirror | None = None
        self._unwritable: set[str] = set()

    def open(self, folder: Path | None, tensorboard: Path | None, first_iteration: int) -> None:
        held = self._held or []
        self._held = None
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
        text = redacted("\n".join(lines))
        with self.writing("standard output"):
            try:
                tqdm.write(text, file=sys.stdout)
                sys.stdout.flush()
            except BrokenPipeError:
                discard_standard_output()
                raise
        self.note(text)

    def note(self, text: str) -> None:
        """Write a line to train.log, and not to the terminal."""
        if self._held is not None:
            self._held.append(text)
        if self._log:
            with self.writing(self._log.name):
                self._log.write(redacted(text) + "\n")

    def record(self, event: str, /, **fields: Any) -> None:
        if self._metrics:
            record = {"event": event, "iteration": None, **fields} | {"event": event, "time": round(time.time(), 3)}
            line = json.dumps(finite(record))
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
        """Turn a write error into a warning. A full disk or a closed pipe must not keep the run from saving."""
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
