"""Renders the breakdowns of traces as tables, for the terminal and the page, and as JSON and CSV."""

import csv
import json
import re
from collections.abc import Sequence
from dataclasses import asdict, astuple, fields
from typing import TextIO

from megatrain.logs.report import as_text
from megatrain.logs.text import Rows, table, wrapped
from megatrain.logs.traces.breakdown import Breakdown, Difference, Kernel, difference_of, shares_of
from megatrain.utils.files import finite
from megatrain.utils.wording import counted, figure

_MOST_KERNELS = 10
_NAMESPACES = re.compile(r"^void |\(anonymous namespace\)::|at::native::")


def sections_of(breakdowns: Sequence[Breakdown]) -> list[tuple[str, Rows]]:
    """Return titled tables. One or two traces are shown in full, and more have a row each."""
    if len(breakdowns) > 2:
        slowest = min(breakdowns, key=lambda each: each.exposed_communication_share)
        title = f"{slowest.trace}, which waits least for communication"
        return [(f"{len(breakdowns):,} traces", _overview(breakdowns)), (title, _kernel_rows(slowest))]
    sections = []
    for mark, each in zip(["A: ", "B: "] if len(breakdowns) == 2 else [""], breakdowns, strict=True):
        sections += [(mark + _title(each), _share_rows(each)), ("", _kernel_rows(each))]
    if len(breakdowns) == 2:
        difference = difference_of(*breakdowns)
        unit = "an iteration" if difference.is_per_iteration else "the whole of each, whose iterations may differ"
        sections += [(f"From A to B, for {unit}", _part_changes(difference)), ("", _kernel_changes(difference))]
    return sections


def render(breakdowns: Sequence[Breakdown], width: int) -> str:
    blocks = ([*wrapped(title, width), *table(rows, width)] for title, rows in sections_of(breakdowns))
    return "\n\n".join("\n".join(block) for block in blocks)


def write_json(breakdowns: Sequence[Breakdown], output: TextIO) -> None:
    difference = asdict(difference_of(*breakdowns)) if len(breakdowns) == 2 else None
    print(json.dumps(finite({"traces": list(map(asdict, breakdowns)), "difference": difference})), file=output)


def write_csv(breakdowns: Sequence[Breakdown], output: TextIO) -> None:
    """Write a row for each kernel of each trace."""
    writer = csv.writer(output)
    writer.writerow(["trace", "rank", *(each.name for each in fields(Kernel))])
    for each in breakdowns:
        writer.writerows([as_text(each.trace), each.rank, as_text(own.name), *astuple(own)[1:]] for own in each.kernels)


def _title(breakdown: Breakdown) -> str:
    rank = "" if breakdown.rank is None else f"rank {breakdown.rank}"
    iterations = counted(breakdown.iterations, "iteration") if breakdown.iterations else ""
    facts = filter(None, [rank, breakdown.device.upper(), iterations, f"{breakdown.duration_ms:,.1f} ms"])
    return f"{breakdown.trace} ({', '.join(facts)})"


def _share_rows(breakdown: Breakdown) -> Rows:
    shares = shares_of(breakdown)
    rows = [[name, f"{share * breakdown.duration_ms:,.1f}", f"{share:.1%}"] for name, share in shares.items()]
    hidden = ["share of communication that is hidden", "", figure(breakdown.overlap_share, ".1%")]
    return [["time", "ms", "share"], *rows, hidden]


def _overview(breakdowns: Sequence[Breakdown]) -> Rows:
    rows = [["trace", "rank", "ms", "compute", "exposed", "idle", "hidden"]]
    for each in breakdowns:
        shares = [each.computing_share, each.exposed_communication_share, each.idle_share, each.overlap_share]
        rank = "-" if each.rank is None else str(each.rank)
        rows.append([each.trace, rank, f"{each.duration_ms:,.1f}", *(figure(share, ".1%") for share in shares)])
    return rows


def _kernel_rows(breakdown: Breakdown) -> Rows:
    largest = breakdown.kernels[:_MOST_KERNELS]
    rows = [[_short(each.name), f"{each.calls:,}", f"{each.ms:,.2f}", figure(each.share, ".1%")] for each in largest]
    return [["largest kernels", "calls", "ms", "share"], *rows]


def _part_changes(difference: Difference) -> Rows:
    return [["time, ms", "A", "B", "change"], *([name, *_changed(*ms)] for name, ms in difference.parts.items())]


def _kernel_changes(difference: Difference) -> Rows:
    rows = [[_short(each.name), *_changed(*each.ms)] for each in difference.kernels[:_MOST_KERNELS]]
    return [["kernels that changed most, ms", "A", "B", "change"], *rows]


def _changed(before: float, after: float) -> list[str]:
    return [f"{before:,.2f}", f"{after:,.2f}", f"{after - before:+,.2f}"]


def _short(name: str) -> str:
    """Return the beginning of a kernel's C++ signature, without its arguments."""
    return re.sub(r"(?<=\S)\(.*", "", _NAMESPACES.sub("", name))[:100]
