"""The text of the log, in the dialect of Megatron-DeepSpeed, made from the records of metrics.jsonl."""

import math
from collections.abc import Mapping
from typing import Any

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
    """As GLM's, but accuracies are fractions."""
    return f" >> |{when}| overall: " + (
        " ".join(f"{name} = {value:.4f}" for name, value in scores.items()) or "no labels"
    )
