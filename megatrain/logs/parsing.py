"""Reads a run folder, a log file or standard input incrementally, and parses it into a `Log`."""

import codecs
import json
import math
import os
import re
import select
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import datetime
from operator import itemgetter, mul
from pathlib import Path
from typing import Any, BinaryIO

from megatrain.errors import InputError
from megatrain.logs.dialects import DIALECTS, LONGEST_LINE, TO_SHAPE, Kind, Reading, read_shape
from megatrain.logs.log import Keys, Log, Start

_ESCAPES = re.compile(rb"\x1b\[[0-9;?]*[A-Za-z]")
_MOST_SHAPES = 50_000
_MOST_SHAPE_BYTES = 2**25
_NUMBERS = (float, int)

_CHUNK = 2**20
_IN_A_RUN = ["metrics.jsonl", "metrics.jsonl.gz", "train.log", "train.log.gz"]
_GZIP_WINDOW = 31
_OTHER_ARCHIVES = {b"\x28\xb5\x2f\xfd": "zstdcat", b"\xfd7zXZ": "xzcat", b"BZh": "bzcat", b"PK\x03\x04": "unzip -p"}


class _Rule:
    """Takes the numbers out of any line of one shape."""

    __slots__ = ("apply", "dialect", "keys", "pick", "scales", "stamp")

    def __init__(self, reading: Reading, apply: "Callable[[_Rule, bytes], None]") -> None:
        fields = reading.fields
        self.apply, self.dialect, self.stamp = apply, reading.dialect, reading.stamp
        self.keys: Keys = tuple(field.key for field in fields)
        self.scales = [field.scale for field in fields] if any(field.scale != 1 for field in fields) else None
        places = [field.place for field in fields]
        self.pick = itemgetter(*places) if len(places) > 1 else lambda line: (line[places[0]],)

    def values(self, line: bytes) -> list[float]:
        numbers = map(float, self.pick(line))
        return list(map(mul, numbers, self.scales) if self.scales else numbers)


