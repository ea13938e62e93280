"""A run from start to end. Everything is checked before anything in the run folder is touched."""

from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from torch import nn
from torch.utils.data import default_collate

from megatrain import hardware
from megatrain.assembly.engine import Machinery, running_engine
from megatrain.assembly.plan import Plan
from megatrain.assembly.summary import closing_line, identity, start_lines, summary
from megatrain.callbacks.best_model import BestModel, Selection
from megatrain.callbacks.best_test import BestTest
from megatrain.callbacks.epoch_scores import EpochScores
from megatrain.callbacks.exit_conditions import ExitConditions
from megatrain.callbacks.interval_log import IntervalLog
from megatrain.callbacks.memory_report import MemoryReport
from megatrain.callbacks.progress_bar import ProgressBar
from megatrain.callbacks.saving import Archive, Saving
from megatrain.callbacks.validation import ClosingTest, Validation
from megatrain.checkpoint.run_folder import RunFolder
from megatrain.data.batches import Dealer, EvaluationBatches, TrainingBatches
from megatrain.data.blend import Blend
from megatrain.distributed import Ranks
from megatrain.files import writing_to
from megatrain.metrics.journal import Journal
from megatrain.training.callback import Callback
from megatrain.training.context import Context
from megatrain.training.trainer import Trainer


@dataclass(frozen=True)
class Result:
    iteration: int
    skipped_iterations: int
    best_iteration: int | None
    best_scores: dict[str, float] | None
    test_scores: dict[str, float] | None


def train(plan: Plan, ranks: Ranks, journal: Journal, started: float) -> Result:
    with running_engine(plan, ranks, journal.say) as machinery:
        journal.say(*summary(plan, machinery, ranks), *start_lines(plan))
        if ranks.device.type == "cpu":
            hardware.keep_freed_memory()
        return _Run(plan, machinery, ranks, journal, started).train()


_Scoring = tuple[BestModel, Callback | None, ClosingTest | BestTest]


def _tasks_scores(model: nn.Module, epoch: int, context: Context) -> dict[str, float]:
    """The default end-of-epoch callback."""
    return context.evaluate(context.valid_data).scores


