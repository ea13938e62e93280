"""Finds a run that has diverged, has not learnt, or overfits.

A loss is judged only since the last resume that changed the training data, since other data has another level.
"""

import math
from dataclasses import dataclass

import numpy as np

from megatrain.logs.finding import Finding
from megatrain.logs.history import History
from megatrain.logs.scored import Scored
from megatrain.logs.scores import Score, score_names, score_of
from megatrain.logs.summary import Summary

# The settings whose change at a resume moves the training loss to another level.
DATA_SETTINGS = ("data_path", "train_data", "split", "seq_length", "eod_mask_loss", "reset_attention_mask", "dpo_beta")

_NOT_FINITE_IN_A_ROW, _SKIPPED_IN_A_ROW = 5, 20  # iterations; fp16 skips up to 16 while it finds its scale
_LEAST_ITERATIONS, _PATIENCE = 20, 100  # before the level of a complete run is judged, and of one that goes on
_LARGEST_VOCABULARY = 2**19
_WORSENING = (0.1, 0.04, 0.03, 0.02)  # of the best score, after 1, 2, 3 and more later validations
_LOWER_THE_RATE = "Lower --lr, by a factor of 3 or more, or raise --lr-warmup-iters, and keep --clip-grad on."


@dataclass(frozen=True)
class _Losses:
    """The finite training losses on the latest data."""

    iterations: np.ndarray
    values: np.ndarray
    begins: float  # the iteration before the first
    block: int  # records whose median is a level

    @classmethod
    def of(cls, history: History) -> "_Losses | None":
        values = history.column("loss")
        among = history.standing & np.isfinite(values)
        among[: max(history.rows_that_change(DATA_SETTINGS), default=0)] = False
        if not (count := int(among.sum())):
            return None
        first = among.argmax()
        begins = history.iteration[first] - history.span[first]
        iterations = history.iteration[among]
        for_enough_iterations = math.ceil(_LEAST_ITERATIONS * count / max(1, iterations[-1] - begins))
        block = max(1, min(3, count // 3), min(8, count // 8), min(for_enough_iterations, count // 4))
        return cls(iterations, values[among], begins, block)

    @property
    def end(self) -> float:
        return float(np.median(self.values[-self.block :]))

    def noise(self, stop: int | None = None) -> float:
        """Return the usual change from one record to the next, once their trend is removed."""
        steps = np.diff(self.values[:stop][-4096:])
        return float(np.median(np.abs(steps - np.median(steps)))) if len(steps) > 2 else 0.0

    def around(self, iteration: float) -> float:
        stop = max(1, int(np.searchsorted(self.iterations, iteration, "right")))
        return float(np.median(self.values[max(0, stop - self.block) : stop]))


def learning_finding(history: History, summary: Summary) -> Finding | None:
    """Return the gravest finding that applies: divergence, no learning or overfitting."""
    if found := _not_finite(history):
        return found
    if history.log.has_phases or (losses := _Losses.of(history)) is None:
        return None
    names = score_names(history.log)
    own_set = names[0].rpartition("/")[0] if names else ""
    name = next((name for name in (f"{own_set}/loss", "loss") if name in names), None)
    validation = score_of(history.log, name) if name else None
    selecting = score_of(history.log, names[0]) if names else None
    return (
        _risen(history, losses, validation)
        or _at_chance(history, summary, losses, validation)
        or _overfit(history, losses, validation or selecting, selecting)
        or _flat(history, summary, losses, validation)
    )


def _seconds_after(history: History, iteration: float) -> float:
    return history.seconds(history.iteration_ms, history.standing & (history.iteration > iteration))


def _diverged(history: History, iteration: float, evidence: str, is_early: bool) -> Finding:
    way_back = "Then start again." if is_early else f"Then go on from a checkpoint before iteration {iteration:,.0f}."
    lost = _seconds_after(history, iteration - 1)
    advice = f"{_LOWER_THE_RATE} {way_back}"
    return Finding("divergence", "The run has diverged", lost, evidence, advice, iteration=int(iteration))


def _not_finite(history: History) -> Finding | None:
    """Find a run whose last iterations have no finite loss or gradient. They may come after its last record."""
    first, last = history.log.not_finite or (0, -1)
    is_unscaled = history.log.settings.get("precision") in ("fp32", "bf16")
    if last >= history.iteration[-1] and last - first + 1 >= (
        _NOT_FINITE_IN_A_ROW if is_unscaled else _SKIPPED_IN_A_ROW
    ):
        evidence = f"The loss or its gradient has not been finite since iteration {first:,.0f}."
        return _diverged(history, first, evidence, first <= _LEAST_ITERATIONS)
    if "loss" not in history.table and "nan" not in history.table:
        return None
    # Megatron gives no loss for an interval in which fp16 skipped every iteration.
    is_excused = (history.column("skipped") > 0) & ~(history.column("nan") > 0)
    is_sound = history.standing & (np.isfinite(history.column("loss")) | is_excused)
    is_sound &= ~(history.column("nan") >= history.span)
    is_lost = history.standing.copy()
    is_lost[: len(is_sound) - is_sound[::-1].argmax() if is_sound.any() else 0] = False
    if np.sum(history.span, where=is_lost) < _NOT_FINITE_IN_A_ROW:
        return None
    first = history.iteration[is_lost.argmax()]
    evidence = f"The loss has not been a number since iteration {first:,.0f}."
    return _diverged(history, first, evidence, not is_sound.any())


def _risen(history: History, losses: _Losses, validation: Score | None) -> Finding | None:
    """Find a loss that has risen far above its lowest level, and has stayed there."""
    values, block = losses.values, losses.block
    if not (blocks := len(values) // block - 1):
        return None
    levels = np.median(values[: blocks * block].reshape(-1, block), axis=1)
    lowest = int(levels.argmin())
    low, stop = float(levels[lowest]), (lowest + 1) * block
    noise = losses.noise(stop) if stop > 3 else min(losses.noise(), 0.1 * abs(low))
    if values[0] < low - 6 * noise:  # it rose at once
        low, stop = float(values[0]), 1
    rise = max(0.2 * abs(low), min(0.25, (max(values[0], levels[0]) - low) / 2), 4 * noise)
    if losses.iterations[-1] - losses.begins < 2 * _LEAST_ITERATIONS:  # too few to tell how noisy they are
        rise = max(rise, 2 * abs(low), 1)
    if not (losses.end > low + rise and np.percentile(values[-block:], 10) > low + rise / 2):
        return None
    was_low = np.flatnonzero(values[:-1] <= low + rise / 2)[-1]
    at = float(losses.iterations[was_low + 1])
    if validation and _has_improved_since(validation, at):  # the data has become harder, as in a curriculum
        return None
    if (chance := _chance(history)) and low > 1.2 * chance:
        return _worse_than_guessing(history, losses, chance)
    evidence = f"The loss was as low as {low:.4g}. It rose at iteration {at:,.0f}, and is still {losses.end:.4g}."
    if chance and losses.end > chance:
        evidence += f" Guessing gives {chance:.3g}."
    return _diverged(history, at, evidence, was_low == 0 and not losses.begins)


def _worse_than_guessing(history: History, losses: _Losses, chance: float) -> Finding:
    at = losses.iterations[(losses.values > 1.1 * chance).argmax()]
    evidence = (
        f"The loss was worse than guessing by iteration {at:,.0f}, and is still {losses.end:.4g}. Guessing gives "
        f"{'' if _chance(history) else 'at most '}{chance:.3g}."
    )
    return _diverged(history, at, evidence, at == losses.iterations[0] and not losses.begins)


def _has_improved_since(validation: Score, iteration: float) -> bool:
    iterations, values = validation.curve
    before = values[iterations < iteration]
    return len(before) > 0 and iterations[-1] > iteration and bool(values[-1] < before.min())


def _chance(history: History) -> float | None:
    """Return the loss of a model that guesses evenly, if the run's settings tell it."""
    settings, config = history.log.settings, history.log.config
    choices = settings.get("padded_vocab_size")  # as Megatron lists it
    if config and (config.get("built_in_model") or config.get("transformers_config")) and not config.get("recipe"):
        labels = config.get("labels")
        tokens = settings.get("vocab_size")
        by_task = {"lm": tokens, "sft": tokens, "classify": isinstance(labels, list) and len(labels), "dpo": 2}
        is_from_flags = settings.get("data_path") or settings.get("train_data")  # else the loss may be the user's
        is_plain = not settings.get("block_lm_ratio") and not _has_own_loss(history)
        choices = by_task.get(str(settings.get("task"))) if is_from_flags and is_plain else None
    return math.log(int(str(choices))) if str(choices).isdecimal() and int(str(choices)) > 1 else None


def _has_own_loss(history: History) -> bool:
    sets = [Scored.of(each) for own in history.log.scored.values() for each in own.values()]
    return not history.log.epochs and any("scorer" in each.settings for each in sets)


def _has_had_time(history: History, summary: Summary, losses: _Losses, least: int = _LEAST_ITERATIONS) -> bool:
    """Return whether a run has trained for long enough to be judged. One that goes on must be past its warm-up."""
    if summary.seconds_left == 0:
        return losses.iterations[-1] >= least
    rates = history.column("lr")[history.standing]
    warm_at = history.iteration[history.standing][np.nanargmax(rates)] if np.isfinite(rates).any() else 0
    return losses.iterations[-1] >= warm_at + _PATIENCE


def _at_chance(history: History, summary: Summary, losses: _Losses, validation: Score | None) -> Finding | None:
    """Find a loss that is no better than guessing."""
    known = _chance(history)
    if known is None and history.dialect == "megatrain":  # the other trainers' losses are all of language models
        return None
    chance = known or math.log(_LARGEST_VOCABULARY)
    values, end = losses.values, losses.end
    held_out = validation.curve[1] if validation else values[:0]
    is_dpo = history.log.settings.get("task") == "dpo"  # which starts at chance, and rightly leaves it slowly
    margin = (0.002 if is_dpo else 0.01) * chance
    if min(end, np.mean(values[-max(losses.block, len(values) // 4) :]), *held_out[-1:]) < chance - margin:
        return None
    is_far_worse = values.max() > 2 * chance and values[-losses.block :].min() > 1.1 * chance
    if is_far_worse and losses.iterations[-1] >= _LEAST_ITERATIONS:
        is_falling = end < 0.9 * losses.around(0.75 * losses.iterations[-1])  # as from large initial weights
        if not is_falling or _has_had_time(history, summary, losses):
            return _worse_than_guessing(history, losses, chance)
    if not known or not _has_had_time(history, summary, losses, _PATIENCE if is_dpo else _LEAST_ITERATIONS):
        return None
    if is_dpo and (summary.seconds_left != 0 or _prefers_the_chosen(history)):
        return None
    evidence = f"The loss is {end:.4g} at iteration {losses.iterations[-1]:,.0f}, and guessing gives {chance:.3g}."
    return _not_learnt(history, losses, evidence)


def _prefers_the_chosen(history: History) -> bool:
    accuracies = score_of(history.log, "reward_accuracy").curve[1]
    return len(accuracies) > 0 and bool(accuracies[-1] >= 0.6)


def _not_learnt(history: History, losses: _Losses, evidence: str) -> Finding:
    advice = (
        "Try --lr 10 times as high, or as low if the loss jumps about. Check that the labels are right, and that the "
        "weights that should train are not frozen."
    )
    return Finding("no-learning", "The run has not learnt", _seconds_after(history, losses.begins), evidence, advice)


def _flat(history: History, summary: Summary, losses: _Losses, validation: Score | None) -> Finding | None:
    """Find a loss that has not moved since the run's first iteration."""
    values, settings = losses.values, history.log.settings
    is_whole = losses.begins == 0 and len(values) >= 6 and _has_had_time(history, summary, losses)
    if not is_whole or settings.get("task") == "dpo":
        return None
    held_out = validation.curve[1] if validation else values[:0]
    first, *_, last = (float(part.mean()) for part in np.array_split(values, 4))
    noise = losses.noise()
    error = 3 * noise / math.sqrt(len(values) / 4)
    band = 0.01 * abs(first)
    if np.abs(values[:1] - last) > band + 6 * noise or values.max() > last + 50 * band + 6 * noise:
        return None  # it fell within its first record, or it has spikes
    if len(held_out) >= 3:
        is_flat = np.ptp(held_out) < 0.1 * band and abs(first - last) < band + error
    else:  # a run that starts from trained weights may gain less than the training loss can show
        is_trained = settings.get("load_pretrained") or settings.get("finetune") == "True"
        is_flat = not is_trained and abs(first - last) + error < band
    if not is_flat:
        return None
    evidence = (
        f"The loss was {first:.4g} in the first quarter of the run, and {last:.4g} in the last, up to iteration "
        f"{losses.iterations[-1]:,.0f}."
    )
    return _not_learnt(history, losses, evidence)


def _overfit(history: History, losses: _Losses, score: Score | None, selecting: Score | None) -> Finding | None:
    """Find a validation score that has worsened since its best, while the training loss went on falling."""
    if score is None or selecting is None or score.mode is None:
        return None
    iterations, values = score.curve
    among = iterations > losses.begins
    iterations, values = iterations[among], values[among]
    if len(values) < 2:
        return None
    costs = values if score.mode == "min" else -values
    best = int(costs.argmin())
    worse = costs[best + 1 :][-len(_WORSENING) :] - costs[best]
    scale = max(abs(costs[best]), 0.4 if score.metric == "loss" else 0)
    jitter = np.median(np.maximum(np.diff(costs[: best + 1]), 0)) if best > 2 else 0
    least = max(_WORSENING[len(worse) - 1] * scale, 4 * jitter)
    if not len(worse) or worse[-1] <= least or worse[-2:].min() <= least / 2:
        return None
    # A classifier's loss rises with its confidence, also while its accuracy still improves.
    if selecting.best and selecting.best[0] == iterations[-1] and worse[-1] < 0.5 * scale:
        return None
    then, now = losses.around(iterations[best]), losses.around(iterations[-1])
    if now > then - max(0.02 * abs(then), 2 * losses.noise() / math.sqrt(losses.block)):
        return None
    evidence = (
        f"The validation {score.name} was best at iteration {iterations[best]:,.0f}, at {values[best]:.4g}, and is "
        f"{values[-1]:.4g} at {iterations[-1]:,.0f}. Meanwhile the training loss fell from {then:.4g} to {now:.4g}."
    )
    sooner = "--epochs or --early-stopping-patience" if history.log.epochs else "--train-iters"
    advice = f"Use the best checkpoint, not the last. Stop sooner with {sooner}, add data, or raise the dropout."
    lost = _seconds_after(history, max(iterations[best], selecting.best[0] if selecting.best else 0))
    return Finding("overfitting", "The run overfits", lost, evidence, advice)
