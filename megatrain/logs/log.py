"""What has been read from one log, whatever its dialect."""

from dataclasses import dataclass, field
from typing import Any

from megatrain.logs.column_store import ColumnStore


@dataclass(frozen=True)
class Start:
    """A resume or a rollback that the log announces."""

    row: int  # of `train`: the first after it
    iteration: int
    is_rollback: bool = False


@dataclass
class Log:
    """Columns have the keys of metrics.jsonl, with a dot inside a nested one: `timers_ms.forward`."""

    name: str
    dialect: str = ""
    train: ColumnStore = field(default_factory=ColumnStore)
    steps: ColumnStore = field(
        default_factory=ColumnStore
    )  # DeepSpeed's own lines, which may stand among another trainer's
    memory: ColumnStore = field(default_factory=ColumnStore)
    validations: ColumnStore = field(default_factory=ColumnStore)
    epochs: ColumnStore = field(default_factory=ColumnStore)
    pauses: ColumnStore = field(
        default_factory=ColumnStore
    )  # each with the milliseconds of its `evaluation` or `saving`
    starts: list[Start] = field(default_factory=list)
    parents: dict[str, str] = field(default_factory=dict)  # of nested timers, where the log says
    settings: dict[str, Any] = field(default_factory=dict)
    ended_at: float | None = None  # the iteration at which the run was complete

    def close(self) -> None:
        for table in (self.train, self.steps, self.memory, self.validations, self.epochs, self.pauses):
            table.close()
