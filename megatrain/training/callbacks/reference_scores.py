"""Gives `dpo` its reference model's scores, which are computed once and kept in the run folder."""

import json
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from megatrain.checkpoint.run_folder import REFERENCE_SCORES, RunFolder
from megatrain.checkpoint.stored_model import StoredModel
from megatrain.config.settings import Settings
from megatrain.convert.loading import open_weights
from megatrain.data.batches import BatchSharder
from megatrain.distributed.ranks import Ranks
from megatrain.engine.objective import Replicas
from megatrain.errors import InputError
from megatrain.monitor.run_logger import RunLogger
from megatrain.storage.paths import content_of, is_file
from megatrain.tasks.dpo.task import DPOTask
from megatrain.tasks.table_task import Example
from megatrain.training.callback import Callback
from megatrain.training.callbacks.checkpoint_manager import CheckpointManager
from megatrain.training.context import Context
from megatrain.training.replica import is_worth_dividing, load_replica
from megatrain.training.trainer import Trainer
from megatrain.utils import hardware
from megatrain.utils.files import write_atomically
from megatrain.utils.wording import counted

FORMAT_VERSION = 1


class ReferenceScores(Callback):
    """The reference is the model before its first step. For pairs that are new after that, it is loaded for a while.

    `start` is the run's record of its pretrained weights, and `folders` the runs that may have kept their scores.
    """

    def __init__(
        self,
        task: DPOTask,
        sets: Sequence[Iterable[Example]],
        start: dict[str, Any],
        folders: Sequence[RunFolder],
        context: Context,
        checkpoints: CheckpointManager | None,
        logger: RunLogger,
        settings: Settings,
    ) -> None:
        self._task = task
        self._sets = sets
        self._start = start
        self._folders = folders
        self._context = context
        self._checkpoints = checkpoints
        self._logger = logger
        self._pairs_in_a_batch = settings.training.micro_batch_size
        self._dtype = hardware.DTYPES[settings.engine.precision]

    def on_train_begin(self, trainer: Trainer) -> None:
        task, ranks = self._task, trainer.ranks
        paths = [folder.path / REFERENCE_SCORES for folder in self._folders]
        is_new = trainer.progress.iteration == 0
        with ranks.together():
            kept = read_scores(paths, self._start["fingerprint"]) if ranks.is_first else {}
        task.reference = ranks.share(kept)
        for examples in self._sets:  # each by itself, so that its batches are those of its evaluations
            if not (new := task.without_reference(examples)):
                continue
            self._logger.say(f"scoring {counted(len(new), 'pair')} with the reference model")
            with trainer.timers("evaluation", on_host=True):
                if is_new:
                    with trainer.engine.evaluating():
                        task.add_reference(new, self._context, self._pairs_in_a_batch)
                else:
                    add_stored_reference(
                        task, new, open_reference(self._start, ranks), self._dtype, ranks, self._pairs_in_a_batch
                    )
        if self._checkpoints:
            self._checkpoints.change(trainer, partial(_write, task.reference, self._start["fingerprint"]))


def open_reference(start: dict[str, Any], ranks: Ranks) -> StoredModel:
    """Open the weights that a run began with, given its record of them."""
    problem = "now holds other weights"
    for name in dict.fromkeys([start["location"], start["name"]]):
        try:
            stored, _ = open_weights(name, "--load-pretrained", ranks)
        except InputError as error:
            problem = f"does not open ({error})"
            continue
        if stored.fingerprint(stored.shapes()) == start["fingerprint"]:
            return stored
    raise InputError(f"these pairs need the reference model, {start['location']}, which {problem}; put it back there")


def add_stored_reference(
    task: DPOTask, examples: list[Example], stored: StoredModel, dtype: torch.dtype, ranks: Ranks, pairs_in_a_batch: int
) -> None:
    """Score pairs with a stored model, which is in memory only meanwhile."""
    with ranks.together():
        highest = max(values.max() for each in examples for side in each["sequences"] for values in side.values())
        if highest >= stored.settings["vocab_size"] or stored.labels:
            raise InputError(f"the reference model {stored.name} can't score these pairs' tokens; give another")
        model = load_replica(stored, dtype, ranks, is_worth_dividing(stored, dtype, ranks))
    engine = Replicas(model, [], ranks, lambda: None)
    context = Context(None, None, None, model, task, engine, BatchSharder(ranks, pairs_in_a_batch, task.collate))
    task.add_reference(examples, context, pairs_in_a_batch)


def read_scores(paths: Iterable[Path], fingerprint: str) -> dict[int, Sequence[float]]:
    """Return the scores in the first of these files that has this model's. A damaged one is passed over."""
    for path in filter(is_file, paths):
        try:
            tensors = safetensors.torch.load(content_of(path))
            facts = json.loads(tensors["facts"].numpy().tobytes())
        except (safetensors.SafetensorError, KeyError, ValueError):
            continue
        if (version := facts["format_version"]) > FORMAT_VERSION:
            raise InputError(
                f"{path} has format version {version}, and this megatrain reads up to {FORMAT_VERSION}; upgrade it"
            )
        if facts["fingerprint"] == fingerprint:
            return dict(zip(tensors["keys"].tolist(), tensors["scores"].tolist(), strict=True))
    return {}


def _write(scores: dict[int, Sequence[float]], fingerprint: str, run: RunFolder) -> None:
    facts = json.dumps({"format_version": FORMAT_VERSION, "fingerprint": fingerprint}).encode()
    tensors = {"keys": torch.tensor(list(scores)), "scores": torch.tensor(list(scores.values()), dtype=torch.float32)}
    content = safetensors.torch.save(tensors | {"facts": torch.tensor(list(facts), dtype=torch.uint8)})
    write_atomically(run.path / REFERENCE_SCORES, content)
