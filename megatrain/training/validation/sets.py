"""Scores one set: as a whole, corpus by corpus, and in bits per byte."""

import math
from functools import cached_property, partial
from typing import Any

from megatrain.contracts import Evaluation
from megatrain.data.batches import EvaluationBatches
from megatrain.data.held_out import HeldOut
from megatrain.data.tokenizers.kinds import Tokenizer
from megatrain.training.context import Context

BITS = "bits_per_byte"


class ScoredSet:
    """A held-out set, ready to score. With a `tokenizer` it gives bits per byte, which compare across tokenizers."""

    def __init__(self, held_out: HeldOut, context: Context, tokenizer: Tokenizer | None) -> None:
        self.held_out = held_out
        self.tokenizer = tokenizer
        self.batches = batches = held_out.batches(context.sharder)
        self._context = context
        self._parts: dict[str, Any] = batches.by_corpus() if isinstance(batches, EvaluationBatches) else {"": batches}
        self._apart = {name: ScoredSet(each, context, tokenizer) for name, each in held_out.apart.items()}

    def score(self) -> Evaluation:
        """Return the task's scores of a whole set, or the loss of a sampled one. All ranks call this."""
        each: list[dict[str, float]] = []
        with self._context.sharder.ranks.around_users_code():
            if self.held_out.is_whole:
                evaluation = self._context.evaluate(self.held_out.data)
            else:
                whole, *each = self._context.losses(list(self._parts.values()))
                evaluation = Evaluation(whole)
        corpora = {
            name: {"loss": scores["loss"], **_bits(scores, *size)}
            for name, scores, size in zip(self._parts, each, self._sizes, strict=False)
            if name
        }
        corpora |= {name: each.score().scores for name, each in self._apart.items()}
        bits = _bits(evaluation.scores, *map(sum, zip(*self._sizes, strict=True)))
        return Evaluation(evaluation.scores | bits, evaluation.predictions, corpora)

    @cached_property
    def _sizes(self) -> list[list[float]]:
        """Each part's labels, and the bytes that they spell, or zeros."""
        measure = partial(_size_of, self.tokenizer) if self.tokenizer else None
        return [part.total(measure) if measure else [0, 0] for part in self._parts.values()]


def _bits(scores: dict[str, float], labels: float, size: float) -> dict[str, float]:
    return {BITS: scores["loss"] * labels / size / math.log(2)} if size else {}


def _size_of(tokenizer: Tokenizer, sample: Any) -> tuple[int, int]:
    """Return a sample's labels, and their bytes in UTF-8. The markers of a document's ends have none."""
    labels = sample["labels"][sample["labels"] >= 0].tolist()
    markers = {tokenizer.eod, *tokenizer.opening}
    before, ids = (
        [id for id in part if id not in markers and id < tokenizer.vocab_size]
        for part in (sample["tokens"][:1].tolist(), labels)
    )
    return len(labels), _bytes_in(tokenizer.decode(before + ids)) - _bytes_in(tokenizer.decode(before))


def _bytes_in(text: str) -> int:
    return len(text.encode()) - 2 * text.count("\ufffd")  # which stands for a byte of a cut character