class Parser:
    def __init__(self, log: Log) -> None:
        self._log, self._rest = log, b""
        self._rules: dict[bytes, _Rule | None] = {}
        self._shape_bytes = 0
        self._early_timers: tuple[Keys, list[float]] | None = None
        self._takes_timers = False  # whether the last row's iteration line is the latest that was read
        self._appliers = {
            Kind.ITERATION: self._iteration,
            Kind.TIMERS: self._timers,
            Kind.MEMORY: self._memory,
            Kind.VALIDATION: self._validation,
            Kind.SCORES: self._scores,
            Kind.PAUSE: self._pause,
            Kind.RESUME: self._resume,
            Kind.SETTING: self._setting,
            Kind.STEP: self._step,
            Kind.STEP_TIMERS: self._step_timers,
        }

    def feed(self, content: bytes) -> None:
        content = (self._rest + content).replace(b"\r", b"\n")
        whole, _, rest = content.rpartition(b"\n")
        self._rest = rest[-LONGEST_LINE:]
        whole = _ESCAPES.sub(b"", whole)
        rules = self._rules
        for line, shape in zip(whole.split(b"\n"), whole.translate(TO_SHAPE).split(b"\n"), strict=True):
            try:
                rule = rules[shape]
            except KeyError:
                line = line[-LONGEST_LINE:]
                rule = self._learn(shape[-LONGEST_LINE:], line)
            if rule:
                rule.apply(rule, line)

    def finish(self) -> None:
        """Parse a last line that has no line end. It may have been cut, so it must end like a whole one."""
        line = _ESCAPES.sub(b"", self._rest)
        self._rest = b""
        shape = line.translate(TO_SHAPE)
        whole = {(rule.keys, _ending(known)) for known, rule in self._rules.items() if rule}
        if rule := self._learn(shape, line):
            is_first = not any(keys[0] == rule.keys[0] for keys, _ in whole)
            is_first &= rule.apply != self._step_timers or "timers_ms.step" in rule.keys  # for they are added up
            if (rule.keys, _ending(shape)) in whole or (is_first and re.search(rb"(\||\.00\)?) *$", shape)):
                rule.apply(rule, line)

    def _learn(self, shape: bytes, line: bytes) -> _Rule | None:
        if line.lstrip(b"\xef\xbb\xbf \0").startswith(b"{") and b'"event"' in line:
            self._record(line)
            return None
        reading = read_shape(shape, line)
        rule = _Rule(reading, self._appliers[reading.kind]) if reading else None
        if len(self._rules) > _MOST_SHAPES or self._shape_bytes > _MOST_SHAPE_BYTES:
            self._rules.clear()
            self._shape_bytes = 0
        # Two timers whose names differ only in a digit have one shape.
        if not (rule and re.search(r"\d", "".join(rule.keys))):
            self._rules[shape] = rule
            self._shape_bytes += len(shape)
        return rule

    def _iteration(self, rule: _Rule, line: bytes) -> None:
        log = self._log
        values = rule.values(line)
        if log.train.last_values[: len(values)] == values:  # as when two ranks print it
            return
        log.train.begin(rule.keys, values)
        log.dialect, self._takes_timers = rule.dialect, True
        if rule.stamp:
            with suppress(ValueError, OverflowError):
                log.train.extend(("time",), [datetime.fromisoformat(line[rule.stamp].decode()).timestamp()])
        if self._early_timers and rule.dialect == "glm":
            log.train.extend(*self._early_timers)
        self._early_timers = None

    def _timers(self, rule: _Rule, line: bytes) -> None:
        log = self._log
        if log.dialect in ("", "glm") and "timers_ms.allreduce" in rule.keys:  # GLM's finetuning prints them first
            self._early_timers = rule.keys, rule.values(line)
        elif self._takes_timers and rule.keys[0] not in log.train.last_keys:
            log.train.extend(rule.keys, rule.values(line))

    def _memory(self, rule: _Rule, line: bytes) -> None:
        self._log.memory.begin(rule.keys, rule.values(line))

    def _validation(self, rule: _Rule, line: bytes) -> None:
        row = dict(zip(rule.keys, rule.values(line), strict=True))
        self._log.validations.add(**{"iteration": self._last_iteration()} | row)

    def _scores(self, rule: _Rule, line: bytes) -> None:
        self._log.epochs.begin(("iteration", *rule.keys), [self._last_iteration(), *rule.values(line)])

    def _pause(self, rule: _Rule, line: bytes) -> None:
        self._log.pauses.begin(("iteration", *rule.keys), [self._last_iteration(), *rule.values(line)])

    def _resume(self, rule: _Rule, line: bytes) -> None:
        (iteration,) = rule.values(line)
        self._takes_timers = False
        self._start(iteration, is_rollback=b"rolling back" in line)

    def _setting(self, rule: _Rule, line: bytes) -> None:
        name, value = (part.decode(errors="replace").strip() for part in rule.pick(line))
        if len(self._log.settings) < 5000:
            self._log.settings[name] = value

    def _step(self, rule: _Rule, line: bytes) -> None:
        steps = self._log.steps
        values = rule.values(line)
        if steps.last_values[:1] != values[:1]:
            steps.begin(rule.keys, values)
        elif rule.keys[1] not in steps.last_keys:
            steps.extend(rule.keys[1:], values[1:])

    def _step_timers(self, rule: _Rule, line: bytes) -> None:
        """Add a line of DeepSpeed's timers. It prints one at every step, without the step's number."""
        steps = self._log.steps
        if not steps.last_keys or rule.keys[0] in steps.last_keys:
            steps.begin(("iteration",), [steps.last_values[0] + 1 if steps.last_keys else 1])
        steps.extend(rule.keys, rule.values(line))

    def _last_iteration(self) -> float:
        train = self._log.train
        return train.last_values[train.last_keys.index("iteration")] if train.last_keys else 0

    def _start(self, iteration: float, is_rollback: bool) -> None:
        start = Start(len(self._log.train), int(min(iteration, 2**53)), is_rollback)
        if start not in self._log.starts[-1:]:
            self._log.starts.append(start)

    def _record(self, line: bytes) -> None:
        """Parse a line of metrics.jsonl."""
        try:
            record = json.loads(line[line.index(b"{") :].decode(errors="replace"))
            event = record["event"]
            keys, values = _flat(record)
            if not math.isfinite(iteration := values[keys.index("iteration")]):
                return
        except (ValueError, KeyError, OverflowError, RecursionError):
            return
        log = self._log
        row = {} if event == "train" else dict(zip(keys, values, strict=True))
        if event == "train":
            log.dialect = "megatrain"
            log.train.begin(keys, values)
        elif event in ("resume", "rollback"):
            log.ended_at = None
            self._start(iteration, event == "rollback")
        elif event == "end":
            log.ended_at = iteration
        elif event == "timers" and isinstance(parents := record.get("parents"), dict):
            log.parents |= {name: parent for name, parent in parents.items() if isinstance(parent, str)}
        elif event in ("memory", "validation", "epoch"):
            {"memory": log.memory, "validation": log.validations, "epoch": log.epochs}[event].begin(keys, values)
        pause = ("saving", "stall_ms") if event == "checkpoint" else ("evaluation", "duration_ms")
        if pause[1] in row:
            log.pauses.add(iteration=iteration, time=row.get("time", math.nan), **{pause[0]: row[pause[1]]})


