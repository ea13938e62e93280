"""Tokens per second of megatrain and of the Hugging Face Trainer on the 30M GPT, in alternating runs.

    python benchmarks/versus_trainer.py [--rounds 3] [--zero-stage 2]

Both sides get the same model, batch, threads, clipping and precision (bf16 where the hardware has it, else fp32), a
fused AdamW, no dropout, and torch.compile. Each round starts a process for each side. They take turns, one step at a
time while the other sleeps, so a machine whose speed drifts slows both alike. A side's figure is from its median step,
after the warm-up steps.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from subprocess import PIPE, STDOUT
from typing import Any

import numpy as np
import torch

from megatrain import hardware
from megatrain.metrics.memory import memory_mb

LAYERS, WIDTH, HEADS, VOCABULARY = 6, 384, 6, 50_304
BATCH, CONTEXT = 8, 256
WARM_UP_STEPS = 3
RATE, DECAY = 1e-3, 0.1
TURN_ENDED = "turn ended, peak MB:"

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
PRECISION = "bf16" if hardware.computes_natively("bf16", DEVICE) else "fp32"


def end_turn() -> None:
    """Report the end of a step, and sleep until the next is due."""
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    print(f"\n{TURN_ENDED} {memory_mb(DEVICE)['max_allocated']}", flush=True)
    sys.stdin.readline()


def run_megatrain(tokens: np.ndarray, steps: int, folder: Path, zero_stage: int) -> None:
    import megatrain
    from megatrain.data.indexed import IndexedWriter

    with IndexedWriter(folder / "tokens", np.uint16) as writer:
        writer.add_document(tokens.ravel())

    class TakeTurns(megatrain.Callback):
        def on_iteration_end(self, trainer: Any, result: Any) -> None:
            end_turn()

    megatrain.pretrain(
        deepspeed_config=Path(__file__).parent.parent / "ds_configs" / f"zero{zero_stage}.json",
        data_path=folder / "tokens",
        split="1",
        vocab_size=VOCABULARY,
        num_layers=LAYERS,
        hidden_size=WIDTH,
        num_attention_heads=HEADS,
        seq_length=CONTEXT,
        micro_batch_size=BATCH,
        lr=RATE,
        weight_decay=DECAY,
        # The defaults for a run of real length, stopped early.
        train_iters=1_000_000,
        exit_interval=steps,
        log_interval=steps // 2,
        callbacks=[TakeTurns()],
    )


def run_trainer(tokens: np.ndarray, steps: int, folder: Path, zero_stage: int) -> None:
    import transformers

    class TakeTurns(transformers.TrainerCallback):
        def on_step_end(self, *arguments: Any, **keywords: Any) -> None:
            end_turn()

    config = transformers.GPT2Config(
        vocab_size=VOCABULARY,
        n_positions=CONTEXT,
        n_embd=WIDTH,
        n_layer=LAYERS,
        n_head=HEADS,
        resid_pdrop=0.0,
        embd_pdrop=0.0,
        attn_pdrop=0.0,
        use_cache=False,
    )
    arguments = transformers.TrainingArguments(
        output_dir=str(folder),
        per_device_train_batch_size=BATCH,
        max_steps=steps,
        learning_rate=RATE,
        weight_decay=DECAY,
        optim="adamw_torch_fused",
        use_cpu=DEVICE.type == "cpu",
        bf16=PRECISION == "bf16",
        torch_compile=True,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    rows = [{"input_ids": row, "labels": row} for row in torch.from_numpy(tokens)]
    transformers.Trainer(
        transformers.GPT2LMHeadModel(config), arguments, train_dataset=rows, callbacks=[TakeTurns()]
    ).train()


SIDES = {"megatrain": run_megatrain, "trainer": run_trainer}


def take_turn(process: "subprocess.Popen[str]", is_first: bool = False) -> tuple[float, float]:
    """The seconds of one step, and the peak memory so far."""
    assert process.stdin and process.stdout
    started, said = time.perf_counter(), []
    if not is_first:
        print(file=process.stdin, flush=True)
    for line in process.stdout:
        if line.startswith(TURN_ENDED):
            return time.perf_counter() - started, float(line.split()[-1])
        said.append(line)
    sys.exit("".join(said))


def run_round(timed_steps: int) -> dict[str, tuple[float, float]]:
    """Each side's tokens per second and peak memory."""
    processes = {}
    for side in SIDES:
        command = [sys.executable, *sys.argv, "--side", side]
        processes[side] = subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=STDOUT, text=True)
        take_turn(processes[side], is_first=True)
    steps = range(WARM_UP_STEPS + timed_steps - 1)
    turns = [{side: take_turn(process) for side, process in processes.items()} for _ in steps][-timed_steps:]
    for process in processes.values():
        process.communicate()
    return {side: (BATCH * CONTEXT / median(turn[side][0] for turn in turns), turns[-1][side][1]) for side in SIDES}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=10, help="timed steps of each side in a round")
    parser.add_argument("--zero-stage", type=int, default=2)
    parser.add_argument("--side", choices=SIDES, help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.side:
        steps = WARM_UP_STEPS + flags.steps
        tokens = np.random.default_rng(0).integers(VOCABULARY, size=(2 * steps * BATCH, CONTEXT))
        with tempfile.TemporaryDirectory() as folder:
            SIDES[flags.side](tokens, steps, Path(folder), flags.zero_stage)
        return

    print(f"{hardware.describe(DEVICE)}, {PRECISION}, ZeRO-{flags.zero_stage}")
    ratios = []
    for round in range(1, flags.rounds + 1):
        figures = run_round(flags.steps)
        ratios.append(figures["megatrain"][0] / figures["trainer"][0])
        sides = (f"{side} {speed:,.0f} tokens/s, peak {peak:,.0f} MB" for side, (speed, peak) in figures.items())
        print(f"round {round}: {'; '.join(sides)}; ratio {ratios[-1]:.2f}", flush=True)
    print(f"megatrain / Trainer: median {median(ratios):.2f}x, from {min(ratios):.2f} to {max(ratios):.2f}")


if __name__ == "__main__":
    main()
