"""`megatrain pretrain` and `megatrain.pretrain`."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from megatrain.commands.training import start, start_from_python
from megatrain.config.options import Choices

if TYPE_CHECKING:
    from torch import nn

    from megatrain.contracts import Task
    from megatrain.data.samples import Collate
    from megatrain.tasks.user_task import ForwardStep
    from megatrain.training.callbacks.sampling import Sampler
    from megatrain.training.run import Result
    from megatrain.training.trainer import Callback
    from megatrain.training.validation.scorer import ScoreFunction


def run(choices: Choices) -> None:
    start(choices, by_epochs=False)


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
    samples: "Sampler | None" = None,
    end_of_epoch_callback: "ScoreFunction | str | None" = None,
    deepspeed_config: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    **settings: Any,
) -> "Result":
    """Train for `train_iters` iterations, or resume the run in `save`. Any flag is a keyword; see docs/python.md.

    model: a module, which is trained in place, or a function that builds one, or a value of `--model`.
    forward_step: takes the model and a batch, and returns a mean over its examples, a `Loss`, or several by name.
    train_data, valid_data, test_data: datasets or streams, in place of `data_path`. `valid_data` may be several.
    samples: takes the model and a context, and returns text, an `Image` or `Audio` by name.
    end_of_epoch_callback: scores the model at each validation, as for `finetune` but with an `epoch` of None.
    """
    parts = {name: value for name, value in locals().items() if name != "settings"}
    return start_from_python(parts, settings, by_epochs=False)
