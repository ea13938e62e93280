"""What a run is built from. The loop and the callbacks never see it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from megatrain.config.phases import resolve_phases
from megatrain.config.resolve import Request
from megatrain.config.settings import PhaseSettings, Settings
from megatrain.config.stages import Span
from megatrain.contracts import Phase, Task
from megatrain.convert.sources import Source
from megatrain.data.schedule import Position, samples_in_run
from megatrain.models.model_source import ModelSource
from megatrain.tasks.harness.benchmarks import Benchmarks
from megatrain.tasks.lm import LanguageModelling
from megatrain.tasks.run_data import RunData
from megatrain.tasks.table_task import ComparingTask
from megatrain.training.resume import StartPoint
from megatrain.training.trainer import Interval
from megatrain.training.user_code import UserCode


@dataclass(frozen=True)
class RunSpec:
    asked: Request  # by the user, and by a resumed run's flags
    request: Request  # the same, with the defaults that the stored state and the data give
    resolver: Callable[[Request], Settings]
    settings: Settings
    code: UserCode
    model_source: ModelSource
    start_point: StartPoint
    data: RunData
    teacher: Source | None
    benchmarks: Benchmarks | None
    span: Span  # of its stage

    @property
    def has_next_stage(self) -> bool:
        return self.last_iteration < self.settings.training.train_iters

    @property
    def last_iteration(self) -> int:
        """That of its stage."""
        train_iters = self.settings.training.train_iters
        return min(self.span.last or train_iters, train_iters)

    @property
    def settled_since(self) -> int:
        """The iteration after which neither the stage nor the length has changed."""
        return max([self.span.after, *(each["iteration"] for each in self.data.past.lengths)])

    @property
    def task(self) -> Task:
        """The user's task, or else the one that the data brings."""
        assert self.code.task is not None
        return self.data.task if self.data.task and type(self.code.task) is LanguageModelling else self.code.task

    @property
    def counts_bytes(self) -> bool:
        """Whether the loss is that of each next token of a text, and so gives bits per byte."""
        return bool(self.data.tokenizer and self.data.tokens_per_sample) and type(self.task) is LanguageModelling

    @property
    def has_scores(self) -> bool:
        return bool(self.data.validation or self.code.scorer or self.benchmarks)

    @property
    def validation_interval(self) -> Interval:
        """A run of epochs validates inside them only if it is asked to."""
        iterations = self.settings.reports.eval_interval
        if not self.data.has_epochs:
            return Interval(iterations)
        is_asked = "eval_interval" in self.request.choices
        return Interval(iterations if is_asked else None, self.settings.finetuning.eval_epoch)

    @property
    def reference_fingerprint(self) -> str | None:
        """That of the weights which the task compares the model with, if it does. All ranks must ask."""
        starts = self.start_point.lineage["started_from"] if isinstance(self.task, ComparingTask) else None
        return starts["load_pretrained"]["fingerprint"] if starts else None

    def with_engine(self, **values: Any) -> "RunSpec":
        return replace(self, settings=replace(self.settings, engine=replace(self.settings.engine, **values)))

    def settings_of(self, phases: Sequence[Phase]) -> list[PhaseSettings]:
        """Resolve the settings of each phase. Phases exist only once the model is built."""
        own = {phase.name: phase.settings for phase in phases}
        return resolve_phases(self.request, self.resolver, own, self.has_scores)

    @property
    def has_fixed_shapes(self) -> bool:
        training = self.settings.training
        has_short_passes = any(size % training.micro_batch_size for size in training.rampup_batch_size[:2])
        return self.data.tokens_per_sample > 0 and not self.settings.model.block_lm and not has_short_passes

    @property
    def flops_per_token(self) -> int | None:
        """The FLOPs for each token, if they are known and the samples are packed text."""
        length = self.data.tokens_per_sample
        return (length and self.model_source.flops_per_token(self.settings.model, length)) or None

    @property
    def flops(self) -> int:
        """The FLOPs of the whole run, or 0 if they are not known."""
        length = self.data.tokens_per_sample or self.data.tokens_per_row
        per_token = self.model_source.flops_per_token(self.settings.model, length) if length else 0
        return per_token * samples_in_run(self.settings.training) * length

    @property
    def samples_by_source(self) -> list[float]:
        """The samples of each source by the end of this stage, with those of earlier blends and batch sizes."""
        schedule = self.data.data_schedule(self.settings.training)
        manifest = self.start_point.checkpoint.manifest if self.start_point.checkpoint else None
        position = Position(manifest.iteration, manifest.state["data"]["cursors"]) if manifest else Position(0, [])
        return schedule.samples_by_the_end(position, self.last_iteration)

    @property
    def passes(self) -> list[float]:
        """How often the run has passed over each source by then."""
        length = self.data.tokens_per_sample or 1
        pairs = enumerate(zip(self.samples_by_source, self.data.training.sources, strict=True))
        return [self.data.past.tokens_in(taken, length, number) / length / len(own) for number, (taken, own) in pairs]
