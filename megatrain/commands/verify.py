"""`megatrain verify`."""

import json
import math
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict, replace
from itertools import groupby
from pathlib import Path

import torch

from megatrain.commands.training import carry_out
from megatrain.config.options import Choices, build, options_of
from megatrain.config.resolve import gather
from megatrain.config.settings import EngineSettings, ParallelSettings
from megatrain.config.tools import VerifySettings
from megatrain.errors import InputError, MegatrainError
from megatrain.utils.files import finite
from megatrain.verify.trials import TOLERANCES, Comparison, Trial, Trials, compare
from megatrain.verify.worker_pool import Curve, WorkerPool


def run(choices: Choices) -> None:
    settings = build(VerifySettings, choices)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise InputError("verify starts ranks of its own; run it with no launcher, and give --ranks")
    flags = {name: choice for name, choice in choices.items() if name not in options_of(VerifySettings)}
    request = gather(flags)
    stages = [0] if request.section(EngineSettings).engine == "ddp" else range(4)
    rank_counts = _rank_counts(settings, request.section(ParallelSettings).fewest_ranks)
    trials = Trials(request, rank_counts, sorted(set(settings.zero_stages or stages)))
    tolerance = settings.tolerance or TOLERANCES[trials.precision]
    with tempfile.TemporaryDirectory(prefix="megatrain-verify-") as folder:
        curves = dict(_train(trials, settings.iterations, Path(folder)))
    comparisons = [_compared(trial, trials, curves, tolerance) for trial in trials.all[1:]]

    failed = [each for each in comparisons if not each.passed]
    reference = trials.all[0]
    if settings.json:
        facts = {"passed": not failed, "tolerance": tolerance, "reference": str(reference)}
        print(json.dumps(facts | {"comparisons": [finite(asdict(each)) for each in comparisons]}))
    else:
        count = len(curves[reference].steps)
        print(f"The largest differences from {reference}, over {count} iterations in {trials.precision}:")
        width = max(56, *(len(each.name) for each in comparisons))
        print(f"  {'':<{width}} {'loss':>8} {'grad norm':>10}", *(_line(each, width) for each in comparisons), sep="\n")
    if failed:
        raise MegatrainError(
            f"{len(failed)} of {len(comparisons)} curves differ, with a tolerance of {tolerance:g}; look for what "
            "depends on the rank, on the other samples of a batch, or on state that is not saved"
        )
    if not settings.json:
        exactly = ", and bit for bit where it says so" if trials.is_bitwise else ""
        print(f"passed: these curves agree within {tolerance:g}{exactly}")
        if len({trial.layout.ranks for trial in trials.all}) == 1:
            print("note: only one rank count was tried, so nothing that depends on the rank could show")


def _rank_counts(settings: VerifySettings, fewest: int) -> list[int]:
    gpus = torch.cuda.device_count()
    counts = sorted(set(settings.ranks or [1, max(fewest, (gpus or 2) // fewest * fewest)]))
    if gpus and counts[-1] > gpus:
        raise InputError(f"--ranks {counts[-1]} is more than this host's {gpus} GPUs")
    return counts


def _train(trials: Trials, iterations: int, folder: Path) -> Iterator[tuple[Trial, Curve]]:
    """Run the trials, those with most ranks first, since it is their checkpoint that the others resume."""
    first_half: Curve | None = None
    for ranks, group in groupby(
        sorted(trials.all, key=lambda each: -each.layout.ranks), lambda each: each.layout.ranks
    ):
        with closing(WorkerPool(ranks, carry_out, folder / "ranks.log")) as pool:
            for trial in group:
                print(f"training: {trial}", file=sys.stderr, flush=True)
                if trial.saved_on is None:
                    curve = pool.run(trials.request_for(trial.layout, None), iterations)
                    if all(step.skipped for step in curve.steps):
                        raise MegatrainError(f"every iteration was skipped on {trial}, so there is nothing to compare")
                    if (length := len(curve.steps)) < 2:
                        raise InputError("the run has one iteration, too few for a resume; make it longer")
                    yield trial, curve
                    continue
                saved = folder / "first-half"
                copy = folder / "second-half"
                first_half = first_half or pool.run(trials.request_for(trial.saved_on, str(saved)), length // 2)
                shutil.copytree(saved, copy, symlinks=True)
                second_half = pool.run(trials.request_for(trial.layout, str(copy)), iterations)
                shutil.rmtree(copy)
                steps = first_half.steps + second_half.steps
                yield trial, replace(second_half, steps=steps, digests=first_half.digests + second_half.digests)


def _compared(trial: Trial, trials: Trials, curves: dict[Trial, Curve], tolerance: float) -> Comparison:
    reference = trials.all[0]
    steps = curves[trial].steps
    if equal := trials.with_the_same_bits(trial):
        comparison = compare(str(trial), steps, curves[equal].steps, 0.0)
        if comparison.passed and curves[trial].digests == curves[equal].digests:
            return replace(comparison, note="the same bits" + ("" if equal == reference else f" as on {equal}"))
        return replace(comparison, passed=False, note="OTHER BITS")
    if trial.is_exact:
        # Some of a GPU's kernels add in no fixed order, so there even a repeat may round differently.
        allowed = tolerance if torch.cuda.is_available() else 0.0
        return compare(str(trial), steps, curves[Trial(trial.layout)].steps, allowed)
    comparison = compare(str(trial), steps, curves[reference].steps, tolerance)
    if math.isinf(comparison.loss_difference):  # noise does not explain a NaN, or other iterations
        return comparison
    layouts = [trial.layout, trial.saved_on or trial.layout, reference.layout]
    has_other_passes = len({(each.micro_batch_size, each.split.context_parallel_size) for each in layouts}) > 1
    has_other_parts = len({replace(each.split, expert_parallel_size=1) for each in layouts}) > 1
    if (has_other_passes or has_other_parts) and curves[reference].is_random:
        follows = "model's split" if has_other_parts else "micro-batches"
        return replace(comparison, passed=True, note=f"not judged: dropout and other noise follow the {follows}")
    if has_other_passes and trials.balances_experts:
        return replace(comparison, passed=True, note="not judged: experts are balanced within each pass")
    return comparison


def _line(each: Comparison, width: int) -> str:
    verdict = each.note or ("ok" if each.passed else "DIFFERS")
    return f"  {each.name:<{width}} {each.loss_difference:>8.1e} {each.grad_norm_difference:>10.1e}  {verdict}"
