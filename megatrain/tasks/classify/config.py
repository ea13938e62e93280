"""The flags of `--task classify`."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from megatrain.config.options import option
from megatrain.tasks.contract import TaskInputs, TaskKind

if TYPE_CHECKING:
    from megatrain.tasks.table_task import TableTask


@dataclass(frozen=True)
class ClassifySettings:
    """Labels, for classify"""

    regression: bool | None = option(
        None, "Predict each label as a number, and not as a class. Default: if the labels have fractions."
    )
    class_names: tuple[str, ...] = option(
        (), "The classes that the labels 0, 1 and so on stand for. Default: those of a ClassLabel.", metavar="NAME"
    )


def _build(inputs: TaskInputs) -> "TableTask":
    from megatrain.tasks.classify.task import classification_task

    return classification_task(inputs)


TASK = TaskKind(
    _build,
    ClassifySettings,
    cloze_flags=("pattern", "label_words"),
    inherited_flags=("class_names",),
    has_output_layer=True,
    reads_sentence_lists=True,
    architectures=("decoder", "encoder"),
)