def _flat(record: dict[str, Any]) -> tuple[Keys, list[float]]:
    """Return the keys and values of a record's numbers, including those of nested objects."""
    keys, values = [], []
    for key, value in record.items():
        if type(value) in _NUMBERS or value is None:
            keys.append(key)
            values.append(math.nan if value is None else float(value))
        elif type(value) is dict:
            for name, number in value.items():
                if type(number) in _NUMBERS:
                    keys.append(f"{key}.{name}")
                    values.append(float(number))
    return tuple(keys), values


def _ending(shape: bytes) -> bytes:
    """Return a line's shape from its last decimal point on, which is enough to tell that the number is complete."""
    return shape[max(shape.rfind(b"."), shape.rfind(b"|")) :].rstrip()


class Source:
    def __init__(self, name: str) -> None:
        self.path = None if name == "-" else _log_file(name)
        self.log = Log("standard input" if self.path is None else name)
        try:
            self._file: BinaryIO = self.path.open("rb") if self.path else sys.stdin.buffer
        except OSError as error:
            raise InputError(f"{name}: {error.strerror}; give a run folder or a log file") from None
        self.is_stream = not self._file.seekable()
        self.has_ended = False
        self._parser = Parser(self.log)
        self._gzip: Any = None
        self._unpack: Callable[[bytes], Iterator[bytes]] | None = None
        self._decoder: codecs.IncrementalDecoder | None = None
        self._is_at_start = True

    def read_all(self) -> Log:
        while chunk := self._read(lambda: self._file.read(_CHUNK)):
            self._take(chunk)
        self.finish()
        return self.log

    def read_on(self) -> bool:
        """Parse what has arrived since the last call, without blocking. Return whether there was anything."""
        has_grown = False
        while not self.is_stream or select.select([self._file], [], [], 0)[0]:
            if not (chunk := self._read(lambda: os.read(self._file.fileno(), _CHUNK))):
                self.has_ended = self.is_stream
                break
            self._take(chunk)
            has_grown = True
        if has_grown:
            self._read_settings()
        return has_grown

    def finish(self) -> None:
        self._parser.finish()
        self._read_settings()
        if not (self.log.train or self.log.steps):
            raise InputError(
                f"{self.path or self.log.name} has no training lines; looked for the train records of metrics.jsonl, "
                "for lines with `iteration N/M | elapsed time per iteration`, as "
                f"{', '.join(list(DIALECTS.values())[:-1])} print them, and for DeepSpeed's `step=N` and "
                "`time (ms) | fwd:`"
            )

    def close(self) -> None:
        self.log.close()
        if self.path:
            self._file.close()

    def _read(self, read: Callable[[], bytes]) -> bytes:
        try:
            return read()
        except OSError as error:
            raise InputError(f"can't read {self.log.name}: {error.strerror}") from None

    def _take(self, chunk: bytes) -> None:
        if self._unpack is None:
            for magic, tool in _OTHER_ARCHIVES.items():
                if chunk.startswith(magic):
                    raise InputError(f"{self.log.name} is not text or gzip; try `{tool} FILE | megatrain logs -`")
            self._unpack = self._gunzip if chunk.startswith(b"\x1f\x8b") else lambda chunk: iter([chunk])
        for content in filter(None, self._unpack(chunk)):
            if self._is_at_start and content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                self._decoder = codecs.getincrementaldecoder("utf-16")("replace")  # as PowerShell redirects
            self._is_at_start = False
            self._parser.feed(self._decoder.decode(content).encode() if self._decoder else content)

    def _gunzip(self, chunk: bytes) -> Iterator[bytes]:
        """Decompress with zlib, since the gzip module loses the last block of a file that is cut or still growing."""
        while True:
            if self._gzip is None or self._gzip.eof:
                self._gzip = zlib.decompressobj(_GZIP_WINDOW)
                chunk = chunk.lstrip(b"\0")
            try:
                yield (content := self._gzip.decompress(chunk, _CHUNK))
            except zlib.error as error:
                raise InputError(f"{self.log.name} is a damaged gzip file ({error}); copy it again") from None
            chunk = self._gzip.unused_data if self._gzip.eof else self._gzip.unconsumed_tail
            if not chunk and len(content) < _CHUNK:
                return

    def _read_settings(self) -> None:
        if self.path and self.path.name in _IN_A_RUN:
            with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
                config = json.loads((self.path.parent / "config.json").read_bytes())
                self.log.settings = {**config["settings"], "ranks": config["ranks"]}


def _log_file(name: str) -> Path:
    path = Path(name).expanduser()
    if not os.path.isdir(path):
        return path
    if found := next((path / each for each in _IN_A_RUN if os.path.isfile(path / each)), None):
        return found
    raise InputError(f"{name} holds no metrics.jsonl or train.log; give a run folder, or name the log file itself")
