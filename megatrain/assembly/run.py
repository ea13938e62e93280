"""A run from start to end. Everything is checked before anything in the run folder is touched."""

import math
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from torch.utils.data import default_collate

from megatrain.assembly.callbacks import Callbacks
from megatrain.assembly.engine import ModelBundle, running_engine
from megatrain.assembly.forecast import minding_memory
from megatrain.assembly.job import Job
from megatrain.assembly.plan import Plan
from megatrain.assembly.start_point import StartPoint
from megatrain.assembly.summary import closing_line, identity, start_lines, summary
from megatrain.callbacks.checkpoint_manager import CheckpointManager
from megatrain.checkpoint.run_folder import RunFolder
from megatrain.config.ranges import parse_ranges
from megatrain.config.settings import CheckpointSettings
from megatrain.convert.bases import keep_base
from megatrain.data.batches import BatchSharder, TrainingBatches
from megatrain.data.streams import StreamBatches
from megatrain.distributed.ranks import Ranks, report_of
from megatrain.engine.backends import Backend
from megatrain.monitor.run_logger import RunLogger
from megatrain.monitor.wandb_mirror import WandbMirror
from megatrain.training.skipping import Skipping
from megatrain.training.trainer import Trainer
from megatrain.utils import hardware
from megatrain.utils.files import writing_to
from megatrain.watchdog.signals import stopping_on_signals
from megatrain.watchdog.watchdog import Watchdog


@dataclass(frozen=True)
class Result:
    iteration: int
    skipped_iterations: int
    best_iteration: int | None
    best_scores: dict[str, float] | None
    test_scores: dict[str, float] | None


def train(plan: Plan, job: Job) -> Result:
    ranks, logger, guards = job.ranks, job.logger, plan.settings.guards
    watchdog = Watchdog(ranks, guards.distributed_timeout_minutes, logger.note)
    if gives_back := hardware.gives_memory_back(ranks.device.type, plan.settings.engine.zero_stage, ranks.size):
        hardware.return_freed_memory()
    with watchdog, minding_memory(plan, ranks, logger.say), running_engine(plan, ranks, logger.say) as bundle:
        watchdog.relieve_torch()  # again, for the groups that DeepSpeed has made
        logger.say(*summary(plan, bundle, ranks), *start_lines(plan))
        if ranks.device.type == "cpu" and not gives_back:
            hardware.keep_freed_memory()

        checkpoints, data, training = _checkpoints(plan, bundle, ranks, logger), plan.data, plan.settings.training
        collate = plan.own.collate_fn or data.collate or default_collate
        sharder = BatchSharder(ranks, training.micro_batch_size, collate, bundle.backend.mesh.data)
        callbacks = Callbacks(plan, bundle, sharder, checkpoints, job)
        trainer = Trainer(
            model=bundle.model,
            engine=bundle.engine,
            batches=_batches(plan, sharder),
            callbacks=list(callbacks),
            timers=bundle.timers,
            ranks=ranks,
            train_iters=training.train_iters,
            tokens_per_sample=data.tokens_per_sample,
            skipping=Skipping(guards.ignore_grad_norm or math.inf, parse_ranges(guards.skip_iterations)),
        )
        _restore(trainer, plan.start_point, plan.settings.checkpoints)
        _open_folder(plan, bundle, checkpoints, trainer, job)
        if trainer.is_complete:
            length = "--epochs" if plan.by_epochs else "--train-iters"
            logger.say(f"nothing is left to train, so no new setting of training is used; raise {length} to go on")
        with closing(trainer.batches), closing(callbacks), stopping_on_signals(trainer.stop, ranks.is_first):
            _run(trainer, bundle.backend, checkpoints, logger)

    callbacks.check()
    progress, best = trainer.progress, callbacks.best
    if trainer.is_complete:
        logger.record("end", iteration=progress.iteration)
    logger.say(closing_line(trainer, best, saved=checkpoints is not None))
    return Result(progress.iteration, progress.skipped_iterations, best.iteration, best.scores, callbacks.test.scores)


