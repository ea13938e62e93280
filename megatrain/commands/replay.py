"""`megatrain replay`."""

import json
import sys
import time
from contextlib import redirect_stdout
from dataclasses import replace
from typing import Any

from megatrain.config.options import Choices, build
from megatrain.config.resolve import OPTIONS, Request
from megatrain.config.settings import EngineSettings
from megatrain.config.tools import ReplaySettings
from megatrain.distributed.ranks import Ranks
from megatrain.errors import InputError, MegatrainError
from megatrain.training.bitwise import other_roundings
from megatrain.training.job import open_job
from megatrain.training.prepare import prepare_run
from megatrain.training.run import train
from megatrain.training.speed import settle_speed
from megatrain.training.user_code import UserCode
from megatrain.verify.replay import Checking, RecordedRun


def run(choices: Choices) -> None:
    settings = build(ReplaySettings, choices)
    recorded = RecordedRun(settings.run)
    target = recorded.target(settings.iteration)
    if settings.from_iteration is not None and settings.from_iteration >= target:
        raise InputError(f"{choices['from_iteration']} leaves nothing to replay up to iteration {target}; lower it")
    start = recorded.checkpoint_up_to(target - 1 if settings.from_iteration is None else settings.from_iteration)
    first = start[1].iteration if start else 0
    request = recorded.request(start, target, {name: choice for name, choice in choices.items() if name in OPTIONS})
    checking = Checking(recorded.digests, target)
    with redirect_stdout(sys.stderr):
        ranks, used = _train(request, checking)

    last = max(checking.reached, default=first)
    agreed = [iteration for iteration in checking.reached if iteration != checking.departure]
    facts = {
        "passed": target in agreed,
        "from_iteration": first,
        "iteration": target,
        "agrees_up_to": max(agreed, default=first),
        "departs_at": checking.departure,
        "recorded_digest": recorded.digests.get(last),
        "digest": checking.reached.get(last),
    }
    if ranks.is_first and (settings.json or facts["passed"]):
        confirmed = f"passed: from iteration {first}, the replay reaches digest {facts['digest']} at iteration {target}"
        print(json.dumps(facts) if settings.json else confirmed)
    if not facts["passed"]:
        causes = [
            f"this replay has another {cause}" for cause in other_roundings(recorded.identity_at(target), used, ranks)
        ]
        raise MegatrainError(_verdict(facts, [*causes, *recorded.changes_between(first, target)]))


def _train(request: Request, checking: Checking) -> tuple[Ranks, dict[str, Any]]:
    """Return the ranks, and the settings that were used."""
    with open_job(None, request.section(EngineSettings).engine, time.monotonic(), []) as job:
        run_spec = prepare_run(request, UserCode(callbacks=[checking]), job.ranks, job.ranks.size, job.logger.say)
        run_spec = settle_speed(run_spec, job.ranks.size, job.ranks, job.logger.say)
        untested = replace(run_spec.data, test=None, held_out=(run_spec.data.valid_data, None))
        train(replace(run_spec, data=untested), job)
    return job.ranks, run_spec.settings.flat()


def _verdict(facts: dict[str, Any], causes: list[str]) -> str:
    if facts["departs_at"] is None:
        return f"the replay ended before iteration {facts['iteration']}, after agreeing up to {facts['agrees_up_to']}"
    why = (
        f"that may be because {' and '.join(causes)}" if causes else "the run or the replay has computed wrongly since"
    )
    return (
        f"the replay departs at iteration {facts['departs_at']}, with digest {facts['digest']} where the run has "
        f"{facts['recorded_digest']}; they agree at iteration {facts['agrees_up_to']}, and {why}"
    )
