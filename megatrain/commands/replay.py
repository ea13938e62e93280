"""`megatrain replay`."""

import json
import os
import sys
import time
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from typing import Any

from megatrain.config.options import Choices, build, flag_of
from megatrain.config.resolve import OPTIONS, Request
from megatrain.config.settings import EngineSettings
from megatrain.config.tools import ReplaySettings
from megatrain.distributed.ranks import Ranks
from megatrain.errors import InputError, MegatrainError
from megatrain.training.bitwise import changed_inputs, other_kernels
from megatrain.training.job import open_job
from megatrain.training.prepare import prepare_job
from megatrain.training.run import train
from megatrain.training.speed import settle_speed
from megatrain.training.user_code import UserCode
from megatrain.verify.replay import Checking, RecordedRun, Span


def run(choices: Choices) -> None:
    settings = build(ReplaySettings, choices)
    recorded = RecordedRun(settings.run)
    span = recorded.span(settings.iteration, settings.from_iteration)
    request = recorded.request(span, {name: choice for name, choice in choices.items() if name in OPTIONS})
    checking = Checking(recorded.digests, span.last, partial(print, file=sys.stderr, flush=True))
    with open(os.devnull, "w", encoding="utf-8") as nowhere, redirect_stdout(nowhere):
        ranks = _train(request, span, checking)

    newest = max(checking.reached, default=span.first)
    agreed = [iteration for iteration in checking.reached if iteration != checking.departure]
    facts = {
        "passed": span.last in agreed,
        "from_iteration": span.first,
        "iteration": span.last,
        "agrees_up_to": max(agreed, default=None),
        "departs_at": checking.departure,
        "recorded_digest": recorded.digests.get(newest),
        "digest": checking.reached.get(newest),
    }
    if ranks.is_first and settings.json:
        print(json.dumps(facts))
    elif ranks.is_first and facts["passed"]:
        print(f"passed: from iteration {span.first}, the replay reaches digest {facts['digest']} at {span.last}")
    if not facts["passed"]:
        raise MegatrainError(_verdict(facts, other_kernels(span.stretch, ranks)))


def _train(request: Request, span: Span, checking: Checking) -> Ranks:
    with open_job(None, request.section(EngineSettings).engine, time.monotonic(), []) as job:
        run_spec = prepare_job(request, UserCode(callbacks=[checking]), job)
        run_spec = settle_speed(run_spec, job.ranks.size, job.ranks, job.logger.say)
        if changed := changed_inputs(span.stretch, run_spec, job.ranks):
            raise InputError(f"the run's {flag_of(changed[0])} has changed since it was read; give what it was then")
        train(replace(run_spec, data=replace(run_spec.data, test=None)), job)
    return job.ranks


def _verdict(facts: dict[str, Any], kernels: list[str]) -> str:
    if facts["departs_at"] is None:
        return f"the replay ended before iteration {facts['iteration']}"
    why = (
        f"the run or the replay has computed wrongly after iteration {facts['agrees_up_to'] or facts['from_iteration']}"
    )
    return (
        f"the replay departs at iteration {facts['departs_at']}, with digest {facts['digest']} where the run has "
        f"{facts['recorded_digest']}; {'it has another ' + ' and '.join(kernels) if kernels else why}"
    )
