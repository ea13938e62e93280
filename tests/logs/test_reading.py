import bz2
import gzip
import json
import lzma
import subprocess
import sys
import zlib
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatrain.commands.main import main
from megatrain.logs.log import ColumnStore, Log
from megatrain.logs.parsing import Parser
from megatrain.logs.report import Report
from megatrain.logs.source import Source
from megatrain.logs.text import render
from tests.helpers import ROOT, command, records
from tests.logs.writers import DIALECTS, Step, falling, lines_of, log_of, timers_of

PREFIXES = ["", "node-07: ", "[rank3]: ", " 12: ", "[default0]:", "\x1b[32m10.0.0.7:\x1b[0m ", "[1,0]<stdout>:"]
NOISE = [
    b"",
    b"UserWarning: iteration over a 0-d tensor... time (ms) is unknown",
    b"\xff\xfe\x80 caf\xe9 \x00",
    b" 40%|\xe2\x96\x88\xe2\x96\x88      | 4/10 [00:01<00:02,  2.5it/s]\r 50%|## | 5/10 [00:02<00:02]",
    b"[2026-03-02 09:15:42,123] [INFO] [checkpointing.py:529:forward] Activation Checkpointing Information",
    b'  File "train.py", line 3, in step: (1, 2)',
    b"time (ms) | model-and-optimizer-setup: 4000.00 | train/valid/test-data-iterators-setup: 900.00",
]
TIMES = st.integers(1, 10**7).map(lambda hundredths: hundredths / 100)
STEPS = st.lists(st.tuples(st.integers(1, 500), st.floats(0, 99).map(lambda x: float(f"{x:.6E}")), TIMES), min_size=1)


def read(tmp_path, content, *words):
    path = tmp_path / "a.log"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return command("logs", path, *words)


def parsed(*chunks):
    parser = Parser(log := Log("log"))
    for chunk in chunks:
        parser.feed(chunk)
    parser.finish()
    return closing(log)


def records_in(*chunks):
    with parsed(*chunks) as log:
        return list(Report.of(log).history.records()) if log.train or log.steps else []


def noisy(text, prefix="node-07: ", ending=b"\r\n", noise=NOISE):
    lines = [f"{prefix}{line}\x1b[0m".encode() for line in text.splitlines()]
    return b"".join(noise[n % len(noise)] + b"\r" + line + ending for n, line in enumerate(lines))


@pytest.mark.parametrize("dialect", DIALECTS)
def test_each_dialect_is_read_through_noise_a_restart_and_a_cut_line(tmp_path, dialect):
    steps = falling(6, forward=lambda n: 100.25 + n, validation=lambda n: 5 - n if n % 2 else None)
    steps[0].memory, steps[2].loss = 1536.25, float("nan")
    undone = [Step(40, loss=9, forward=150, validation=0.5), Step(50, loss=9, forward=150)]
    cut = lines_of(dialect, Step(70))[0][:-30].encode()
    found = read(tmp_path, gzip.compress(noisy(log_of(dialect, steps[:3] + undone + steps[3:])) + cut))

    assert (found["dialect"], found["summary"]["restarts"]) == (dialect, 1)
    assert [each["iteration"] for each in found["iterations"]] == [10, 20, 30, 40, 50, 60]
    assert [each["timers_ms"] for each in found["iterations"]] == [timers_of(dialect, step) for step in steps]
    assert found["timers_ms"] == pytest.approx(timers_of(dialect, Step(0, forward=102.75)))
    assert {each["lr"] for each in found["iterations"]} == {1.5e-4}
    assert sum(timer["share"] for timer in found["timers"] if timer["parent"] is None) == pytest.approx(1, abs=0.01)
    if dialect == "deepspeed":
        assert found["summary"]["memory_mb"] == {"allocated": 1536, "peak": pytest.approx(4208.64)}
        return
    assert [each["loss"] for each in found["iterations"]] == pytest.approx([6, 4, None, 3, 2.8, 2.666667])
    assert [each["iteration_ms"] for each in found["iterations"]] == [step.ms for step in steps]
    assert [(each["iteration"], each["loss"]) for each in found["validations"]] == [(20, 4), (40, 2), (60, 0)][:2]
    assert found["summary"]["memory_mb"] == {"allocated": 1536.25, "peak": 4210.5}
    assert found["summary"]["seconds_left"] == pytest.approx(4940 * 0.39505, rel=1e-3)
    assert found["summary"]["wall"]["repeated"] == pytest.approx(20 * 0.4423)


