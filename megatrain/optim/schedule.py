"""The learning rate as a function of the step, so that a resume needs nothing but the step."""

import math

from megatrain.config.settings import ScheduleSettings


def learning_rate(settings: ScheduleSettings, step: int) -> float:
    """The rate of an optimizer step, counted from 1. It is the number that Megatron logs at that iteration."""
    warmup, end = settings.lr_warmup_iters, settings.lr_decay_iters
    if step <= warmup:
        return settings.lr * step / warmup
    if settings.lr_decay_style == "constant":
        return settings.lr
    if step >= end:
        return settings.min_lr
    start = max(warmup, end - settings.lr_wsd_decay_iters) if settings.lr_decay_style == "wsd" else warmup
    progress = max(0, step - start) / (end - start)
    left = (1 + math.cos(math.pi * progress)) / 2 if settings.lr_decay_style == "cosine" else 1 - progress
    return settings.min_lr + left * (settings.lr - settings.min_lr)
