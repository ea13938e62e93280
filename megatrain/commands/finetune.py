"""`megatrain finetune` and `megatrain.finetune`."""

import inspect
from typing import TYPE_CHECKING, Any

from megatrain.commands.pretrain import pretrain
from megatrain.commands.training import start, start_from_python
from megatrain.config.options import Choices

if TYPE_CHECKING:
    from megatrain.training.run import Result


def run(choices: Choices) -> None:
    start(choices, by_epochs=True)


def finetune(**keywords: Any) -> "Result":
    """Train for `epochs`, or resume the run in `save`. It takes the keywords of `pretrain`; see docs/finetuning.md.

    end_of_epoch_callback: `f(model, epoch, summary_writer=None, context=None)`, which returns scores by name or None.
    train_data, valid_data, test_data: datasets, or the files of a built-in task.
    """
    takes_objects = inspect.signature(pretrain).parameters.keys() - {"settings"}
    parts = {name: keywords.pop(name) for name in takes_objects if name in keywords}
    return start_from_python(parts, keywords, by_epochs=True)
