"""The flags of `--task multiple-choice`."""

from dataclasses import dataclass

from megatrain.config.options import option
from megatrain.tasks.kind import TaskKind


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


TASK = TaskKind(
    "megatrain.tasks.multiple_choice.task:choice_task",
    ChoiceSettings,
    cloze_flags=("pattern",),
    inherited_flags=("first_choice",),
    added_characters=" ",
    architectures=("decoder", "encoder"),
)
