"""What a user brings as code: through Python's keywords, or as FILE.py:NAME."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from megatrain.checkpoint.stored_model import StoredModel
from megatrain.config.model import ModelSettings
from megatrain.config.options import Choices
from megatrain.contracts import Phase, Task
from megatrain.data.samples import Collate, seed_host_generators
from megatrain.errors import InputError
from megatrain.models.model_source import BuiltInSource, ModelSource, UsersSource
from megatrain.tasks.registry import TABLE_TASKS
from megatrain.tasks.user_task import ForwardStep, as_task, check_instance
from megatrain.training.callbacks.sampling import Sampler
from megatrain.training.trainer import Callback
from megatrain.training.validation.scorer import ScoreFunction, Scorer
from megatrain.utils.importing import import_named
from megatrain.utils.seeds import derive_seed

_PHASE_NAME = re.compile(r"\w[\w-]{0,29}")


@dataclass(frozen=True)
class UserCode:
    model: nn.Module | Callable[..., nn.Module] | None = None
    task: Task | None = None
    forward_step: ForwardStep | None = None
    train_data: Any = None
    valid_data: Any = None
    test_data: Any = None
    collate_fn: Collate | None = None
    callbacks: Sequence[Callback] = ()
    end_of_epoch_callback: ScoreFunction | None = None
    samples: Sampler | None = None
    recipe: dict[str, Any] | None = None  # its name, its own settings and its data's fingerprint
    has_objects: bool = False  # once completed: whether anything that decides the weights was given here, in no flag

    @property
    def datasets(self) -> list[Any]:
        return [self.train_data, self.valid_data, self.test_data]

    @property
    def replaced_flags(self) -> set[str]:
        """The settings in whose place there is an object."""
        objects = {name: vars(self)[name] for name in ["model", "train_data", "valid_data", "test_data"]}
        objects |= {"task": self.task or self.forward_step, "data_path": self.train_data}
        objects |= {"end_of_epoch_callback": self.end_of_epoch_callback}
        return {name for name, value in objects.items() if value is not None}

    @property
    def has_datasets(self) -> bool:
        return any(dataset is not None for dataset in self.datasets)

    @property
    def scorer(self) -> Scorer | None:
        return None if self.end_of_epoch_callback is None else Scorer(self.end_of_epoch_callback)

    def completed(self, choices: Choices) -> "UserCode":
        """Return this with the code that the flags name, and with a task whichever way that was given."""
        model = self.model
        if model is None and (named := choices.get("model")) and ":" in named.value:
            model = import_named(named.value, "--model")
        task = self.task
        if task is None and (named := choices.get("task")) and named.value not in ("lm", *TABLE_TASKS):
            task = import_named(named.value, "--task")
        scorer = self.end_of_epoch_callback
        if scorer is None and (named := choices.get("end_of_epoch_callback")):
            scorer = import_named(named.value, "--end-of-epoch-callback")
        if scorer is not None:
            Scorer(scorer)  # which refuses one that can't be called
        task = as_task(task, self.forward_step)
        for callback in self.callbacks:
            check_instance(callback, Callback)
        objects = [self.model, self.task, self.forward_step, self.collate_fn, self.train_data]
        has_objects = any(each is not None for each in objects)
        return replace(self, model=model, task=task, end_of_epoch_callback=scorer, has_objects=has_objects)

    def model_source(self, weights: StoredModel | None) -> ModelSource:
        """Return the source of the model that trains: the user's, else that of its weights, else the built-in one."""
        stored = weights.model_source if weights else BuiltInSource()
        if self.model is not None:
            return UsersSource(self.model, stored.transformers_config)
        return stored if stored.is_buildable else BuiltInSource()


def build_seeded(source: ModelSource, settings: ModelSettings, labels: list[str] | None, seed: int) -> nn.Module:
    """Build a model, so that a builder which draws its own weights draws the same each time."""
    seed_host_generators(derive_seed(seed, "model"))
    return source.build(settings, labels)


def phases_of(task: Task, model: nn.Module) -> list[Phase]:
    """Return the task's phases, unless they do not divide the model's weights among them."""
    phases = list(task.phases(model))
    kind = type(task).__name__
    if not phases or not all(isinstance(phase, Phase) for phase in phases):
        raise InputError(f"{kind}.phases must return a list of one or more megatrain.Phase")
    names = [phase.name for phase in phases]
    if len(names) > 1 and not (len(set(names)) == len(names) and all(map(_PHASE_NAME.fullmatch, names))):
        raise InputError(f"{kind} names its phases {names}; give each its own of up to 30 letters, digits, _ and -")
    owners: dict[nn.Parameter, str] = {}
    for phase in phases:
        if phase.module not in set(model.modules()):
            raise InputError(f"the module of phase {phase.name} is no part of the model; put all in an nn.ModuleDict")
        if not any(parameter.requires_grad for parameter in phase.module.parameters()):
            raise InputError(f"phase {phase.name} has no trainable parameter; remove it, or freeze less")
        for name, parameter in phase.module.named_parameters():
            if (owner := owners.setdefault(parameter, phase.name)) != phase.name:
                raise InputError(f"{name} of phase {phase.name} is also phase {owner}'s; give it to one of them")
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and parameter not in owners:
            raise InputError(f"no phase of {kind} trains {name}; add one, or freeze it with requires_grad_(False)")
    return phases
