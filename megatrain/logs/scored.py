"""What a validation score was measured on, and whether two scores were measured on the same."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from megatrain.config.values import named_files
from megatrain.errors import InputError
from megatrain.logs.log import Log

BENCHMARK = "benchmark"  # as a task
# The settings that scores depend on, beside the data and the model.
BENCHMARK_SETTINGS = ("eval_tasks_limit", "num_fewshot", "eval_tasks_path")
TASK_SETTINGS = {"dpo": ("dpo_beta",), "sft": ("generated_rows",)}

_UNAFFECTED = {"dpo_beta": "reward_accuracy", "generated_rows": "loss"}  # a score that the setting has no part in
_SCORED_BY_ROW = (BENCHMARK, "classify", "multiple-choice", "dpo")  # whose losses are no means over tokens
_PER_TOKEN = re.compile(r"loss|nll|perplexity|ppl|token", re.IGNORECASE)
_TOLERANCE = 1e-4  # of the norm of a user's examples, which may round differently on another machine


@dataclass(frozen=True)
class Scored:
    """Identifies the data of one validation set. With neither `tokens` nor `text`, that data is not known."""

    task: Any = None
    tokens: Any = None
    text: Any = None
    count: Any = None  # of labels in packed text, or else of examples
    context: Any = None  # the length of the samples of packed text
    sum: Any = None  # these two stand for the floats in a user's examples
    norm: Any = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    is_by_name: bool = False  # the digests stand for a file's name, and not for its content

    @classmethod
    def of(cls, record: Mapping[str, Any]) -> "Scored":
        words = {key: str(record[key]) for key in ("task", "tokens", "text") if record.get(key) is not None}
        numbers = {key: record.get(key) for key in ("count", "context", "sum", "norm")}
        numbers = {key: value for key, value in numbers.items() if isinstance(value, int | float) and abs(value) < 1e99}
        settings = record["settings"] if isinstance(record.get("settings"), dict) else {}
        fields: dict[str, Any] = words | numbers
        return cls(**fields, settings=settings)

    @property
    def is_known(self) -> bool:
        return self.tokens is not None or self.text is not None

    def difference(self, other: "Scored", score: str) -> str | None:
        """Return why a score of this name can't be compared between two known sets, or None if it can."""
        if self.task != other.task:
            return f"the tasks are {self.task} and {other.task}"
        has_same_tokens = self.tokens is not None and self.tokens == other.tokens
        has_same_tokens &= abs((self.sum or 0) - (other.sum or 0)) <= _TOLERANCE * (self.norm or 0)
        if not has_same_tokens and (self.text is None or self.text != other.text):
            unit = "tokens" if self.context else "examples"
            has_sizes = self.count and other.count and self.count != other.count
            sizes = f" ({self.count:,} and {other.count:,} {unit})" if has_sizes else ""
            if self.context and other.context and self.context != other.context:
                sizes += f", in samples of {self.context} and of {other.context}"
            if self.text is None or other.text is None:
                return f"the data or its tokens are not the same{sizes}"
            return f"the text is not the same{sizes}"
        for name in dict.fromkeys([*self.settings, *other.settings]):
            ours, theirs = self.settings.get(name), other.settings.get(name)
            if ours != theirs and _UNAFFECTED.get(name) != score:
                return _setting_difference(name, ours, theirs)
        if not has_same_tokens and self.task not in _SCORED_BY_ROW and _PER_TOKEN.search(score):
            return f"the text is the same but its tokens are not, and {score} is a mean over tokens"
        return None


def _setting_difference(name: str, ours: Any, theirs: Any) -> str:
    if name == "reference":
        return "the reference model is not the same"
    if name == "scorer":
        return f"it is computed by {ours or 'megatrain'} and by {theirs or 'megatrain'}"
    values = " and ".join("not given" if value is None else str(value) for value in (ours, theirs))
    flag = "--eval-iters times --global-batch-size" if name == "samples" else f"--{name.replace('_', '-')}"
    return f"{flag} is {values}"


def recorded(sets: Mapping[str, Mapping[str, Any]], name: str) -> Scored:
    """Return the data of a score, from a record's `scored`. A name with no `SET/` is of the first set."""
    own = name.rpartition("/")[0]
    if own not in sets:
        own = next((each for each, scored in sets.items() if scored.get("task") != BENCHMARK), "")
    return Scored.of(sets.get(own, {}))


def inferred(log: Log, name: str) -> Scored:
    """Return a score's data as far as config.json tells it, for a log whose records do not.

    That has the content of a split of the training corpora, but only the name of any other file.
    """
    settings, own = log.settings, name.rpartition("/")[0]
    if not log.config:
        return Scored()
    files = _files(settings.get("valid_data"))
    corpora = [each for each in _listed(log.config.get("data")) if isinstance(each, dict)]
    shares = re.split("[,/]", str(settings.get("split")))[1:2]
    has_split = bool(settings.get("data_path") and not log.epochs and shares and shares[0].strip("0. "))
    if own and own not in files and own != "validation":
        limits = {name: settings.get(name) for name in BENCHMARK_SETTINGS}
        return Scored(BENCHMARK, text=own, settings=limits) if settings.get("eval_tasks") else Scored()
    task = str(settings.get("task"))
    shown = {name: settings.get(name) for name in TASK_SETTINGS.get(task, ())}
    if task == "dpo":
        start = log.config.get("started_from")
        weights = start.get("load_pretrained") if isinstance(start, dict) else None
        shown["reference"] = weights.get("fingerprint") if isinstance(weights, dict) else None
    if not log.epochs:
        batches, size = settings.get("eval_iters"), settings.get("global_batch_size")
        shown["samples"] = batches * size if isinstance(batches, int) and isinstance(size, int) else None
        shown |= {name: settings.get(name) for name in ("seq_length", "eod_mask_loss")}
    if has_split and own not in files:
        tokens = [(each.get("fingerprint"), each.get("share")) for each in corpora]
        return Scored(task, str(tokens), settings=shown | {"split": settings.get("split")})
    if not (file := files.get(own) or next(iter(files.values()), None)):
        return Scored()
    text = str([file, *(settings.get(name) for name in ("text_columns", "label_column", "json_key", "document_unit"))])
    tokenizer = [settings.get(name) for name in ("tokenizer", "vocab_file", "vocab_size")]
    # Samples are cut by tokens, so those of another tokenizer may hold another part of the file.
    return Scored(task, text + str(tokenizer), text if log.epochs else None, settings=shown, is_by_name=True)


def settings_behind(log: Log, scored: Scored) -> set[str]:
    """Return the settings whose change at a resume changes the data of an `inferred` set."""
    if scored.task == BENCHMARK:
        return {*BENCHMARK_SETTINGS}
    names = set() if scored.is_by_name else {"data_path", "split"}
    if scored.is_by_name or not scored.is_known:
        names.add("valid_data")
    if not log.epochs:
        names |= {"seq_length", "eod_mask_loss", "eval_iters"}
        names |= {"global_batch_size"} if log.settings.get("eval_iters") else set()
    return names | {*TASK_SETTINGS.get(scored.task, ())}


def _files(setting: Any) -> dict[str, str]:
    """Return --valid-data's files by name."""
    try:
        return named_files([str(word) for word in _listed(setting)], "--valid-data")
    except InputError:
        return {}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
