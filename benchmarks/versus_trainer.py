"""Tokens per second of megatrain and of the Hugging Face Trainer on the 30M GPT, in alternating runs.

    python benchmarks/versus_trainer.py [--rounds 3] [--zero-stage 2]

Both sides get the same model, batch, threads, clipping and precision (bf16 where the hardware has it, else fp32), a
fused AdamW, no dropout, and torch.compile. Each round starts a process for each side. They take turns, one step at a
time while the other sleeps, so a machine whose speed drifts slows both alike. A side's figure is from its median step,
after the warm-up steps.
"""

import argparse
import tempfile
from pathlib import Path
from statistics import median

import numpy as np
import torch
from turns import DEVICE, PRECISION, TakeTurns, run_sides, trainers_turns

from megatrain import hardware

LAYERS, WIDTH, HEADS, VOCABULARY = 6, 384, 6, 50_304
BATCH, CONTEXT = 8, 256
WARM_UP_STEPS = 3
RATE, DECAY = 1e-3, 0.1


def run_megatrain(tokens: np.ndarray, steps: int, folder: Path, zero_stage: int) -> None:
    import megatrain
    from megatrain.data.indexed import IndexedWriter

    with IndexedWriter(folder / "tokens", np.uint16) as writer:
        writer.add_document(tokens.ravel())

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
        transformers.GPT2LMHeadModel(config), arguments, train_dataset=rows, callbacks=[trainers_turns()]
    ).train()


SIDES = {"megatrain": run_megatrain, "trainer": run_trainer}


def run_round(timed_steps: int) -> dict[str, tuple[float, float]]:
    """Each side's tokens per second and peak memory."""
    return {
        side: (BATCH * CONTEXT / median(seconds for seconds, _ in turns[-timed_steps:]), turns[-1][1])
        for side, turns in run_sides(SIDES, WARM_UP_STEPS + timed_steps).items()
    }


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
