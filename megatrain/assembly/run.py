"""A run from start to end. Everything is checked before anything in the run folder is touched."""

import math
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from torch.utils.data import default_collate

from megatrain import hardware
from megatrain.assembly.callbacks import Callbacks
from megatrain.assembly.engine import Machinery, running_engine
from megatrain.assembly.forecast import minding_memory
from megatrain.assembly.job import Job
from megatrain.assembly.origin import Origin
from megatrain.assembly.plan import Plan
from megatrain.assembly.summary import closing_line, identity, start_lines, summary
from megatrain.callbacks.archive import Archive
from megatrain.checkpoint.run_folder import RunFolder
from megatrain.config.ranges import parse_ranges
from megatrain.config.settings import CheckpointSettings
from megatrain.convert.bases import keep_base
from megatrain.data.batches import Dealer, TrainingBatches
from megatrain.data.streams import StreamBatches
from megatrain.distributed import Ranks, report_of
from megatrain.engine.backends import Backend
from megatrain.files import writing_to
from megatrain.metrics.journal import Journal
from megatrain.metrics.wandb_mirror import WandbMirror
from megatrain.supervision.signals import stopping_on_signals
from megatrain.supervision.watchdog import Watchdog
from megatrain.training.skipping import Skipping
from megatrain.training.trainer import Trainer


@dataclass(frozen=True)
class Result:
    iteration: int
    skipped_iterations: int
    best_iteration: int | None
    best_scores: dict[str, float] | None
    test_scores: dict[str, float] | None


def train(plan: Plan, job: Job) -> Result:
    ranks, journal, guards = job.ranks, job.journal, plan.settings.guards
    watchdog = Watchdog(ranks, guards.distributed_timeout_minutes, journal.note)
    if gives_back := hardware.gives_memory_back(ranks.device.type, plan.settings.engine.zero_stage, ranks.size):
        hardware.return_freed_memory()
    with watchdog, minding_memory(plan, ranks, journal.say), running_engine(plan, ranks, journal.say) as machinery:
        watchdog.relieve_torch()  # again, for the groups that DeepSpeed has made
        journal.say(*summary(plan, machinery, ranks), *start_lines(plan))
        if ranks.device.type == "cpu" and not gives_back:
            hardware.keep_freed_memory()

        archive, data, training = _archive(plan, machinery, ranks, journal), plan.data, plan.settings.training
        collate = plan.own.collate_fn or data.collate or default_collate
        dealer = Dealer(ranks, training.micro_batch_size, collate, machinery.backend.mesh.data)
        callbacks = Callbacks(plan, machinery, dealer, archive, job)
        trainer = Trainer(
            model=machinery.model,
            engine=machinery.engine,
            batches=_batches(plan, dealer),
            callbacks=list(callbacks),
            timers=machinery.timers,
            ranks=ranks,
            train_iters=training.train_iters,
            tokens_per_sample=data.tokens_per_sample,
            skipping=Skipping(guards.ignore_grad_norm or math.inf, parse_ranges(guards.skip_iterations)),
        )
        _restore(trainer, plan.origin, plan.settings.checkpoints)
        _open_folder(plan, machinery, archive, trainer, job)
        if trainer.is_complete:
            length = "--epochs" if plan.by_epochs else "--train-iters"
            journal.say(f"nothing is left to train, so no new setting of training is used; raise {length} to go on")
        with closing(trainer.batches), closing(callbacks), stopping_on_signals(trainer.stop, ranks.is_first):
            _run(trainer, machinery.backend, archive, journal)

    callbacks.check()
    progress, best = trainer.progress, callbacks.best
    if trainer.is_complete:
        journal.record("end", iteration=progress.iteration)
    journal.say(closing_line(trainer, best, saved=archive is not None))
    return Result(progress.iteration, progress.skipped_iterations, best.iteration, best.scores, callbacks.test.scores)


