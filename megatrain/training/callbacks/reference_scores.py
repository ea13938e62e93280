"""Gives a `ComparingTask` its reference model's scores, which are computed once and kept in the run folder."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from megatrain.checkpoint.run_folder import REFERENCE_SCORES, RunFolder
from megatrain.checkpoint.stored_model import StoredModel
from megatrain.config.settings import Settings
from megatrain.data.batches import BatchSharder
from megatrain.distributed.ranks import Ranks
from megatrain.engine.objective import Replicas
from megatrain.errors import InputError
from megatrain.monitor.run_logger import RunLogger
from megatrain.storage.paths import content_of, is_file
from megatrain.tasks.table_task import ComparingTask, Example
from megatrain.training.callbacks.checkpoint_manager import CheckpointManager
from megatrain.training.context import Context
from megatrain.training.replica import is_worth_dividing, load_replica
from megatrain.training.resume import StartPoint
from megatrain.training.sources import open_reference
from megatrain.training.trainer import Callback, Trainer
from megatrain.utils import hardware
from megatrain.utils.files import check_format_version, json_digest, write_atomically
from megatrain.utils.wording import counted

FORMAT_VERSION = 2  # version 1 has no checksum


class ReferenceScores(Callback):
    """Scores the pairs with the model before its first step. For pairs that are new later, it loads that for a while.

    `fingerprint` is that model's. Scores that are damaged are computed again.
    """

    def __init__(
        self,
        task: ComparingTask,
        sets: Sequence[Iterable[Example]],
        fingerprint: str,
        start_point: StartPoint,
        context: Context,
        checkpoints: CheckpointManager | None,
        logger: RunLogger,
        settings: Settings,
    ) -> None:
        self._task = task
        self._sets = sets
        self._fingerprint = fingerprint
        self._start_point = start_point
        self._context = context
        self._checkpoints = checkpoints
        self._logger = logger
        self._layers = settings.model.named_layers
        self._pairs_in_a_batch = settings.training.micro_batch_size
        self._dtype = hardware.DTYPES[settings.engine.precision]

    def on_train_begin(self, trainer: Trainer) -> None:
        task, ranks = self._task, trainer.ranks
        folders = [self._checkpoints.run if self._checkpoints else None, self._start_point.resumed_run]
        paths = dict.fromkeys(folder.path / REFERENCE_SCORES for folder in folders if folder)
        resumed = self._start_point.checkpoint if trainer.progress.iteration else None
        with ranks.together():
            kept = read_scores(paths, self._fingerprint, self._logger.say) if ranks.is_first else {}
        task.reference = ranks.share(kept)
        for examples in self._sets:  # each by itself, so that its batches are those of its evaluations
            if not (new := task.without_reference(examples)):
                continue
            self._logger.say(f"scoring {counted(len(new), 'pair')} with the reference model")
            with trainer.timers("evaluation", on_host=True):
                if resumed:
                    stored = open_reference(resumed, ranks).model
                    stored.take_layers(self._layers)
                    add_stored_reference(task, new, stored, self._dtype, ranks, self._pairs_in_a_batch)
                else:
                    with trainer.engine.evaluating():
                        task.add_reference(new, self._context, self._pairs_in_a_batch)
        if self._checkpoints:
            self._checkpoints.change(trainer, partial(_write, task.reference, self._fingerprint))


def add_stored_reference(
    task: ComparingTask,
    examples: Sequence[Example],
    stored: StoredModel,
    dtype: torch.dtype,
    ranks: Ranks,
    pairs_in_a_batch: int,
) -> None:
    """Score pairs with a stored model, which is in memory only meanwhile."""
    with ranks.together():
        highest = max(values.max() for each in examples for side in each["sequences"] for values in side.values())
        if highest >= stored.settings["vocab_size"] or stored.labels:
            raise InputError(f"the reference model {stored.name} can't score these pairs' tokens; give another")
        model = load_replica(stored, dtype, ranks, is_worth_dividing(stored, dtype, ranks))
    engine = Replicas(model, [], ranks, lambda: None)
    context = Context(None, None, None, BatchSharder(ranks, pairs_in_a_batch, task.collate), model, task, engine)
    task.add_reference(examples, context, pairs_in_a_batch)


def read_scores(paths: Iterable[Path], fingerprint: str, say: Callable[[str], None]) -> dict[int, Sequence[float]]:
    """Return the scores in the first of these files that is whole, and has this model's."""
    for path in filter(is_file, paths):
        try:
            tensors = safetensors.torch.load(content_of(path))
            facts = json.loads(tensors["facts"].numpy().tobytes())
            check_format_version(path, version := facts["format_version"], FORMAT_VERSION)
            if version != 1 and facts["sha256"] != _checksum(tensors, facts["fingerprint"]):
                raise ValueError("it does not match its checksum")
            if facts["fingerprint"] == fingerprint:
                return dict(zip(tensors["keys"].tolist(), tensors["scores"].tolist(), strict=True))
        except InputError:
            raise
        except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
            say(f"warning: passing over {path}, which is damaged ({error})")
    return {}


def _checksum(tensors: Mapping[str, Tensor], fingerprint: str) -> str:
    return json_digest([fingerprint, tensors["keys"].tolist(), tensors["scores"].tolist()])


def _write(scores: dict[int, Sequence[float]], fingerprint: str, run: RunFolder) -> None:
    tensors = {"keys": torch.tensor(list(scores)), "scores": torch.tensor(list(scores.values()), dtype=torch.float32)}
    facts = {"format_version": FORMAT_VERSION, "fingerprint": fingerprint, "sha256": _checksum(tensors, fingerprint)}
    as_bytes = torch.tensor(list(json.dumps(facts).encode()), dtype=torch.uint8)
    write_atomically(run.path / REFERENCE_SCORES, safetensors.torch.save(tensors | {"facts": as_bytes}))
