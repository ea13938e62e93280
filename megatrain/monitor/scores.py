"""Scores of predictions."""

import math
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

import numpy as np

TEXT_SCORES = ("exact_match", "rouge1", "rouge2", "rougeL")
REGRESSION_SCORES = ("pearson", "spearman", "mse", "mae")

_WORD = re.compile(r"[\u3040-\u9fff]|[^\W_\u3040-\u9fff]+")  # Chinese and Japanese count by characters


def merge_set_scores(by_set: Mapping[str, Mapping[str, float]]) -> dict[str, float]:
    """Merge validation sets' scores: the first set's under plain names and, if there are several, all as `SET/name`."""
    named = {f"{name}/{score}": value for name, scores in by_set.items() for score, value in scores.items()}
    return {**next(iter(by_set.values()), {}), **(named if len(by_set) > 1 else {})}


def classification_scores(predicted: np.ndarray, true: np.ndarray, classes: int) -> dict[str, float]:
    """Return accuracy, F1 and Matthews. F1 is the last class's if there are two, else the mean of those that occur."""
    hits = np.bincount(true[predicted == true], minlength=classes).astype(np.float64)
    said, real = (np.bincount(side, minlength=classes).astype(np.float64) for side in (predicted, true))
    total = float(len(true))
    occurs = said + real > 0
    f1 = 2 * hits / np.maximum(said + real, 1)
    spread = math.sqrt((total**2 - said @ said) * (total**2 - real @ real))
    return {
        "accuracy": float(hits.sum() / total),
        "f1": float(f1[1] if classes == 2 else f1[occurs].mean()),
        "matthews": float((hits.sum() * total - said @ real) / spread) if spread else 0.0,
    }


def regression_scores(predicted: np.ndarray, true: np.ndarray) -> dict[str, float]:
    errors = predicted - true
    correlations = [_correlation(predicted, true), _correlation(_ranks(predicted), _ranks(true))]
    mean_errors = [float(np.mean(errors**2)), float(np.mean(abs(errors)))]
    return dict(zip(REGRESSION_SCORES, correlations + mean_errors, strict=True))


def _correlation(one: np.ndarray, other: np.ndarray) -> float:
    """Return Pearson's coefficient, or 0 if a side is constant."""
    one, other = one - one.mean(), other - other.mean()
    spread = math.sqrt((one @ one) * (other @ other))
    return float(one @ other / spread) if spread else 0.0


def _ranks(values: np.ndarray) -> np.ndarray:
    """Equal values share the mean of their ranks."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - (counts - 1) / 2)[places]


def text_scores(written: Sequence[str], wanted: Sequence[str]) -> dict[str, float]:
    """Return the mean exact match, which ignores only spacing, and ROUGE: the F1 of lower-cased, unstemmed words."""
    rows = []
    for text, reference in zip(written, wanted, strict=True):
        ours, theirs = _WORD.findall(text.lower()), _WORD.findall(reference.lower())
        longest = 2 * _common_length(ours, theirs) / max(1, len(ours) + len(theirs))
        rows.append([text.split() == reference.split(), _overlap(ours, theirs, 1), _overlap(ours, theirs, 2), longest])
    return dict(zip(TEXT_SCORES, np.mean(rows, axis=0).tolist(), strict=True))


def _overlap(first: list[str], second: list[str], size: int) -> float:
    ours, theirs = (Counter(zip(*(words[n:] for n in range(size)), strict=False)) for words in (first, second))
    return 2 * (ours & theirs).total() / max(1, ours.total() + theirs.total())


def _common_length(first: list[str], second: list[str]) -> int:
    """Return the length of the longest common subsequence."""
    lengths = np.zeros(len(second) + 1, np.int64)
    others = np.array(second, object)
    for word in first:
        lengths[1:] = np.maximum.accumulate(np.where(others == word, lengths[:-1] + 1, lengths[1:]))
    return int(lengths[-1])


def selecting_set(names: Collection[str], metric: str | None) -> int:
    """Return the index of the validation set whose score selects the best checkpoint."""
    return next((place for place, name in enumerate(names) if (metric or "").startswith(f"{name}/")), 0)
