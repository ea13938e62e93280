"""Reports as JSON and CSV, written a record at a time."""

import csv
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import islice
from typing import Any, TextIO

from megatrain.logs.comparison import Comparison
from megatrain.logs.history import latest_records
from megatrain.logs.report import Report
from megatrain.utils.files import finite
from megatrain.utils.wording import printable


def write_json(reports: Sequence[Report], comparison: Comparison | None, output: TextIO) -> None:
    """One log's object, or several under `logs` with their `comparison`."""
    output.write('{"logs": [' if comparison else "")
    for number, report in enumerate(reports):
        output.write(", " * (number > 0) + _dumps(_facts(report))[:-1] + ', "iterations": [')
        records, separator = report.history.records(), ""
        while some := list(islice(records, 1000)):
            output.write(separator + json.dumps(some)[1:-1])
            separator = ", "
        output.write("]}")
    output.write(f'], "comparison": {_dumps(asdict(comparison))}}}\n' if comparison else "\n")


def write_csv(reports: Sequence[Report], output: TextIO) -> None:
    """A row for each record, and a column for each of its numbers."""
    names = dict.fromkeys(["log", *(name for report in reports for name in report.history.record_keys())])
    writer = csv.writer(output)
    writer.writerow(map(_as_text, names))
    places = [name.partition(".")[::2] for name in names][1:]
    for report in reports:
        name = _as_text(report.name)
        writer.writerows([name, *_cells(record, places)] for record in report.history.records())


def _cells(record: dict[str, Any], places: list[tuple[str, str]]) -> Iterator[Any]:
    for key, inner in places:
        value = record.get(key)
        yield value.get(inner) if isinstance(value, dict) else None if inner else value


def _as_text(text: str) -> str:
    """A spreadsheet would run a cell that begins as a formula does. Some split cells at a semicolon too."""
    text = printable(text).replace(";", ",")
    return "'" * text.lstrip().startswith(("=", "+", "-", "@")) + text


def _facts(report: Report) -> dict[str, Any]:
    log, summary = report.history.log, asdict(report.summary)
    timers = summary.pop("timers")
    return {
        "log": log.name,
        "dialect": report.history.dialect,
        "summary": summary,
        "timers_ms": {timer["name"]: timer["mean"] for timer in timers},
        "timers": timers,
        "findings": [asdict(finding) for finding in report.findings],
        "validations": [{"event": "validation", **record} for record in latest_records(log.validations)],
        "epochs": [{"event": "epoch", **record} for record in latest_records(log.epochs)],
    }


def _dumps(value: Any) -> str:
    return json.dumps(finite(value))
