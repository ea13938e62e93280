"""`megatrain run_spec`."""

import json
import sys
from dataclasses import asdict, replace
from typing import Any

import torch

from megatrain.config.layouts import describe_batch
from megatrain.config.options import Choice, Choices, build, options_of
from megatrain.config.presets import published_vocabulary
from megatrain.config.resolve import Request, gather
from megatrain.config.settings import ParallelSettings
from megatrain.config.tools import PlanSettings
from megatrain.config.values import parse_size
from megatrain.data.schedule import samples_in_run
from megatrain.distributed.ranks import Ranks, pick_device
from megatrain.memory.advice import advice_for, readable, suggest
from megatrain.memory.footprint import Workload, footprint_of
from megatrain.training.forecast import workload_of
from megatrain.training.prepare import RunSpec, prepare_run
from megatrain.training.speed import assume_speed, settle_speed
from megatrain.training.user_code import UserCode

_GIVE_A_VOCABULARY = {"vocab_size", "tokenizer", "vocab_file", "load_pretrained", "load"}


def _say(text: str) -> None:
    print(text, file=sys.stderr)


def run(choices: Choices) -> None:
    settings = build(PlanSettings, choices)
    budget = parse_size(settings.memory_budget, "--memory-budget") if settings.memory_budget else None
    here = pick_device().type
    device = settings.device or here
    request = gather(
        {name: choice for name, choice in choices.items() if name not in options_of(PlanSettings)}, by_epochs=None
    )
    ranks = settings.ranks or request.section(ParallelSettings).fewest_ranks
    run_spec, has_data = _draft(request, ranks)
    if device == here:
        run_spec = settle_speed(run_spec, ranks, Ranks(device=torch.device(here)), _say)
    else:
        run_spec = assume_speed(run_spec, ranks, device)

    work = workload_of(run_spec, ranks, device)
    facts = _facts(run_spec, work, has_data)
    if budget:
        suggestion = suggest(work, budget) if work.is_built_in else None
        facts |= {"memory_budget_bytes": budget, "fits": facts["peak_memory_bytes"] <= budget}
        facts["suggestion"] = asdict(suggestion) if suggestion else None
    print(
        json.dumps(facts | {"settings": run_spec.settings.flat()}) if settings.json else "\n".join(_lines(facts, work))
    )


def _draft(request: Request, ranks: int) -> tuple[RunSpec, bool]:
    """Return the run, and whether it has data. Without any, its samples are taken to be packed text."""
    if request.choices.keys() & {"data_path", "train_data"}:
        return prepare_run(request, UserCode(), Ranks(), ranks, _say), True
    if not request.choices.keys() & _GIVE_A_VOCABULARY:
        size = published_vocabulary(request.choices["preset"].value if "preset" in request.choices else "")
        _say(f"note: with no data or tokenizer, this assumes --vocab-size {size}")
        request = replace(request, choices=request.choices | {"vocab_size": Choice(size, "the assumed vocabulary")})
    run_spec = prepare_run(request, UserCode(train_data=[None]), Ranks(), ranks, _say)
    return replace(run_spec, data=replace(run_spec.data, tokens_per_sample=run_spec.settings.data.seq_length)), False


def _facts(run_spec: RunSpec, work: Workload, has_data: bool) -> dict[str, Any]:
    data = run_spec.data
    training = run_spec.settings.training
    memory = asdict(footprint_of(work))
    samples = samples_in_run(training)
    if run_spec.by_epochs:  # the last batch of each epoch may be short
        size = len(data.training.sources[0])
        epochs, rest = divmod(training.train_iters, data.iterations_in_an_epoch(training.global_batch_size))
        samples = epochs * size + rest * training.global_batch_size
    corpora = zip(data.fingerprints, data.passes(samples), strict=False) if has_data else []
    return {
        "parameters": work.counts.parameters,
        "trainable_parameters": work.counts.trainable,
        "ranks": work.ranks,
        "data_parallel_ranks": work.data_ranks,
        "device": work.device,
        "iterations": training.train_iters,
        "samples": samples,
        "tokens": samples * data.tokens_per_sample or None,
        "flops_per_token": run_spec.flops_per_token,
        "flops": run_spec.flops or None,
        "peak_memory_bytes": memory.pop("peak"),
        "host_memory_bytes": memory.pop("on_host"),
        "memory_bytes": memory | ({} if work.is_built_in else {"activations": None}),
        "checkpoint_bytes": work.checkpoint_bytes,
        "corpora": [{"name": corpus["name"], "passes": passes} for corpus, passes in corpora],
    }


def _lines(facts: dict[str, Any], work: Workload) -> list[str]:
    training = work.settings.training
    engine = work.settings.engine
    parameters = f"{facts['parameters']:,}"
    if facts["trainable_parameters"] < facts["parameters"]:
        parameters += f", {facts['trainable_parameters']:,} training"
    amount = f"{facts['tokens']:,} tokens" if facts["tokens"] else f"{facts['samples']:,} examples"
    offloaded = "".join(f", {what} offload" for what in ("optimizer", "param") if work.offloads(what))
    sharding = "DDP" if engine.engine == "ddp" else f"ZeRO-{engine.zero_stage}"
    rows = [
        ("parameters", parameters),
        ("length", f"{facts['iterations']:,} iterations, {amount}"),
        *(("passes", f"{corpus['passes']:,.2f} over {corpus['name']}") for corpus in facts["corpora"]),
        *([("FLOPs", f"{facts['flops']:.3g}, {facts['flops_per_token']:.3g} a token")] if facts["flops"] else []),
        ("batch", describe_batch(training, work.settings.parallel)),
        (
            "layout",
            f"{sharding}{offloaded}, {engine.precision}, {'compiled' if engine.compile else 'eager'}, "
            f"{engine.recomputation.replace('none', 'no')} recomputation, on {work.device}",
        ),
        *([("split", split)] if (split := work.settings.parallel.describe()) else []),
        ("checkpoint", readable(facts["checkpoint_bytes"])),
    ]
    sizes = {kind.replace("_", " "): size for kind, size in facts["memory_bytes"].items() if size != 0}
    sizes["peak"] = facts["peak_memory_bytes"]
    sizes |= {"on the host": facts["host_memory_bytes"]} if facts["host_memory_bytes"] else {}
    lines = [
        *(f"{name:<11} {text}" for name, text in rows),
        f"memory of {'the fullest' if len(work.parts) > 1 else 'each'} rank",
    ]
    lines += [f"  {kind:<12} {'unknown' if size is None else readable(size):>12}" for kind, size in sizes.items()]
    if not work.is_built_in:
        return [*lines, "the peak leaves out activations, which are known for the built-in model only"]
    if budget := facts.get("memory_budget_bytes"):
        lines += [f"this layout {'fits' if facts['fits'] else 'does not fit'}", advice_for(work, budget)]
    return lines
