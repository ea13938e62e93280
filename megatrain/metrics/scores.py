"""Scores of predictions, and which way each is better."""

import math
import re

import numpy as np

_LOWER = "loss|perplexity|ppl|error|error_rate|mse|rmse|mae|wer|cer|bits_per_.*"
_HIGHER = r"accuracy|acc|f1|matthews|mcc|exact_match|em|rouge.*|bleu|precision|recall|auc|pearson|spearman|r2"


def direction_of(name: str) -> str | None:
    """The mode, min or max, of a usual name, with or without a prefix such as `val_`."""
    plain = re.sub(r"[\s/-]+", "_", name.lower())
    for mode, names in [("min", _LOWER), ("max", _HIGHER)]:
        if re.fullmatch(rf"((val|valid|validation|eval|dev|macro|micro|lm)_)*({names})(_score)?", plain):
            return mode
    return None


def classification_scores(predicted: np.ndarray, true: np.ndarray, classes: int) -> dict[str, float]:
    """F1 is that of the last class if there are two, and else the mean over the classes that occur."""
    hits = np.bincount(true[predicted == true], minlength=classes).astype(np.float64)
    said, real = (np.bincount(side, minlength=classes).astype(np.float64) for side in (predicted, true))
    total, occurs = float(len(true)), said + real > 0
    f1 = 2 * hits / np.maximum(said + real, 1)
    spread = math.sqrt((total**2 - said @ said) * (total**2 - real @ real))
    return {
        "accuracy": float(hits.sum() / total),
        "f1": float(f1[1] if classes == 2 else f1[occurs].mean()),
        "matthews": float((hits.sum() * total - said @ real) / spread) if spread else 0.0,
    }
