"""What a task that reads tables is built from. It is a subclass of `TableTask`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from megatrain.config.settings import TableSettings
from megatrain.data.tables.framing import Frame
from megatrain.data.tables.table import Table


@dataclass(frozen=True)
class TaskInputs:
    table: Table  # the training table, or the one that `evaluate` scores
    columns: TableSettings
    settings: Any  # an instance of the task's own settings class
    frame: Frame  # the tokenizer and the sequence length
    say: Callable[[str], None]  # writes a line to the log
    trained_labels: list[str] | None = None  # given only by `evaluate`: the classes that the model knows, if any

    @property
    def is_for_training(self) -> bool:
        return self.trained_labels is None