def _batches(plan: Plan, sharder: BatchSharder) -> TrainingBatches | StreamBatches:
    data, settings, training = plan.data, plan.settings, plan.settings.training
    if data.stream:
        if settings.guards.max_rollbacks:
            data.stream.check_repeats()
        epochs = 1 if not plan.by_epochs else None if training.train_iters else settings.finetuning.epochs
        return StreamBatches(
            data.stream, sharder, training.seed, training.gradient_accumulation_steps, epochs, plan.by_epochs
        )
    data_schedule = data.data_schedule(training, plan.by_epochs)
    return TrainingBatches(data_schedule, sharder, training.seed, settings.data.num_workers, data.tokens_per_sample > 0)


def _run(trainer: Trainer, backend: Backend, checkpoints: CheckpointManager | None, logger: RunLogger) -> None:
    try:
        waiting = partial(trainer.timers, "communication", on_host=True)
        with trainer.timers.running(), trainer.ranks.timed(waiting), backend.timing_collectives(trainer.timers):
            trainer.train()
    except Exception as error:
        logger.note(f"megatrain: error: {report_of(error)[1]}")
        if checkpoints:
            checkpoints.let_writes_end()
        raise


def _checkpoints(plan: Plan, bundle: ModelBundle, ranks: Ranks, logger: RunLogger) -> CheckpointManager | None:
    save, tokenizer = plan.settings.checkpoints.save, plan.data.tokenizer
    if not save:
        return None
    attachments = {tokenizer.file_name: tokenizer.content()} if tokenizer else {}
    run, in_base = RunFolder(save), bundle.base.stored_names if bundle.base else set()
    buffer_bytes = plan.settings.checkpoints.save_buffer_mb * 2**20
    return CheckpointManager(run, identity(plan, bundle, run.path, ranks), attachments, in_base, logger, buffer_bytes)


def _restore(trainer: Trainer, start_point: StartPoint, settings: CheckpointSettings) -> None:
    """The engine already has the weights."""
    if checkpoint := start_point.checkpoint:
        state = checkpoint.manifest.state
        trainer.engine.load_optimizer(start_point.moments(settings), state["phases"])
        trainer.engine.load_averages(checkpoint, checkpoint.manifest.tensors)
        trainer.load_state_dict(state)
    if start_point.weights:
        start_point.weights.close()


def _open_folder(
    plan: Plan, bundle: ModelBundle, checkpoints: CheckpointManager | None, trainer: Trainer, job: Job
) -> None:
    start_point, ranks, logger, iteration = plan.start_point, job.ranks, job.logger, trainer.progress.iteration
    folder = checkpoints.run.path if checkpoints else None
    tensorboard = folder / "tensorboard" if folder else None
    if named := plan.settings.reports.tensorboard_dir:
        tensorboard = Path(named).expanduser()
    if checkpoints and start_point.checkpoint and trainer.is_complete and not start_point.is_resumed_in(str(folder)):
        places = {name: checkpoints.identity["settings"][name] for name in ("save", "load", "test_data")}
        checkpoints.identity["settings"] = start_point.checkpoint.settings | places  # the weights are only copied
    with ranks.together():
        if ranks.is_first and checkpoints:
            with writing_to(checkpoints.run.path / "config.json", "--save"):
                job.claim(checkpoints.run)
                if not (start_point.is_resumed_in(plan.settings.checkpoints.save) and checkpoints.run.read_config()):
                    checkpoints.run.write_config(checkpoints.identity)
                checkpoints.run.clear_drafts()
                if bundle.base:
                    keep_base(bundle.base.model, checkpoints.run)
                for damaged in start_point.damaged:
                    if start_point.checkpoint and damaged.parent == folder:
                        logger.say(f"  it is set aside as {checkpoints.run.set_aside(damaged, 'damaged')}")
        if ranks.is_first and tensorboard:
            with writing_to(tensorboard, "--tensorboard-dir" if named else "--save"):
                logger.open(folder, tensorboard, iteration + 1)
        if ranks.is_first and plan.settings.reports.wandb_project:
            logger.mirror = WandbMirror(plan.settings.reports, plan.settings.flat(), folder)
    if start_point.checkpoint:
        changed = {} if trainer.is_complete else start_point.changes(plan.settings.flat())
        logger.record(
            "resume", iteration=iteration, checkpoint=start_point.checkpoint.name, ranks=ranks.size, changed=changed
        )
