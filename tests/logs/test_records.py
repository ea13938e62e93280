import json
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatrain.logs import records
from megatrain.logs.log import Log
from megatrain.logs.parsing import Parser

NUMBERS = st.floats(allow_nan=False, allow_infinity=False) | st.integers(-(2**70), 2**70) | st.none()
TIMERS = st.dictionaries(st.sampled_from(["forward", "data loader", "my.own"]), st.floats(0, 1e6))
TRAIN = st.fixed_dictionaries({"loss": NUMBERS}, optional={"lr": NUMBERS, "timers_ms": TIMERS})
RECORDS = {
    "train": TRAIN,
    "memory": st.fixed_dictionaries({"allocated_mb": NUMBERS}),
    "validation": st.fixed_dictionaries({"loss": NUMBERS, "duration_ms": NUMBERS}),
    "resume": st.just({}),
    "end": st.just({}),
}
EVENTS = st.sampled_from(["train"] * 12 + ["memory"] * 3 + list(RECORDS))
LINES = st.lists(
    EVENTS.flatmap(lambda event: RECORDS[event].map(lambda fields: (event, fields))), min_size=20, max_size=60
).map(lambda events: [line_of(event, number, **fields) for number, (event, fields) in enumerate(events)])
DAMAGE = st.sampled_from([b"\n", b"}", b"NaN", b"9" * 400, b'"', b"null", b"[" * 9000, b"\xff", b', "loss": 1', b"\0"])


def line_of(event, iteration, **fields):
    return json.dumps({"event": event, "iteration": iteration, **fields}).encode() + b"\n"


def contents(content, chunk, fewest_in_bulk):
    with pytest.MonkeyPatch.context() as patch, closing(Log("log")) as log:
        patch.setattr(records, "_FEWEST_IN_BULK", fewest_in_bulk)
        patch.setattr("megatrain.logs.log._ROWS_IN_A_PAGE", 4)
        parser = Parser(log)
        for start in range(0, len(content), chunk):
            parser.feed(content[start : start + chunk])
        parser.finish()
        tables = [log.train, log.memory, log.validations, log.pauses]
        return [[(name, table.column(name)) for name in table.columns()] for table in tables], log.starts, log.ended_at


@given(LINES, st.integers(100, 900), st.lists(st.tuples(st.floats(0, 1), st.integers(0, 9), DAMAGE), max_size=2))
def test_records_read_in_bulk_as_they_do_one_by_one(lines, chunk, damage):
    content = bytearray(b"".join(lines))
    for share, length, new in damage:
        place = int(share * len(content))
        content[place : place + length] = new
    np.testing.assert_equal(contents(bytes(content), chunk, 1), contents(bytes(content), chunk, 10**9))


def test_only_the_chunks_with_a_new_key_or_a_start_are_read_one_by_one(monkeypatch):
    singly = []
    monkeypatch.setattr("megatrain.logs.parsing.add_record", lambda *a: singly.append(records.add_record(*a)))
    with closing(Log("log")) as log:
        parser = Parser(log)
        for first in range(0, 3000, 300):
            timers = {"forward": 2.0} | ({"saving": 3.0} if first >= 900 else {})
            lines = [line_of("train", n, loss=n / 7, timers_ms=timers) for n in range(first, first + 300)]
            parser.feed(b"".join([*lines, line_of("resume" if first == 1800 else "validation", first)]))
        assert len(singly) == 3 * 301
        np.testing.assert_equal(log.train.column("loss"), np.arange(3000) / 7)
        np.testing.assert_equal(log.train.column("timers_ms.saving"), [np.nan] * 900 + [3.0] * 2100)
        assert [start.row for start in log.starts] == [2100]
        assert len(log.validations) == 9
