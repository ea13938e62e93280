"""The time of an epoch of classification by megatrain and by the Hugging Face Trainer, in alternating steps.

    python benchmarks/finetuning_epoch.py TRAIN.tsv [--steps N]

Both sides get the same model, rows, batch size, rate, clipping, dropout, threads and precision, and a fused AdamW.
The Trainer pads each batch to its longest row. The first step, which includes start-up, is left out of both.
"""

import argparse
import tempfile
from pathlib import Path

from peers.turn import trainers_turns
from turns import DEVICE, PRECISION, TakeTurns, run_sides

import megatrain
from megatrain.utils import hardware

BATCH, RATE = 32, 5e-5


def run_megatrain(flags: argparse.Namespace) -> None:
    megatrain.finetune(
        deepspeed_config=Path(__file__).parent.parent / "ds_configs" / f"zero{flags.zero_stage}.json",
        task="classify",
        load_pretrained=flags.model,
        train_data=flags.file,
        micro_batch_size=BATCH,
        lr=RATE,
        epochs=1,
        exit_interval=flags.steps,
        callbacks=[TakeTurns()],
    )


def run_trainer(flags: argparse.Namespace) -> None:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(flags.model)
    tokenizer.pad_token = tokenizer.eos_token
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        flags.model, pad_token_id=tokenizer.pad_token_id, use_cache=False
    )
    lines = (line.split("\t") for line in flags.file.read_text().splitlines())
    rows = [{**tokenizer(text), "label": int(label)} for text, label in lines]
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            output_dir=folder,
            per_device_train_batch_size=BATCH,
            max_steps=flags.steps,
            learning_rate=RATE,
            weight_decay=0.01,
            optim="adamw_torch_fused",
            use_cpu=DEVICE.type == "cpu",
            bf16=PRECISION == "bf16",
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        padding = transformers.DataCollatorWithPadding(tokenizer)
        transformers.Trainer(model, arguments, padding, rows, callbacks=[trainers_turns()]).train()


SIDES = {"megatrain": run_megatrain, "trainer": run_trainer}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path, help="text, a tab and 0 or 1 on each line")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, help="default: a whole epoch")
    parser.add_argument("--zero-stage", type=int, default=2)
    parser.add_argument("--side", choices=SIDES, help=argparse.SUPPRESS)
    flags = parser.parse_args()
    flags.steps = flags.steps or -(-len(flags.file.read_text().splitlines()) // BATCH)
    if flags.side:
        SIDES[flags.side](flags)
        return

    print(f"{hardware.describe(DEVICE)}, {PRECISION}, ZeRO-{flags.zero_stage}, {flags.steps} steps")
    totals = {}
    for side, turns in run_sides(SIDES, flags.steps).items():
        totals[side] = sum(seconds for seconds, _ in turns[1:])
        print(f"{side}: {totals[side]:.0f} s, after {turns[0][0]:.0f} s of start-up; peak {turns[-1][1]:,.0f} MB")
    print(f"megatrain / Trainer: {totals['megatrain'] / totals['trainer']:.2f}x the time")


if __name__ == "__main__":
    main()
