"""The flags of `--task multiple-choice`."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from megatrain.config.options import option
from megatrain.tasks.contract import TaskInputs, TaskKind

if TYPE_CHECKING:
    from megatrain.tasks.table_task import TableTask


@dataclass(frozen=True)
class ChoiceSettings:
    """Choices, for multiple-choice"""

    choice_columns: tuple[str, ...] = option(
        (), "One list, or a column for each choice. Default: choices, or choice1, choice2 and so on.", metavar="C"
    )
    first_choice: int | None = option(
        None,
        "The number that labels give the first choice. Default: 0, unless they look counted from 1.",
        choices=[0, 1],
    )


def _build(inputs: TaskInputs) -> "TableTask":
    from megatrain.tasks.multiple_choice.task import ChoiceByEncoder, MultipleChoice

    return (ChoiceByEncoder if inputs.frame.architecture == "encoder" else MultipleChoice)(inputs)


TASK = TaskKind(
    _build,
    ChoiceSettings,
    cloze_flags=("pattern",),
    inherited_flags=("first_choice",),
    added_characters=" ",
    architectures=("decoder", "encoder"),
)
