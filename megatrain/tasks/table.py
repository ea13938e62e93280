"""Every task that reads tables, by the name that `--task` takes and that checkpoints store."""

from megatrain.tasks.classify import config as classify
from megatrain.tasks.contract import TaskKind
from megatrain.tasks.multiple_choice import config as multiple_choice
from megatrain.tasks.sft import config as sft

TABLE_TASKS: dict[str, TaskKind] = {
    "classify": classify.TASK,
    "multiple-choice": multiple_choice.TASK,
    "sft": sft.TASK,
}
