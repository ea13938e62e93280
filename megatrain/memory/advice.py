"""Picks the fastest layout that fits, and words it as flags that work at the end of the user's command."""

import shlex
from dataclasses import dataclass, replace
from typing import Any

from megatrain.config.options import flag_of
from megatrain.memory.footprint import Footprint, footprint_of
from megatrain.memory.search import Hardware, fitting_layouts, rank_counts
from megatrain.memory.timing import timing_of
from megatrain.memory.workload import Workload

_WORTH_A_CHANGE = 1.03  # the estimates can't tell layouts apart by less
# Between layouts that are about as fast, these shares of the time favour spare memory and fewer parts to go wrong.
_FOR_ALL_THE_MEMORY, _FOR_A_COMPLICATION = 0.01, 0.002
_NEARLY_FULL, _FOR_THAT_RISK = 0.9, 0.15  # the estimate of the memory may be a tenth too low
_OFF = {"recompute_granularity": "none", "num_layers_per_virtual_pipeline_stage": 0}


@dataclass(frozen=True)
class Suggestion:
    work: Workload
    footprint: Footprint
    seconds: float  # of an iteration
    remove: tuple[str, ...]  # what the user has set, and no flag can override


@dataclass(frozen=True)
class Advice:
    best: Suggestion | None  # its `work` is the very one that was asked about, if that is already the fastest
    after_removals: Suggestion | None = None  # a faster one, to which flags alone can't lead


def advise(work: Workload, hardware: Hardware) -> Advice:
    """Return the fastest layout that fits the workload's own ranks or, if nothing fits those, the fewest more."""

    def cost(each: Suggestion) -> float:
        settings = each.work.settings
        complications = settings.engine.zero_stage / 3 + sum(size > 1 for size in settings.parallel.sizes.values())
        complications += bool(settings.parallel.num_layers_per_virtual_pipeline_stage)
        filled = each.footprint.needed / hardware.memory
        risk = _FOR_ALL_THE_MEMORY * filled + _FOR_THAT_RISK * (filled > _NEARLY_FULL)
        return each.seconds * (1 + risk + _FOR_A_COMPLICATION * complications)

    def suggested(trial: Workload, footprint: Footprint) -> Suggestion:
        return Suggestion(trial, footprint, timing_of(trial, hardware.card).total, _obstacles(trial))

    current = suggested(work, footprint_of(work))
    fits = hardware.fits(work, current.footprint)
    for ranks in rank_counts(work, hardware.card) if current.footprint.runtime < hardware.memory else []:
        found = [suggested(*each) for each in fitting_layouts(replace(work, ranks=ranks), hardware)]
        if found := sorted([current] * fits + found, key=cost):
            best = next((each for each in found if not each.remove), found[0])
            if fits and current.seconds <= _WORTH_A_CHANGE * best.seconds:
                best = current
            is_held_back = found[0].remove and best.seconds > _WORTH_A_CHANGE * found[0].seconds
            return Advice(best, found[0] if is_held_back else None)
    return Advice(None)


def in_words(advice: Advice, work: Workload, hardware: Hardware) -> str:
    within = f"{readable(hardware.memory)} for each rank"
    best = advice.best
    if best is None and work.settings.engine.engine == "ddp":
        return f"no layout of --engine ddp fits {within}; leave that flag out, so that ZeRO can divide the model"
    if best is None:
        return f"no layout fits {within}; shorten --seq-length, or take a smaller model"
    if best.work is work:
        return f"this layout is already the fastest in {within}"
    return f"for the most speed in {within}, {steps_to(best, work)}"


def steps_to(suggestion: Suggestion, work: Workload) -> str:
    """Return what the user must do to get from `work` to the suggestion, and what memory that needs."""
    steps = [f"remove {' and '.join(suggestion.remove)}"] if suggestion.remove else []
    steps += [f"start {suggestion.work.ranks} ranks"] if suggestion.work.ranks != work.ranks else []
    needs = readable(suggestion.footprint.needed)
    if suggestion.work.offloads_any:
        needs += f", and {readable(suggestion.footprint.on_host)} of the host's memory for each rank"
    return f"{' and '.join([*steps, f'use {flags_to(suggestion.work, work)}'])}, which needs {needs}"


def flags_to(target: Workload, work: Workload) -> str:
    """Return the flags that turn `work` into `target`. They override a run file, and earlier flags."""
    before, after = _layout_of(work), _layout_of(target)
    values: dict[str, Any] = {}
    if target.deepspeed is not work.deepspeed:  # what else the user's config has said must then be said in flags
        values["deepspeed_config"] = target.deepspeed.name
        values |= {name: choice.value for name, choice in work.deepspeed.choices.items() if name not in after}
        if work.deepspeed.disabled_precisions:
            values["precision"] = work.settings.engine.precision
    for name, value in after.items():
        is_unused = value == before[name] == (1 if name.endswith("parallel_size") else _OFF.get(name))
        if not is_unused:
            values[name] = value
    if work.settings.engine.checkpoint_activations and target.settings.engine.recomputation != "full":
        values["checkpoint_activations"] = False
    if target.ranks != work.ranks and work.settings.engine.compile:  # by default, it depends on a rank's work
        values["compile"] = True
    return " ".join(_flag(name, value) for name, value in values.items())


def readable(size: float) -> str:
    for unit, step in [("TiB", 2**40), ("GiB", 2**30)]:
        if size >= step:
            return f"{size / step:,.2f} {unit}"
    return f"{size / 2**20:,.1f} MiB" if size >= 2**20 else f"{size / 2**10:,.1f} KiB"


def _layout_of(work: Workload) -> dict[str, Any]:
    settings = work.settings
    return {
        **settings.parallel.sizes,
        "num_layers_per_virtual_pipeline_stage": settings.parallel.num_layers_per_virtual_pipeline_stage or 0,
        "zero_stage": settings.engine.zero_stage,
        "micro_batch_size": settings.training.micro_batch_size,
        "gradient_accumulation_steps": settings.training.gradient_accumulation_steps,
        "global_batch_size": settings.training.global_batch_size,
        "recompute_granularity": settings.engine.recompute_granularity or "none",
    }


def _obstacles(target: Workload) -> tuple[str, ...]:
    """Return the settings of the DeepSpeed config that stand in the way."""
    fixed = target.deepspeed.choices
    layout = _layout_of(target)
    return tuple(str(fixed[name]) for name, value in layout.items() if name in fixed and fixed[name].value != value)


def _flag(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return flag_of(name if value else f"no_{name}")
    return f"{'--deepspeed_config' if name == 'deepspeed_config' else flag_of(name)} {shlex.quote(str(value))}"
