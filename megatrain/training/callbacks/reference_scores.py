"""Gives a `ComparingTask` its reference model's scores, which are computed once and kept in the run folder."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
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


@dataclass
class ReferenceScores(Callback):
    """Scores the pairs with the model before its first step. For pairs that are new later, it loads that for a while.

    `fingerprint` is that model's. Scores that are damaged are computed again.
    """

    task: ComparingTask
    sets: Sequence[Iterable[Example]]
    fingerprint: str
    start_point: StartPoint
    context: Context
    checkpoints: CheckpointManager | None
    logger: RunLogger
    settings: Settings

    def on_train_begin(self, trainer: Trainer) -> None:
        task, ranks, batch_size = self.task, trainer.ranks, self.context.sharder.micro_batch_size
        folders = [self.checkpoints.run if self.checkpoints else None, self.start_point.resumed_run]
        paths = dict.fromkeys(folder.path / REFERENCE_SCORES for folder in folders if folder)
        resumed = self.start_point.checkpoint if trainer.progress.iteration else None
        with ranks.together():
            kept = read_scores(paths, self.fingerprint, self.logger.say) if ranks.is_first else {}
        task.reference = ranks.share(kept)
        for examples in self.sets:  # each by itself, so that its batches are those of its evaluations
            if not (new := task.without_reference(examples)):
                continue
            self.logger.say(f"scoring {counted(len(new), 'pair')} with the reference model")
            with trainer.timers("evaluation", on_host=True):
                if resumed:
                    stored = open_reference(resumed, ranks).model
                    stored.take_layers(self.settings.model.named_layers)
                    dtype = hardware.DTYPES[self.settings.engine.precision]
                    add_stored_reference(task, new, stored, dtype, ranks, batch_size)
                else:
                    with trainer.engine.evaluating():
                        task.add_reference(new, self.context, batch_size)
        if self.checkpoints:
            self.checkpoints.change(trainer, partial(_write, task.reference, self.fingerprint))


def add_stored_reference(
    task: ComparingTask, examples: Sequence[Example], stored: StoredModel, dtype: torch.dtype, ranks: Ranks, size: int
) -> None:
    """Score pairs, in batches of this `size`, with a stored model, which is in memory only meanwhile."""
    with ranks.together():
        highest = max(values.max() for each in examples for side in each["sequences"] for values in side.values())
        if highest >= stored.settings["vocab_size"] or stored.labels:
            raise InputError(f"the reference model {stored.name} can't score these pairs' tokens; give another")
        model = load_replica(stored, dtype, ranks, is_worth_dividing(stored, dtype, ranks))
    engine = Replicas(model, [], ranks, lambda: None)
    context = Context(None, None, None, BatchSharder(ranks, size, task.collate), model, task, engine)
    task.add_reference(examples, context, size)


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
