"""Reports as plain text of a given width."""

import textwrap
from collections.abc import Iterator, Sequence

import numpy as np

from megatrain.logs import sections
from megatrain.logs.comparison import Comparison
from megatrain.logs.report import Curve, Report
from megatrain.utils.wording import duration, printable

_CHART_ROWS = 8


def render(reports: Sequence[Report], comparison: Comparison | None, width: int) -> str:
    blocks = []
    for letter, report in sections.lettered(reports):
        heading = f"{letter}: " * bool(comparison) + f"{report.name} ({sections.title_of(report)})"
        facts = (_wrapped(text, width, f"  {name:<10} ") for name, text in sections.overview(report).items())
        blocks.append([*_wrapped(heading, width), *(line for lines in facts for line in lines)])
        if not comparison:
            blocks.append(list(_chart(report.curve("loss", 1000), width)))
            blocks.append(_table(sections.timer_rows(report.summary), width) or ["  This log has no timers."])
        blocks.append(list(_findings(report, width)))
    if comparison:
        blocks += [_table(rows(comparison), width) for rows in (sections.compared_timers, sections.compared_settings)]
        blocks.append([line for verdict in sections.verdicts(comparison) for line in _wrapped(verdict, width)])
    return "\n\n".join("\n".join(block) for block in blocks if block)


def _wrapped(text: str, width: int, lead: str = "") -> list[str]:
    indents = {"initial_indent": lead, "subsequent_indent": " " * len(lead)}
    return textwrap.wrap(printable(text), width, break_on_hyphens=False, **indents)  # type: ignore[arg-type]


def _findings(report: Report, width: int) -> Iterator[str]:
    if not report.findings:
        yield "  No findings."
    for number, finding in enumerate(report.findings, 1):
        cost = f": {duration(finding.seconds_lost)} lost" * (finding.seconds_lost >= 0.05)
        yield from _wrapped(finding.title + cost, width, f"{number:>3}. ")
        for text in (finding.evidence, finding.advice):
            yield from _wrapped(text, width, " " * 5)


def _table(rows: sections.Rows, width: int) -> list[str]:
    """The widest columns are cut until it fits."""
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    while widths and sum(widths) + 2 * len(widths) > width and max(widths) > 8:
        widths[widths.index(max(widths))] -= 1

    def fitted(cell: str, column: int) -> str:
        room = widths[column]
        if len(cell) > room:
            head = (room - 2) // 3
            cell = f"{cell[:head]}..{cell[head + 2 - room :]}"
        return cell.rjust(room) if column else cell.ljust(room)

    return ["".join(f"  {fitted(cell, column)}" for column, cell in enumerate(row)).rstrip() for row in rows]


def _chart(curve: Curve, width: int) -> Iterator[str]:
    iterations, losses = curve
    if len(losses) < 2:
        return
    low, high, columns = losses.min(), losses.max(), width - 13
    across = np.linspace(iterations[0], iterations[-1], columns)
    xs = np.append(np.arange(columns), np.interp(iterations, across, np.arange(columns)).round().astype(int))
    heights = np.interp(np.append(np.interp(across, iterations, losses), losses), [low, high], [0, 3 * _CHART_ROWS - 1])
    grid = [[" "] * columns for _ in range(_CHART_ROWS)]
    for x, height in sorted(zip(xs, heights.round().astype(int), strict=True)):
        grid[-1 - height // 3][x] = "_-'"[height % 3]
    labels = {0: f"{high:.4g}", _CHART_ROWS // 2 - 1: "loss", _CHART_ROWS - 1: f"{low:.4g}"}
    for number, row in enumerate(grid):
        yield f"{labels.get(number, ''):>10} |{''.join(row)}".rstrip()
    first = f"{iterations[0]:,.0f}"
    yield f"{'':>12}{first}{iterations[-1]:>{max(1, columns - len(first))},.0f}"
