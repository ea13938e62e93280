"""Tells from a path which split of a data set it names: training, validation or test."""

import re
from pathlib import Path

WORD = "t10k|[a-z]+"
_SPLIT_OF_WORD = {
    **dict.fromkeys(["train", "training"], "training"),
    **dict.fromkeys(["valid", "validation", "val", "dev", "devtest", "eval", "evaluation"], "validation"),
    **dict.fromkeys(["test", "testing", "t10k", "heldout", "holdout"], "test"),
}


def split_named(word: str) -> str | None:
    return _SPLIT_OF_WORD.get(re.sub(r"[-_ ]?(set|data|split)$", "", word))


def split_of(file: Path) -> str | None:
    """Return the split that a whole part of a path names, as in `test/a.txt`, `wiki.test.raw` or `test-001.json`."""
    names = [re.sub(r"[-_]?\d.*", "", name) for name in re.split("[./]", file.as_posix().lower())]
    return next(filter(None, map(split_named, reversed(names))), None)


def splits_in(file: Path) -> list[tuple[str, str]]:
    """Return each split that a word of a path names, after the text before it.

    That text tells `c4-test.json` beside `c4-train.json` from `turing-test.txt` beside `dog-training.txt`.
    """
    path = file.as_posix().lower()
    return [(path[: word.start()], split) for word in re.finditer(WORD, path) if (split := split_named(word[0]))]
