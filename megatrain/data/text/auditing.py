"""Finds the special tokens that a corpus spells, and what it loses to its tokenizer, while it is tokenised."""

from bisect import bisect_right
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from megatrain.config.settings import TextSettings
from megatrain.data.tokenizers.findings import Findings
from megatrain.data.tokenizers.kinds import Tokenizer
from megatrain.data.tokenizers.special import SpecialTokens

_SEARCHED_BUNDLES = 3  # for examples of lost text, since that tokenises a text again


class Audit:
    """Collects a corpus's findings. Tell it of each file as it is opened, and of each bundle of passages in order."""

    def __init__(self, tokenizer: Tokenizer, settings: TextSettings, findings: Findings) -> None:
        self.special = SpecialTokens(tokenizer, settings.special_tokens_as)
        self._tokenizer = tokenizer
        self._findings = findings
        self._is_special = np.zeros(tokenizer.vocab_size, bool)
        self._is_special[[id for id in self.special.watched if id != tokenizer.unknown]] = True
        self._files: list[Path] = []
        self._first_documents: list[int] = []  # of each file
        self._documents = self._searches = 0

    def open_file(self, file: Path, documents_before: int) -> None:
        self._files.append(file)
        self._first_documents.append(documents_before)

    def check(self, texts: Sequence[str], ids: np.ndarray, ends: np.ndarray) -> None:
        """Record the findings of a bundle. `ids` and `ends` are from before any end-of-document token is added."""
        tokenizer = self._tokenizer
        if self.special.watched:
            places = np.flatnonzero(self._is_special[ids])
            is_opening = np.isin(ids[places], tokenizer.opening) & np.isin(places, [0, *ends])
            if len(places := places[~is_opening]):
                names = map(tokenizer.spelling, np.unique(ids[places]).tolist())
                self._findings.add("as_tokens", len(places), self._place(ends, places[0]), names)
        if lost := self.special.count_lost(texts, ids):
            self._searches += 1
            searched = texts if self._searches <= _SEARCHED_BUNDLES else []
            found = [(number, part) for number, text in enumerate(searched) for part in tokenizer.lost_in(text)]
            place = self._document(found[0][0] if found else 0)  # a bundle holds at most one passage of a document
            self._findings.add("unknown", lost, place, (part for _, part in found))
        if tokenizer.drops_line_breaks and any(breaks := [text.strip().count("\n") for text in texts]):
            self._findings.add("line_breaks", sum(breaks), self._document(int(np.flatnonzero(breaks)[0])))
        self._documents += len(ends)

    def _place(self, ends: np.ndarray, position: int) -> str:
        return self._document(int(np.searchsorted(ends, position, side="right")))

    def _document(self, within_bundle: int) -> str:
        number = self._documents + within_bundle
        file = bisect_right(self._first_documents, number) - 1
        return f"{self._files[file]}, document {number - self._first_documents[file] + 1}"
