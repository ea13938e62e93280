"""What a resumed run has read so far, which decides how it reads on."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from megatrain.data.text.corpus import Corpus, Source, have_same_tokens, source_of
from megatrain.data.text.cutting import EarlierLength
from megatrain.errors import InputError
from megatrain.storage.paths import is_url

Opened = tuple[Source, Corpus]


@dataclass(frozen=True)
class PastText:
    corpora: Sequence[Mapping[str, Any]] = ()  # as the run has recorded them
    lengths: Sequence[Mapping[str, Any]] = ()  # each earlier `seq_length`, and the `iteration` and `cursors` at its end
    may_all_leave: bool = False  # else a blend with none of those corpora is taken for a mistake

    def lengths_of(self, corpus: int) -> list[EarlierLength]:
        return [
            EarlierLength(each["seq_length"], [*each["cursors"], *[0] * (corpus + 1)][corpus]) for each in self.lengths
        ]

    def tokens_in(self, samples: float, length: int, corpus: int | None = None) -> float:
        """Return the tokens in the first samples of a corpus, or of the run, whose length is now this."""
        totals = [EarlierLength(each["seq_length"], sum(each["cursors"])) for each in self.lengths]
        tokens = counted = 0.0
        for own, until in totals if corpus is None else self.lengths_of(corpus):
            tokens += own * (min(samples, until) - counted)
            counted = min(samples, until)
        return tokens + length * (samples - counted)

    def in_their_places(self, named: Sequence[Opened], open_it: Callable[[Source], Corpus]) -> list[Opened]:
        """Return the run's corpora in their order, which their cursors and shuffles go by, and then any new ones.

        One that is not `named` again has left the blend, and gets a weight of 0.
        """
        others = list(named)
        found = [_take(others, old, _has_the_name, _has_the_tokens) for old in self.corpora]
        found = [own or _take(others, old, _has_the_tokens) for old, own in zip(self.corpora, found, strict=True)]
        if not (any(found) or self.may_all_leave):
            return others
        # One with other tokens under the same name keeps its place too, where the run's checks refuse it.
        found = [own or _take(others, old, _has_the_name) for old, own in zip(self.corpora, found, strict=True)]
        return [*(own or _reopened(old, open_it) for old, own in zip(self.corpora, found, strict=True)), *others]

    def last_share(self, corpus: int) -> float:
        """Return the share that a corpus had before it left the blend, or 0 if it was never in it."""
        old = self.corpora[corpus] if corpus < len(self.corpora) else {}
        return old.get("share") or old.get("last_share", 0)


def whereabouts(source: Source) -> dict[str, Any]:
    """Return what a run records of a corpus, to open it again once it has left the blend."""
    location = source.name if is_url(source.name) else os.path.join(os.getcwd(), os.path.expanduser(source.name))
    return {"location": location, "title": source.title}


def _take(among: list[Opened], old: Mapping[str, Any], *tests: Callable[..., bool]) -> Opened | None:
    for place, (_, corpus) in enumerate(among):
        if all(test(old, corpus) for test in tests):
            return among.pop(place)
    return None


def _has_the_tokens(old: Mapping[str, Any], corpus: Corpus) -> bool:
    return have_same_tokens(dict(old), corpus.record)


def _has_the_name(old: Mapping[str, Any], corpus: Corpus) -> bool:
    return corpus.name == old["name"]


def _reopened(old: Mapping[str, Any], open_it: Callable[[Source], Corpus]) -> Opened:
    for name in dict.fromkeys([old.get("location", old["name"]), old["name"]]):  # the folder may have moved with it
        try:
            source = replace(source_of(name), weight=0.0, title=old.get("title"))
        except InputError:
            continue
        return source, replace(open_it(source), name=old["name"])
    raise InputError(
        f"{old['name']} has left the blend and is still scored, but it is gone; restore it, or name it in --data-path "
        "with a weight of 0"
    )
