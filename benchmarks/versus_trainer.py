"""Tokens per second of megatrain and of the Hugging Face Trainer on the 30M GPT, in alternating runs.

    python benchmarks/versus_trainer.py [--rounds 3] [--zero-stage 2]

Each run is a new process that has the machine to itself. Both sides get the same model, batch, threads, clipping and
precision (bf16 where the hardware has it, else fp32), fused AdamW, no dropout, and torch.compile. A run's figure is
from the median time between steps, after the warm-up steps.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch

from megatrain import hardware
from megatrain.metrics.memory import memory_mb

LAYERS, WIDTH, HEADS, VOCABULARY = 6, 384, 6, 50_304
BATCH, CONTEXT = 8, 256
WARM_UP_STEPS = 3
RATE, DECAY = 1e-3, 0.1

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
PRECISION = "bf16" if hardware.computes_natively("bf16", DEVICE) else "fp32"


def now() -> float:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def run_megatrain(tokens: np.ndarray, steps: int, folder: Path, zero_stage: int) -> list[float]:
    import megatrain
    from megatrain.data.indexed import IndexedWriter

    with IndexedWriter(folder / "tokens", np.uint16) as writer:
        writer.add_document(tokens.ravel())
    stamps = []

    class Stamp(megatrain.Callback):
        def on_iteration_end(self, trainer: Any, result: Any) -> None:
            stamps.append(now())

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
        callbacks=[Stamp()],
    )
    return stamps


def run_trainer(tokens: np.ndarray, steps: int, folder: Path, zero_stage: int) -> list[float]:
    import transformers

    stamps = []

    class Stamp(transformers.TrainerCallback):
        def on_step_end(self, *arguments: Any, **keywords: Any) -> None:
            stamps.append(now())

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
        transformers.GPT2LMHeadModel(config), arguments, train_dataset=rows, callbacks=[Stamp()]
    ).train()
    return stamps


SIDES = {"megatrain": run_megatrain, "trainer": run_trainer}


def measure(side: str, timed_steps: int, zero_stage: int) -> dict[str, float]:
    steps = WARM_UP_STEPS + timed_steps
    tokens = np.random.default_rng(0).integers(VOCABULARY, size=(2 * steps * BATCH, CONTEXT))
    with tempfile.TemporaryDirectory() as folder:
        stamps = SIDES[side](tokens, steps, Path(folder), zero_stage)
    seconds = statistics.median(later - earlier for earlier, later in pairwise(stamps[WARM_UP_STEPS - 1 :]))
    return {"tokens_per_second": BATCH * CONTEXT / seconds, "peak_mb": memory_mb(DEVICE)["max_allocated"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=10, help="timed steps in each run")
    parser.add_argument("--zero-stage", type=int, default=2)
    parser.add_argument("--side", choices=SIDES, help="run only this one, in this process")
    flags = parser.parse_args()
    if flags.side:
        print(json.dumps(measure(flags.side, flags.steps, flags.zero_stage)))
        return

    print(f"{hardware.describe(DEVICE)}, {PRECISION}, ZeRO-{flags.zero_stage}")
    ratios = []
    for round in range(1, flags.rounds + 1):
        figures = {}
        for side in list(SIDES)[:: 1 if round % 2 else -1]:
            done = subprocess.run([sys.executable, *sys.argv, "--side", side], capture_output=True, text=True)
            if done.returncode:
                sys.exit(done.stderr)
            figures[side] = json.loads(done.stdout.splitlines()[-1])
        ratios.append(figures["megatrain"]["tokens_per_second"] / figures["trainer"]["tokens_per_second"])
        sides = (
            f"{s} {figures[s]['tokens_per_second']:,.0f} tokens/s, peak {figures[s]['peak_mb']:,.0f} MB" for s in SIDES
        )
        print(f"round {round}: {'; '.join(sides)}; ratio {ratios[-1]:.2f}", flush=True)
    print(f"megatrain / Trainer: median {statistics.median(ratios):.2f}x, from {min(ratios):.2f} to {max(ratios):.2f}")


if __name__ == "__main__":
    main()