def test_units_become_those_of_metrics_jsonl(tmp_path):
    (record,) = read(tmp_path, log_of("gpt-neox", [Step(10, skipped=3)]))["iterations"]
    wanted = {"tflops_per_rank": 0.339, "mfu": 0.412, "samples_per_second": 155.076, "skipped": 3, "loss_scale": 32768}
    assert {name: record[name] for name in wanted} == pytest.approx(wanted)


@given(st.sampled_from(DIALECTS), STEPS, st.sampled_from(PREFIXES), st.permutations(NOISE), st.integers(1, 999))
def test_any_values_are_read_back_under_any_noise_however_the_bytes_arrive(dialect, values, prefix, noise, size):
    ends = np.cumsum([gap for gap, _, _ in values]).tolist()
    steps = [Step(end, loss, forward) for end, (_, loss, forward) in zip(ends, values, strict=True)]
    content = noisy(log_of(dialect, steps), prefix, b"\n", noise)
    found = records_in(*(content[start : start + size] for start in range(0, len(content), size)))
    assert [(each["iteration"], each["timers_ms"]) for each in found] == [
        (step.iteration, timers_of(dialect, step)) for step in steps
    ]
    assert dialect == "deepspeed" or [each["loss"] for each in found] == [step.loss for step in steps]


@given(st.sampled_from(DIALECTS), st.floats(0.01, 1))
def test_a_log_cut_anywhere_gives_no_wrong_number(dialect, share):
    content = log_of(dialect, falling(2)).encode()
    whole, found = records_in(content), records_in(content[: round(len(content) * share)])
    for ours, theirs in zip(found, whole, strict=False):
        assert ours.pop("timers_ms", {}).items() <= theirs["timers_ms"].items()
        assert all(value in (None, theirs[key]) for key, value in ours.items() if not key.startswith("timers"))


@given(st.lists(st.integers(1, 12), min_size=1))
def test_what_stands_is_what_replaying_the_restarts_leaves(iterations):
    standing = {}
    for number, iteration in enumerate(iterations):
        standing = {each: loss for each, loss in standing.items() if each < iteration} | {iteration: number}
    found = records_in(log_of("glm", [Step(each, number) for number, each in enumerate(iterations)]).encode())
    assert {each["iteration"]: each["loss"] for each in found} == standing


@given(st.sampled_from([*DIALECTS, "records"]), st.data())
def test_no_damage_is_fatal(dialect, data):
    stored = (ROOT / "tests/stored/v1/run/metrics.jsonl").read_text()
    content = bytearray((stored if dialect == "records" else log_of(dialect, falling(9, memory=float))).encode())
    damage = (
        st.sampled_from([b"nan", b"inf", b"-", b"9" * 400, b"e999", b"|", b"\n", b"0", b'"', b"null"]) | st.binary()
    )
    for place, length, new in data.draw(st.lists(st.tuples(st.integers(0, len(content)), st.integers(0, 9), damage))):
        content[place : place + length] = new
    with parsed(bytes(content)) as log, np.errstate(all="ignore"):
        if log.train or log.steps:
            report = Report.of(log)
            assert json.dumps(list(report.history.records()), allow_nan=False)
            assert max(map(len, render([report], None, 80).splitlines())) <= 80


@given(st.lists(st.dictionaries(st.sampled_from("abc"), st.floats(-9, 9), min_size=1)), st.integers(0, 9))
def test_a_table_reads_the_same_from_disk(rows, start):
    with pytest.MonkeyPatch.context() as patch, closing(ColumnStore()) as stored:
        patch.setattr("megatrain.logs.log._ROWS_IN_A_PAGE", 3)
        for row in rows:
            stored.add(**row)
        for name in "abc":
            np.testing.assert_equal(stored.column(name, start), [row.get(name, np.nan) for row in rows[start:]])


def test_glms_finetuning_prints_its_timers_first(tmp_path):
    timers = "time (ms) | forward: {}.00 | backward: 9.00 | allreduce: 1.00 | optimizer: 2.00 | batch generator: 0.50"
    lines = [line for n in (1, 2) for line in (timers.format(n), lines_of("glm", Step(n))[0])]
    found = read(tmp_path, "\n".join([*lines, " >> |epoch: 2| overall: total = 250 accuracy = 71.2000\n"]))
    assert [each["timers_ms"]["forward"] for each in found["iterations"]] == [1, 2]
    assert found["epochs"][0]["scores"] == {"total": 250, "accuracy": 71.2}


