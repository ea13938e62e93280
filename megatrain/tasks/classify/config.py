"""The flags of `--task classify`."""

from typing import TYPE_CHECKING

from megatrain.tasks.contract import TaskInputs, TaskKind

if TYPE_CHECKING:
    from megatrain.tasks.table_task import TableTask


def _build(inputs: TaskInputs) -> "TableTask":
    from megatrain.tasks.classify.task import classification_task

    return classification_task(inputs)


TASK = TaskKind(_build, cloze_flags=("pattern", "label_words"), has_output_layer=True, reads_sentence_lists=True)
