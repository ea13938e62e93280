"""The rows and sentences of a report, which the terminal and the page each lay out in their own way."""

import math
from collections.abc import Sequence

from megatrain.logs.comparison import Comparison, Parting
from megatrain.logs.dialects import DIALECTS
from megatrain.logs.history import latest_records
from megatrain.logs.nesting import ANYWHERE
from megatrain.logs.report import Report
from megatrain.logs.summary import Summary
from megatrain.utils.wording import counted, duration, figure

Rows = list[list[str]]

_RATES = {
    "tokens_per_second": "{:,.0f} tokens/s",
    "tokens_per_second_per_rank": "{:,.0f} tokens/s a rank",
    "samples_per_second": "{:,.1f} samples/s",
}
_WORK = {"tflops_per_rank": "{:,.3g} TFLOP/s a rank", "mfu": "MFU {:.1%}"}


def title_of(report: Report) -> str:
    return f"{DIALECTS[report.history.dialect]}, {counted(int(report.history.standing.sum()), 'record')}"


def overview(report: Report) -> dict[str, str]:
    summary, memory = report.summary, report.summary.memory_mb
    rates = {name: rate for name, rate in summary.rates.items() if math.isfinite(rate)}
    speeds = [f"{summary.iteration_ms:,.1f} ms an iteration"] * math.isfinite(summary.iteration_ms)
    speeds += [form.format(rates[name]) for name, form in _RATES.items() if name in rates]
    counts = [f"{summary.skipped:,} skipped", f"{summary.nan:,} NaN", counted(summary.restarts, "restart")]
    rows = {
        "progress": _progress(summary),
        "loss": _losses(report),
        "scores": _scores(report),
        "speed": ", ".join(speeds),
        "compute": ", ".join(form.format(rates[name]) for name, form in _WORK.items() if name in rates),
        "memory": f"{memory['allocated']:,.0f} MB allocated, {memory['peak']:,.0f} MB at the peak" if memory else "",
        "events": ", ".join(counts + [counted(summary.rollbacks, "rollback")] * bool(summary.rollbacks)),
        "wall time": _wall_time(summary),
        "warm-up": f"{duration(summary.wall.warm_up)} of compiling and first passes, left out of the speeds and timers"
        * bool(summary.wall.warm_up),
    }
    return {name: text for name, text in rows.items() if text}


def timer_rows(summary: Summary) -> Rows:
    """Nested timers are indented, and their shares in brackets: the others add up to the iteration."""
    rows = [["timer, ms", "mean", "median", "p95", "share"]]
    spread_from = next((n for n, timer in enumerate(summary.timers) if timer.parent == ANYWHERE), len(summary.timers))
    for timer in summary.timers:
        share = figure(timer.share, ".1%")
        times = [figure(time, ",.2f") for time in (timer.mean, timer.median, timer.p95)]
        rows.append(["  " * timer.depth + timer.name, *times, f"({share})" if timer.depth else share])
    rest = [["within the above:", "", "", "", ""]] * (spread_from < len(summary.timers))
    if summary.untimed_share >= 0.0005:
        untimed = summary.untimed_share
        rest.insert(0, ["not timed", figure(untimed * summary.iteration_ms, ",.2f"), "", "", f"{untimed:.1%}"])
    return [*rows[: spread_from + 1], *rest, *rows[spread_from + 1 :]] if summary.timers else []


def compared_timers(comparison: Comparison) -> Rows:
    def cell(time: float, first: float) -> str:
        return figure(time, ",.2f") + (f" ({time / first - 1:+.0%})" if first > 0 and math.isfinite(time) else "")

    rows = [["mean, ms", *_letters(len(comparison.partings) + 1)]]
    for name, (first, *others) in comparison.timers_ms.items():
        rows.append(
            [name + " *" * (name in comparison.moved), figure(first, ",.2f"), *(cell(t, first) for t in others)]
        )
    return rows


def compared_settings(comparison: Comparison) -> Rows:
    def cell(value: object) -> str:
        return " ".join(map(str, value)) if isinstance(value, list) else str(value)

    rows = [[name, *map(cell, values)] for name, values in comparison.settings.items()]
    return [["setting", *_letters(len(comparison.partings) + 1)], *rows] if rows else []


def verdicts(comparison: Comparison) -> list[str]:
    moved = (
        f"Timers that moved (*): {', '.join(comparison.moved)}." if comparison.moved else "No timer moved by a tenth."
    )
    same = ["No setting is known to differ."] * (not comparison.settings)
    return [moved, *same, *map(_parting, _letters(len(comparison.partings) + 1)[1:], comparison.partings)]


def lettered(reports: Sequence[Report]) -> list[tuple[str, Report]]:
    return list(zip(_letters(len(reports)), reports, strict=True))


def _letters(count: int) -> list[str]:
    return [chr(ord("A") + n) if n < 26 else str(n + 1) for n in range(count)]


def _parting(letter: str, parting: Parting) -> str:
    if parting.losses:
        first, other = parting.losses
        return f"The losses of A and {letter} part at iteration {parting.iteration:,}: {first:.6g} and {other:.6g}."
    if parting.compared:
        return f"The losses of A and {letter} agree in all {counted(parting.compared, 'record')} that they share."
    return f"A and {letter} log no loss over the same iterations, so their losses can't be compared."


def _progress(summary: Summary) -> str:
    done, total = summary.iteration, summary.train_iters
    if not total:
        return f"iteration {done:,}"
    left = "complete" if done >= total else f"{duration(summary.seconds_left)} left"
    return f"iteration {done:,} of {total:,} ({100 * done // total}%), {left}"


def _losses(report: Report) -> str:
    parts = [f"{report.summary.loss:.4f}"] * ("loss" in report.history.table)
    if best := report.summary.best_validation:
        parts.append(f"best validation {best[1]:.4f} at iteration {best[0]:,}")
    return ", ".join(parts)


def _scores(report: Report) -> str:
    for last in latest_records(report.history.log.epochs)[-1:]:
        scores = ", ".join(f"{name} {value:.4g}" for name, value in last.get("scores", {}).items())
        return f"{scores} after epoch {last.get('epoch')}"
    return ""


def _wall_time(summary: Summary) -> str:
    wall = summary.wall
    parts = [f"{name} {part / wall.total:.1%}" for name, part in wall.parts.items() if part >= wall.total / 2000 > 0]
    return f"{duration(wall.total)}{'' if wall.has_clock else ' logged'}: {', '.join(parts)}" if parts else ""