def test_deepspeeds_lines_give_timers_to_a_trainer_that_has_none(tmp_path):
    lines = []
    for n in range(1, 5):
        lines += lines_of("deepspeed", Step(n, forward=10 * n))
        lines += lines_of("megatron-deepspeed", Step(n))[:1] * (n % 2 == 0)
    found = read(tmp_path, "\n".join(lines) + "\n")
    assert found["dialect"] == "megatron-deepspeed"
    assert [each["timers_ms"]["fwd"] for each in found["iterations"]] == [15, 35]


def test_older_deepspeeds_steps_are_counted_between_its_reports(tmp_path):
    line = "[INFO] rank=0 time (ms) | forward: 1.00 | backward: 2.00 | backward_inner: 1.50 | step: 4.00\n"
    found = read(tmp_path, line * 2 + "[Rank 0] step=3, skipped=1, lr=[1e-05, 1e-05], mom=[0.9]\n" + line * 2)
    assert [(each["iteration"], each["iteration_ms"]) for each in found["iterations"]] == [(n, 7) for n in range(1, 5)]
    assert (found["dialect"], found["summary"]["skipped"]) == ("deepspeed", 1)


def test_a_line_that_two_ranks_print_is_no_restart(tmp_path):
    found = read(tmp_path, log_of("glm", [Step(1), Step(1), Step(2)]).encode("utf-16"))
    assert (len(found["iterations"]), found["summary"]["restarts"]) == (2, 0)


@pytest.mark.parametrize("packing", [bz2, gzip, lzma])
def test_a_compressed_log_reads_as_its_text_does(tmp_path, packing):
    text = log_of("glm", falling(3))
    assert read(tmp_path, packing.compress(text.encode("utf-16"))) == read(tmp_path, text)


@pytest.mark.parametrize("nuls", [1, 4, 100, 1000])
def test_a_log_that_was_emptied_under_its_writer_begins_with_nuls(tmp_path, nuls):
    assert len(read(tmp_path, "\0" * nuls + "\n" + log_of("glm", falling(3)))["iterations"]) == 3


def test_a_growing_archive_gives_each_line_once_it_is_flushed(tmp_path):
    path, packer = tmp_path / "a.log.gz", zlib.compressobj(wbits=31)
    with path.open("wb", buffering=0) as file, closing(Source(str(path))) as source:
        for number, step in enumerate(falling(4), 1):
            file.write(packer.compress(log_of("glm", [step]).encode()) + packer.flush(zlib.Z_SYNC_FLUSH))
            assert (source.read_on(), source.read_on(), len(source.log.train)) == (True, False, number)


def test_a_released_run_reads_alike_from_its_records_and_its_text():
    run = ROOT / "tests/stored/v1/run"
    stored, text = command("logs", run), command("logs", run / "train.log")
    assert stored["iterations"] == records(run, "train")
    assert stored["dialect"] == text["dialect"] == "megatrain"
    assert text["timers_ms"] == pytest.approx(stored["timers_ms"], abs=0.01)
    for key in ("iterations", "validations"):
        assert [each["loss"] for each in text[key]] == pytest.approx([each["loss"] for each in stored[key]])


def test_standard_input_is_read_without_torch():
    script = "from megatrain.commands.main import main; main(['logs', '--json']); import sys; print(*sys.modules)"
    cut = gzip.compress(log_of("glm", falling(300)).encode())[:-20]
    done = subprocess.run([sys.executable, "-c", script], input=cut, capture_output=True, check=True)
    report, modules = done.stdout.splitlines()
    assert len(json.loads(report)["iterations"]) > 280
    assert not {b"torch", b"matplotlib"} & set(modules.split())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "looked for the train records of metrics.jsonl, for lines with `iteration N/M"),
        (b"\n".join(NOISE), "has no training lines"),
        (b"\x1f\x8b" + b"x" * 30, "give a run folder or an undamaged log file"),
        (None, "No such file"),
    ],
)
def test_what_is_no_log_exits_2(tmp_path, capsys, content, message):
    if content is not None:
        (tmp_path / "a.log").write_bytes(content)
    assert main(["logs", str(tmp_path / "a.log")]) == 2
    assert message in capsys.readouterr().err
