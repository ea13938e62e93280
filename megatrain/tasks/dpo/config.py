"""The flags of `--task dpo`."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from megatrain.config.options import option
from megatrain.tasks.contract import TaskInputs, TaskKind

if TYPE_CHECKING:
    from megatrain.tasks.table_task import TableTask


@dataclass(frozen=True)
class DPOSettings:
    """Preference pairs, for dpo"""

    dpo_beta: float = option(0.1, "A higher value keeps the model nearer to the one that it started as.", above=0)
    rejected_column: str | None = option(
        None, "The worse reply; --label-column names the better. Default: rejected.", metavar="C"
    )


def _build(inputs: TaskInputs) -> "TableTask":
    from megatrain.tasks.dpo.task import DPOTask

    return DPOTask(inputs)


TASK = TaskKind(
    _build,
    DPOSettings,
    inherited_flags=("dpo_beta", "rejected_column"),
    added_characters=" \n:UserAssistantSystem",
    rate_scale=0.02,
    keeps_dropout=False,
)
