"""Tokens per second of megatrain and its peers, and their share of this machine's matrix-product peak.

    python benchmarks/speed.py [--models gpt-30m gpt2 llama-100m] [--steps 8] [--zero-stage 2] [--apart]

For each model, every trainer and the large products run in processes of their own. They take turns, one step at a time
while the others sleep, so a machine whose speed drifts slows all alike. Ratios are taken within a turn. All use bf16
where the hardware has it and fp32 elsewhere, apart from the Trainer's defaults, which are always fp32. The time to the
first iteration depends on the compiler's cache; point TORCHINDUCTOR_CACHE_DIR at an empty folder to see it cold.

PRECISION=fp32 in the environment measures that on any hardware.

litgpt, and on a GPU Liger and torchtitan, are installed into ~/.cache/megatrain/peers at their first use.

With --apart each side finishes before the next starts, so that only one needs to fit in memory.
"""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

from contenders import (
    CASES,
    PEAK_PRODUCTS,
    PEAK_SIZE,
    Case,
    litgpt_command,
    run_megatrain,
    run_plain_loop,
    run_products,
    torchtitan_command,
    trainer_command,
)
from turns import DEVICE, PRECISION, Turn, run_sides, spread

from megatrain.utils import hardware

WARM_UP_STEPS = 2
LOOPS: dict[str, Callable[..., None]] = {"megatrain": run_megatrain, "plain loop, compiled": run_plain_loop}
COMMANDS: dict[str, Callable[[Case, int], list[str]]] = {
    "Trainer, defaults": partial(trainer_command, precision="fp32"),
    "Trainer, eager": trainer_command,
    "Trainer, compiled": partial(trainer_command, compiles=True),
    "Trainer, Liger": partial(trainer_command, liger=True),
    "Trainer, looped experts": partial(trainer_command, experts="eager"),
    "Trainer, grouped experts": partial(trainer_command, experts="grouped_mm"),
    "Trainer, grouped experts, compiled": partial(trainer_command, experts="grouped_mm", compiles=True),
    "litgpt": litgpt_command,
    "torchtitan": torchtitan_command,
}
PEAKS = {"products": partial(run_products, by_onednn=False), "oneDNN": partial(run_products, by_onednn=True)}


def usual_peers(case: Case) -> list[str]:
    if case.settings.model.expert_layers:
        return [peer for peer in COMMANDS if "experts" in peer]
    if case.settings.model.delta_layers:  # which litgpt lacks
        return ["Trainer, defaults", "Trainer, eager", "Trainer, compiled"]
    peers = ["Trainer, defaults", "Trainer, compiled", "plain loop, compiled", "litgpt"]
    if DEVICE.type == "cuda" and case.settings.model.swiglu:  # Liger has no kernels for a GPT-2
        peers += ["Trainer, Liger", *(["torchtitan"] if case.preset == "llama3-1b" else [])]
    return peers


def race(name: str, case: Case, steps: int, peers: list[str], apart: bool) -> None:
    trainers = ["megatrain", *peers]
    sides = [*trainers, *PEAKS]
    commands = {peer: [COMMANDS[peer](case, WARM_UP_STEPS + steps)] for peer in peers if peer in COMMANDS}
    turns: dict[str, list[Turn]] = {}
    for together in [[side] for side in sides] if apart else [sides]:
        turns |= run_sides(together, WARM_UP_STEPS + steps, "--models", name, commands=commands)
    seconds = {side: [taken for taken, _ in each[WARM_UP_STEPS:]] for side, each in turns.items()}
    peaks = [2 * PEAK_SIZE**3 * PEAK_PRODUCTS / taken for taken in min((seconds[side] for side in PEAKS), key=median)]
    batch = f"{case.batch} x {case.settings.data.seq_length} tokens"
    print(f"\n{name}, {batch}; the peak is {spread([peak / 1e9 for peak in peaks], ',.0f')} GFLOP/s\n")
    print("| | Tokens/s | megatrain is faster by | Share of the peak | Peak memory, MB | First iteration, s |")
    print("| --- " * 6 + "|")
    for side in trainers:
        ratios = [theirs / ours for ours, theirs in zip(seconds["megatrain"], seconds[side], strict=True)]
        cells = [
            side,
            spread([case.tokens_per_step / taken for taken in seconds[side]], ",.0f"),
            spread(ratios, ".2f") if side != "megatrain" else "",
            f"{case.flops_per_step / median(seconds[side]) / median(peaks):.1%}",
            f"{turns[side][-1][1]:,.0f}",
            f"{turns[side][0][0]:.0f}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
    if rated := hardware.peak_tflops(hardware.describe(DEVICE), PRECISION, tf32=False):
        print(f"\nmegatrain's MFU: {case.flops_per_step / median(seconds['megatrain']) / rated / 1e12:.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=CASES, default=["gpt-30m", "gpt2", "llama-100m"])
    parser.add_argument(
        "--peers", nargs="+", choices=[*COMMANDS, "plain loop, compiled"], help="default: all that apply"
    )
    parser.add_argument("--apart", action="store_true")
    parser.add_argument("--steps", type=int, default=8, help="timed steps of each side")
    parser.add_argument("--zero-stage", type=int, default=2)
    parser.add_argument("--side", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.side:
        sides = LOOPS | PEAKS | {"megatrain": partial(run_megatrain, zero_stage=flags.zero_stage)}
        with tempfile.TemporaryDirectory() as folder:
            sides[flags.side](CASES[flags.models[0]], WARM_UP_STEPS + flags.steps, Path(folder))
        return
    print(f"{hardware.describe(DEVICE)}, {PRECISION}, ZeRO-{flags.zero_stage}")
    for name in flags.models:
        race(name, CASES[name], flags.steps, flags.peers or usual_peers(CASES[name]), flags.apart)


if __name__ == "__main__":
    main()
