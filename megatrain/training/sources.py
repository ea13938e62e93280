"""Finds the teacher and the reference that a run depends on, and keeps those and its base in its folder."""

from contextlib import suppress

from megatrain.checkpoint.checks import check_seen_by_all
from megatrain.checkpoint.finding import followed
from megatrain.checkpoint.reader import Checkpoint
from megatrain.checkpoint.run_folder import BASE, TEACHER, RunFolder
from megatrain.convert.bases import Base
from megatrain.convert.loading import open_source, open_weights
from megatrain.convert.sources import Source, Wanted, keep_source
from megatrain.distributed.ranks import Ranks
from megatrain.errors import InputError
from megatrain.tasks.registry import has_reference
from megatrain.training.job import Job
from megatrain.training.lineage import starts_of
from megatrain.training.run_spec import RunSpec


def open_teacher(name: str, resumed: Checkpoint | None, ranks: Ranks) -> Source:
    """Open `--teacher`. On a resume, the same name means the weights that it meant before."""
    record = resumed.manifest.run.get("teacher") if resumed else None
    if resumed and record and followed(resumed.settings["teacher"]).resolve() == followed(name).resolve():
        return open_source(resumed, Wanted("its teacher", TEACHER, record), ranks, name)
    check_seen_by_all(name, "--teacher", ranks)
    return Source.of(open_weights(name, "--teacher", ranks)[0])


def open_reference(checkpoint: Checkpoint, ranks: Ranks) -> Source:
    """Open the weights that a run began with, which its task compares the model with."""
    start = starts_of(checkpoint)["load_pretrained"]
    wanted = Wanted("its reference model", BASE, start, as_is=checkpoint.is_unconverted)
    return open_source(checkpoint, wanted, ranks, start["name"])


def keep_sources(run_spec: RunSpec, base: Base | None, run: RunFolder, job: Job) -> None:
    """Copy into the run folder what it lacks. A base is the reference too. All ranks call this."""
    start_point = run_spec.start_point
    pretrained = base.source if base else None
    lacks_reference = has_reference(run_spec.settings.training.task) and not pretrained
    if lacks_reference and start_point.pretrained:
        pretrained = Source.of(start_point.pretrained)
    elif lacks_reference and start_point.checkpoint:
        with suppress(InputError):  # a resume has its scores, and needs the model only for new pairs
            pretrained = open_reference(start_point.checkpoint, job.ranks)
    for name, source in [(BASE, pretrained), (TEACHER, run_spec.teacher)]:
        if source:
            keep_source(source, run, name, job.ranks, job.logger.say)
