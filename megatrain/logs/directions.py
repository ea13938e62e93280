"""Decides from a score's name whether lower or higher is better."""

import re

_LOWER = "loss|nll|perplexity|ppl|error|error_rate|mse|rmse|mae|wer|cer|ter|bits_per_[a-z]+|bpb|brier"
_HIGHER = (
    "accuracy|acc|acc_norm|f1|matthews|mcc|exact_match|em|rouge[0-9l]?|rougelsum|bleu|chrf|precision|recall|auc|pearson"
    "|spearman|r2|reward|reward_margin|win_rate"
)
_REVERSING = re.compile(r"(^|_)(neg|negative|negated|minus|inv|inverse)_")


def direction_of(name: str) -> str | None:
    """Return "min" or "max" if the name ends in a well-known score's, as `my_loss` and `copa/acc` do."""
    own = name.rpartition("/")[2].partition(",")[0]  # after a comma, a benchmark names its filter
    plain = re.sub(r"[\s.-]+", "_", own.lower())
    for mode, names in [("min", _LOWER), ("max", _HIGHER)]:
        if re.fullmatch(rf"(.*_)?({names})(_score)?([_@]\d+)?", plain) and not _REVERSING.search(plain):
            return mode
    return None
