"""Every task that reads tables, by the name that `--task` takes and that checkpoints store."""

from megatrain.errors import InputError
from megatrain.tasks.classify import config as classify
from megatrain.tasks.dpo import config as dpo
from megatrain.tasks.kind import TaskKind
from megatrain.tasks.multiple_choice import config as multiple_choice
from megatrain.tasks.sft import config as sft

TABLE_TASKS: dict[str, TaskKind] = {
    "classify": classify.TASK,
    "multiple-choice": multiple_choice.TASK,
    "sft": sft.TASK,
    "dpo": dpo.TASK,
}


def has_reference(task: str | None) -> bool:
    """Return whether a task compares the model with the one that its run began as."""
    return task in TABLE_TASKS and TABLE_TASKS[task].has_reference


def check_architecture(task: str, architecture: str, model: str) -> None:
    """Refuse a built-in task for a kind of model that it can't train or score."""
    if architecture not in (TABLE_TASKS[task].architectures if task in TABLE_TASKS else ["decoder"]):
        tasks = " or ".join(name for name, kind in TABLE_TASKS.items() if architecture in kind.architectures)
        raise InputError(f"{model} is an {architecture}, and {task} needs another kind of model; use --task {tasks}")
