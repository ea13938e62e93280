"""Adds up the plans of a run's stages."""

from collections import Counter
from typing import Any, NamedTuple

from megatrain.memory.advice import readable
from megatrain.utils.wording import duration

_SUMMED = ["iterations", "samples", "tokens", "flops", "days", "gpu_hours"]
_LARGEST = ["peak_memory_bytes", "needed_memory_bytes", "host_memory_bytes", "sent_bytes"]


class Plan(NamedTuple):
    facts: dict[str, Any]  # for --json
    lines: list[str]


def in_all(starts: list[int], plans: list[Plan]) -> Plan:
    """Return the whole run's plan, given those of the stages that begin after these iterations."""
    stages: list[dict[str, Any]] = [
        {"iteration": start} | plan.facts for start, plan in zip(starts, plans, strict=True)
    ]
    facts: dict[str, Any] = plans[0].facts | {"stages": stages}
    facts |= {name: sum(each[name] for each in stages) for name in _SUMMED if facts.get(name)}
    facts |= {name: max(each[name] for each in stages) for name in _LARGEST}
    passes: Counter[str] = Counter()
    for stage in stages:
        passes.update({corpus["name"]: corpus["passes"] for corpus in stage["corpora"]})
    facts["corpora"] = [{"name": name, "passes": times} for name, times in passes.items()]

    whole = [f"{facts['iterations']:,} iterations", *([f"{facts['tokens']:,} tokens"] if facts["tokens"] else [])]
    whole += [f"{times:,.2f} passes over {name}" for name, times in passes.items()]
    whole.append(f"a peak of {readable(facts['peak_memory_bytes'])}")
    if facts.get("days"):
        facts["mfu"] = sum(each["mfu"] * each["days"] for each in stages) / facts["days"]
        facts["tokens_per_second"] = sum(each["tokens_per_second"] * each["days"] for each in stages) / facts["days"]
        whole.append(f"an estimated {duration(facts['days'] * 86400)} and {facts['gpu_hours']:,.1f} GPU-hours")
    if "fits" in facts:
        facts["fits"] = all(each["fits"] for each in stages)
        whole.append("every stage fits" if facts["fits"] else "not every stage fits")
    lines = []
    for stage, plan in zip(stages, plans, strict=True):
        lines += [f"iterations {stage['iteration'] + 1:,} to {stage['iteration'] + stage['iterations']:,}"]
        lines += [*(f"  {line}" for line in plan.lines), ""]
    return Plan(facts, [*lines, f"in all: {'; '.join(whole)}"])
