"""The flags of `--task classify`."""

from dataclasses import dataclass

from megatrain.config.options import option
from megatrain.tasks.kind import TaskKind


@dataclass(frozen=True)
class ClassifySettings:
    """Labels, for classify"""

    regression: bool | None = option(
        None, "Predict each label as a number, and not as a class. Default: if the labels have fractions."
    )
    class_names: tuple[str, ...] = option(
        (), "The classes that the labels 0, 1 and so on stand for. Default: those of a ClassLabel.", metavar="NAME"
    )


TASK = TaskKind(
    "megatrain.tasks.classify.task:classification_task",
    ClassifySettings,
    cloze_flags=("pattern", "label_words"),
    inherited_flags=("class_names",),
    has_output_layer=True,
    reads_sentence_lists=True,
    architectures=("decoder", "encoder"),
)
