"""Scores a set of pretraining: as a whole, corpus by corpus, and in bits per byte."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from megatrain.contracts import MicroBatch
from megatrain.data.batches import EvaluationBatches, to_device
from megatrain.data.tokenizers.kinds import Tokenizer
from megatrain.training.callbacks.scored_data import Describer, Scored
from megatrain.training.trainer import Trainer


@dataclass(frozen=True)
class SetScores:
    scores: dict[str, float]  # the task's
    bits: dict[str, float]  # `bits_per_byte`, if it is known
    corpora: dict[str, dict[str, float]]
    scored: Scored


class ScoredSet:
    """Given the `tokenizer` of a next-token loss, it also gives bits per byte, which compare across tokenizers."""

    def __init__(self, batches: Iterable[MicroBatch], tokenizer: Tokenizer | None, describer: Describer) -> None:
        self._parts: dict[str, Any] = batches.by_corpus() if isinstance(batches, EvaluationBatches) else {"": batches}
        self._tokenizer = tokenizer
        self._scored = cache(partial(describer.samples, batches, tokenizer))
        self._sizes: list[list[float]] = []  # of each part: its labels, and the bytes that they spell

    def score(self, trainer: Trainer) -> SetScores:
        with trainer.timers("evaluation", on_host=True):
            moved = [map(partial(to_device, device=trainer.ranks.device), part) for part in self._parts.values()]
            whole, *each = trainer.engine.evaluate(moved)
            if self._tokenizer and not self._sizes:
                self._sizes = [part.total(partial(_size_of, self._tokenizer)) for part in self._parts.values()]
            scored = self._scored()
        sizes = self._sizes or [[0, 0]] * len(each)
        corpora = {
            name: {"loss": scores["loss"], **_bits(scores["loss"], *size)}
            for name, scores, size in zip(self._parts, each, sizes, strict=True)
            if name
        }
        return SetScores(whole, _bits(whole["loss"], *map(sum, zip(*sizes, strict=True))), corpora, scored)


def _bits(loss: float, labels: float, size: float) -> dict[str, float]:
    return {"bits_per_byte": loss * labels / size / math.log(2)} if size else {}


def _size_of(tokenizer: Tokenizer, sample: Any) -> tuple[int, int]:
    """Return a sample's labels, and their bytes in UTF-8. The markers of a document's ends have none."""
    labels = sample["labels"][sample["labels"] >= 0].tolist()
    markers = {tokenizer.eod, *tokenizer.opening}
    before, ids = (
        [id for id in part if id not in markers and id < tokenizer.vocab_size]
        for part in (sample["tokens"][:1].tolist(), labels)
    )
    text = tokenizer.decode_after(before, ids)
    return len(labels), len(text.encode()) - 2 * text.count("\ufffd")  # which stands for a byte of a cut character