class _Run:
    def __init__(self, plan: Plan, machinery: Machinery, ranks: Ranks, journal: Journal, started: float) -> None:
        self._plan, self._ranks, self._journal = plan, ranks, journal
        settings, data = plan.settings, plan.data
        training, reports, checkpoints = settings.training, settings.reports, settings.checkpoints
        self._dealer = Dealer(ranks, training.micro_batch_size, plan.own.collate_fn or data.collate or default_collate)

        self._archive = None
        if checkpoints.save:
            attachments = {data.tokenizer.file_name: data.tokenizer.content()} if data.tokenizer else {}
            self._archive = Archive(RunFolder(checkpoints.save), identity(plan, ranks), attachments, journal)
        saving = None
        if self._archive:
            saving = Saving(
                self._archive, checkpoints.save_interval, settings.finetuning.save_epoch, checkpoints.keep_last
            )
        self._best, scoring, self._test = (
            self._by_epochs(machinery, saving) if plan.by_epochs else self._by_iterations()
        )
        self._bar = ProgressBar()
        callbacks = [
            self._bar,
            IntervalLog(journal, reports.log_interval, plan.flops_per_token),
            MemoryReport(journal, reports.log_interval),
            self._best,
            scoring,
            *plan.own.callbacks,
            ExitConditions(training.exit_interval, training.exit_duration_in_mins, started),
            saving,
            self._test,
        ]
        batches = TrainingBatches(
            data.training,
            self._dealer,
            training.global_batch_size,
            training.seed,
            processes=settings.data.num_workers,
            thread_safe=data.tokens_per_sample > 0,
            epoch_size=len(data.training.sources[0]) if plan.by_epochs else None,
        )
        self._trainer = Trainer(
            model=machinery.model,
            engine=machinery.engine,
            batches=batches,
            callbacks=[callback for callback in callbacks if callback is not None],
            timers=machinery.timers,
            ranks=ranks,
            train_iters=training.train_iters,
            tokens_per_sample=data.tokens_per_sample,
        )

    def train(self) -> Result:
        trainer, best = self._trainer, self._best
        self._restore()
        self._open_folder()
        if trainer.is_complete:
            flag = "--epochs" if self._plan.by_epochs else "--train-iters"
            self._journal.say(f"nothing is left to train; raise {flag} to go on")
        with closing(trainer.batches), closing(self._bar):
            trainer.train()

        progress = trainer.progress
        self._journal.say(closing_line(trainer, best, saved=self._archive is not None))
        return Result(progress.iteration, progress.skipped_iterations, best.iteration, best.scores, self._test.scores)

    def _by_iterations(self) -> _Scoring:
        data, interval = self._plan.data, self._plan.settings.reports.eval_interval
        batches = self._held_out(data.validation)
        best = BestModel(self._archive, self._plan.origin.resumed_run, len(batches) if batches else None, Selection())
        test = ClosingTest(self._journal, self._held_out(data.test), self._archive.run if self._archive else None)
        return best, Validation(self._journal, batches, interval) if batches else None, test

    def _by_epochs(self, machinery: Machinery, saving: Saving | None) -> _Scoring:
        plan, settings, (validation, test) = self._plan, self._plan.settings.finetuning, self._plan.data.held_out
        assert plan.own.task is not None
        context = Context(
            plan.data.tokenizer, validation, test, machinery.model, plan.own.task, machinery.engine, self._dealer
        )
        selection = Selection(settings.validation_metric, settings.validation_mode)
        best = BestModel(self._archive, plan.origin.resumed_run, plan.data.validation_fingerprint, selection)
        scorer, scoring = plan.own.end_of_epoch_callback or (None if validation is None else _tasks_scores), None
        if scorer is not None:
            scoring = EpochScores(
                scorer, context, best, self._journal, settings.eval_epoch, settings.early_stopping_patience, saving
            )
        return best, scoring, BestTest(context, best, self._archive, self._journal)

    def _held_out(self, blend: Blend | None) -> EvaluationBatches | None:
        samples = self._plan.settings.reports.eval_iters * self._plan.settings.training.global_batch_size
        return EvaluationBatches(blend, self._dealer, samples) if blend and samples else None

    def _restore(self) -> None:
        origin = self._plan.origin
        if checkpoint := origin.checkpoint:
            state, moments = checkpoint.manifest.state, checkpoint if checkpoint.has_optimizer_state else None
            self._trainer.engine.load_optimizer(moments, *state["phases"])
            self._trainer.load_state_dict(state)
        if origin.weights:
            origin.weights.close()

    def _open_folder(self) -> None:
        archive, origin, iteration = self._archive, self._plan.origin, self._trainer.progress.iteration
        folder = archive.run.path if archive else None
        named = self._plan.settings.reports.tensorboard_dir
        tensorboard = folder / "tensorboard" if folder else None
        if named:
            tensorboard = Path(named).expanduser()
        with self._ranks.together():
            if self._ranks.is_first and archive:
                with writing_to(archive.run.path / "config.json", "--save"):
                    archive.run.write_config(archive.identity)
                    archive.run.clear_drafts()
                    for damaged in origin.damaged:
                        if damaged.parent == folder:
                            self._journal.say(f"  it is set aside as {archive.run.set_aside(damaged, 'damaged')}")
            if self._ranks.is_first and tensorboard:
                with writing_to(tensorboard, "--tensorboard-dir" if named else "--save"):
                    self._journal.open(folder, tensorboard, iteration + 1)
        if origin.checkpoint:
            self._journal.record(
                "resume", iteration=iteration, checkpoint=str(origin.checkpoint.folder), ranks=self._ranks.size
            )
