"""The flags of `--task dpo`."""

from dataclasses import dataclass

from megatrain.config.options import option
from megatrain.tasks.kind import TaskKind


@dataclass(frozen=True)
class DPOSettings:
    """Preference pairs, for dpo"""

    dpo_beta: float = option(0.1, "A higher value keeps the model nearer to the one that it started as.", above=0)
    rejected_column: str | None = option(
        None, "The worse reply; --label-column names the better. Default: rejected.", metavar="C"
    )


TASK = TaskKind(
    "megatrain.tasks.dpo.task:DPOTask",
    DPOSettings,
    inherited_flags=("dpo_beta", "rejected_column"),
    added_characters=" \n:UserAssistantSystem",
    has_reference=True,
    rate_scale=0.02,
    keeps_dropout=False,
)
