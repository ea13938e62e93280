"""Logs with known values, as each trainer prints them."""

import json
import math
from dataclasses import dataclass, field

from megatrain.utils.files import finite

DIALECTS = ["glm", "megatron-lm-v1", "megatron-lm-v2", "megatron-deepspeed", "megatron-lm", "gpt-neox", "deepspeed"]


@dataclass
class Step:
    iteration: int
    loss: float = 3.0
    forward: float = 120.41
    backward: float = 251.08
    optimizer: float = 38.92
    data: float = 2.15
    reduce: float = 10.42
    scale: float = 32768.0
    skipped: int = 0
    memory: float | None = None
    validation: float | None = None
    more: list = field(default_factory=list)

    @property
    def ms(self):
        return round(self.forward + self.backward + self.optimizer + 2.3, 1)


def falling(count, every=10, **changes):
    """A healthy run. Each change is a function of a record's number."""
    return [
        Step((n + 1) * every, **{"loss": 2 + 4 / (1 + n)} | {name: change(n) for name, change in changes.items()})
        for n in range(count)
    ]


def lines_of(dialect, step):
    if dialect == "deepspeed":
        return [*_deepspeed(step), *step.more]
    lines = [_iteration(dialect, step), *_timers(dialect, step)]
    if step.memory:
        when = f"after {step.iteration} iterations"
        when = when if dialect in ("glm", "megatron-lm-v1", "gpt-neox") else f"[Rank 0] ({when})"
        lines.append(f"{when} memory (MB) | allocated: {step.memory} | max allocated: 4210.5 | reserved: 4864.0")
    if step.validation:
        loss, perplexity = f"{step.validation:.6E}", f"{math.exp(step.validation):.6E}"
        line = f" validation loss at iteration {step.iteration} | lm loss value: {loss} | lm loss PPL: {perplexity} | "
        if dialect == "glm":
            line = f" validation loss at iteration {step.iteration} | LM loss: {loss} | LM PPL: {perplexity}"
        if dialect == "gpt-neox":
            line = line.replace("loss at", "results at").replace("lm loss", "lm_loss")
        lines += ["-" * 40, line, "-" * 40]
    return lines + step.more


def log_of(dialect, steps):
    return "".join(line + "\n" for step in steps for line in lines_of(dialect, step))


def _iteration(dialect, step):
    count, time = f"iteration {step.iteration:8d}/{5000:8d}", f"elapsed time per iteration (ms): {step.ms:.1f}"
    rate, loss, scale = "learning rate: 1.500E-04", f"lm loss: {step.loss:.6E}", f"loss scale: {step.scale:.1f}"
    samples, size = f"consumed samples: {64 * step.iteration:12d}", "global batch size:    64"
    skips = f"number of skipped iterations: {step.skipped:3d} | number of nan iterations:   0"
    seconds = step.iteration * step.ms / 1000
    fields = {
        "glm": [count, time, *(each.replace(":", "") for each in (rate, loss, scale))],
        "megatron-lm-v1": [count, time, rate, loss, scale],
        "megatron-lm-v2": [count, samples, time, rate, size, loss, scale, "grad norm: 1.372", skips],
        "megatron-deepspeed": [
            *(count, samples, f"consumed tokens: {65536 * step.iteration:12d}", time, rate, size, loss, scale),
            *("grad norm: 1.372", "actual seqlen:  1024", skips, "samples per second: 155.076"),
            *("tokens per gpu per second (tgs): 39699.540", "TFLOPs: 33.85"),
        ],
        "megatron-lm": [
            f"[2026-03-02 {seconds // 3600 % 24:02.0f}:{seconds // 60 % 60:02.0f}:{seconds % 60:09.6f}] {count}",
            *(samples, time, "throughput per GPU (TFLOP/s/GPU): 33.9", "learning rate: 1.500000E-04", size, loss),
            *(scale, "grad norm: 1.372", skips),
        ],
        "gpt-neox": [
            *("samples/sec: 155.076", count, time, rate, "approx flops per GPU: 339.0GFLOPS", "MFU: 41.20%"),
            *("HFU: 52.75%", loss.replace("lm loss", "lm_loss"), scale, skips),
        ],
    }
    return " " + " | ".join(fields[dialect]) + " |"


def timers_of(dialect, step):
    forward, backward, optimizer, data, reduce = step.forward, step.backward, step.optimizer, step.data, step.reduce
    glm = {"forward": forward, "backward": backward, "optimizer": optimizer, "batch generator": data}
    inner = round(backward - reduce, 2)
    v2 = {"forward-compute": forward, "backward-compute": inner, "optimizer": optimizer, "batch-generator": data}
    both = {"forward-backward": round(forward + inner, 2), **v2}
    return {
        "glm": glm | {"data loader": 0.87},
        "megatron-lm-v1": glm | {"allreduce": reduce},
        "megatron-lm-v2": v2 | {"backward-params-all-reduce": reduce},
        "megatron-deepspeed": both | {"grads-all-reduce": reduce},
        "megatron-lm": both | {"optimizer-inner-step": 1.5, "grads-reduce-scatter": reduce},
        "gpt-neox": glm | {"backward-backward": inner, "backward-allreduce": reduce},
        "deepspeed": {"fwd": forward, "bwd": backward, "bwd_inner": inner, "bwd_allreduce": reduce, "step": optimizer},
    }[dialect]


def _timers(dialect, step):
    timers = timers_of(dialect, step).items()
    if dialect == "megatron-deepspeed":
        rows = [f"    {name + ' ':.<48}: ({0.99 * time:.2f}, {time:.2f})" for name, time in timers]
        return ["(min, max) time across ranks (ms):", *rows]
    if dialect == "megatron-lm":
        return ["max time across ranks (ms):", *(f"    {name + ' ':.<48}: {time:.2f}" for name, time in timers)]
    return [" | ".join(["time (ms)", *(f"{name}: {time:.2f}" for name, time in timers)])]


def _deepspeed(step):
    prefix, (timers,) = "[2026-03-02 09:15:42,123] [INFO] [logging.py:96:log_dist] ", _timers("deepspeed", step)
    return [
        f"{prefix}[Rank 0] step={step.iteration}, skipped={step.skipped}, lr=[0.00015], mom=[(0.9, 0.95)]",
        f"[Rank 0] {timers.replace(':', '_microstep:')}",
        f"[Rank 0] {timers}",
        f"{prefix}epoch=0/micro_step={4 * step.iteration}/global_step={step.iteration}, "
        "RunningAvgSamplesPerSec=154.8213, CurrSamplesPerSec=155.0763, MemAllocated=1.5GB, MaxMemAllocated=4.11GB",
    ]


def write_run(folder, losses, every=10, more=(), config=None, **settings):
    """Write a run's folder. A loss may be a whole record, and `more` records follow those."""
    folder.mkdir(exist_ok=True)
    usual = {"event": "train", "iteration_ms": 5, "time": 1}
    records = [
        usual | (loss if isinstance(loss, dict) else {"iteration": every * number, "loss": loss})
        for number, loss in enumerate(losses, 1)
    ]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(finite(each)) + "\n" for each in [*records, *more]))
    if settings:
        (folder / "config.json").write_text(json.dumps({"settings": settings, "ranks": 1, **(config or {})}))
    return folder