def _batches(plan: Plan, dealer: Dealer) -> TrainingBatches | StreamBatches:
    data, settings, training = plan.data, plan.settings, plan.settings.training
    if data.stream:
        if settings.guards.max_rollbacks:
            data.stream.check_repeats()
        epochs = 1 if not plan.by_epochs else None if training.train_iters else settings.finetuning.epochs
        return StreamBatches(
            data.stream, dealer, training.seed, training.gradient_accumulation_steps, epochs, plan.by_epochs
        )
    course = data.course(training, plan.by_epochs)
    return TrainingBatches(course, dealer, training.seed, settings.data.num_workers, data.tokens_per_sample > 0)


def _run(trainer: Trainer, backend: Backend, archive: Archive | None, journal: Journal) -> None:
    try:
        waiting = partial(trainer.timers, "communication", on_host=True)
        with trainer.timers.running(), trainer.ranks.timed(waiting), backend.timing_collectives(trainer.timers):
            trainer.train()
    except Exception as error:
        journal.note(f"megatrain: error: {report_of(error)[1]}")
        if archive:
            archive.let_writes_end()
        raise


def _archive(plan: Plan, machinery: Machinery, ranks: Ranks, journal: Journal) -> Archive | None:
    save, tokenizer = plan.settings.checkpoints.save, plan.data.tokenizer
    if not save:
        return None
    attachments = {tokenizer.file_name: tokenizer.content()} if tokenizer else {}
    run, in_base = RunFolder(save), machinery.base.stored_names if machinery.base else set()
    buffer_bytes = plan.settings.checkpoints.save_buffer_mb * 2**20
    return Archive(run, identity(plan, machinery, run.path, ranks), attachments, in_base, journal, buffer_bytes)


def _restore(trainer: Trainer, origin: Origin, settings: CheckpointSettings) -> None:
    """The engine already has the weights."""
    if checkpoint := origin.checkpoint:
        state = checkpoint.manifest.state
        trainer.engine.load_optimizer(origin.moments(settings), state["phases"])
        trainer.engine.load_averages(checkpoint, checkpoint.manifest.tensors)
        trainer.load_state_dict(state)
    if origin.weights:
        origin.weights.close()


def _open_folder(plan: Plan, machinery: Machinery, archive: Archive | None, trainer: Trainer, job: Job) -> None:
    origin, ranks, journal, iteration = plan.origin, job.ranks, job.journal, trainer.progress.iteration
    folder = archive.run.path if archive else None
    tensorboard = folder / "tensorboard" if folder else None
    if named := plan.settings.reports.tensorboard_dir:
        tensorboard = Path(named).expanduser()
    if archive and origin.checkpoint and trainer.is_complete and not origin.is_resumed_in(str(folder)):
        places = {name: archive.identity["settings"][name] for name in ("save", "load", "test_data")}
        archive.identity["settings"] = origin.checkpoint.settings | places  # the weights are only copied
    with ranks.together():
        if ranks.is_first and archive:
            with writing_to(archive.run.path / "config.json", "--save"):
                job.claim(archive.run)
                if not (origin.is_resumed_in(plan.settings.checkpoints.save) and archive.run.read_config()):
                    archive.run.write_config(archive.identity)
                archive.run.clear_drafts()
                if machinery.base:
                    keep_base(machinery.base.model, archive.run)
                for damaged in origin.damaged:
                    if origin.checkpoint and damaged.parent == folder:
                        journal.say(f"  it is set aside as {archive.run.set_aside(damaged, 'damaged')}")
        if ranks.is_first and tensorboard:
            with writing_to(tensorboard, "--tensorboard-dir" if named else "--save"):
                journal.open(folder, tensorboard, iteration + 1)
        if ranks.is_first and plan.settings.reports.wandb_project:
            journal.mirror = WandbMirror(plan.settings.reports, plan.settings.flat(), folder)
    if origin.checkpoint:
        changed = {} if trainer.is_complete else origin.changes(plan.settings.flat())
        journal.record(
            "resume", iteration=iteration, checkpoint=origin.checkpoint.name, ranks=ranks.size, changed=changed
        )
