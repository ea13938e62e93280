"""`megatrain pretrain` and `megatrain.pretrain`."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any

from megatrain.config.keywords import read_keywords
from megatrain.config.options import Choices
from megatrain.config.resolve import OPTIONS, gather

if TYPE_CHECKING:
    from torch import nn

    from megatrain.assembly.run import Result
    from megatrain.contracts import Task
    from megatrain.data.samples import Collate
    from megatrain.tasks.forward_step import ForwardStep
    from megatrain.training.callback import Callback


def run(choices: Choices) -> None:
    _start(choices)


def pretrain(
    *,
    model: "nn.Module | Callable[..., nn.Module] | str | None" = None,
    forward_step: "ForwardStep | None" = None,
    task: "Task | str | None" = None,
    train_data: Any = None,
    valid_data: Any = None,
    test_data: Any = None,
    collate_fn: "Collate | None" = None,
    callbacks: "Sequence[Callback]" = (),
    deepspeed_config: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    **settings: Any,
) -> "Result":
    """Train for `train_iters` iterations, or resume the run in `save`. Any flag is a keyword; see docs/python.md.

    model: a module, which is trained in place, or a function that builds one, or a value of `--model`.
    forward_step: takes the model and a batch, and returns a mean over its examples or a `Loss`.
    train_data, valid_data, test_data: anything with a length and items by number, in place of `data_path`.
    """
    parts = {"model": model, "task": task, "deepspeed_config": deepspeed_config}
    for name in [name for name, value in parts.items() if isinstance(value, str | os.PathLike)]:
        settings[name] = parts.pop(name)
    return _start(
        read_keywords(settings, OPTIONS, lambda name: name),
        forward_step=forward_step,
        datasets=(train_data, valid_data, test_data),
        collate=collate_fn,
        callbacks=callbacks,
        **parts,
    )


def _start(choices: Choices, deepspeed_config: Any = None, **own: Any) -> "Result":
    """In stages, so that a mistake is reported without waiting for torch, or then for DeepSpeed, to be imported."""
    started, request = time.monotonic(), gather(choices, deepspeed_config)

    from megatrain import distributed, hardware
    from megatrain.assembly.own_parts import OwnParts
    from megatrain.assembly.plan import make_plan
    from megatrain.metrics.journal import Journal

    ranks = distributed.join()
    hardware.share_cores(ranks.local_size)
    with closing(Journal(ranks.is_first)) as journal:
        plan = make_plan(request, OwnParts(**own), ranks, journal.say)

        from megatrain.assembly.run import train

        return train(plan, ranks, journal, started)
