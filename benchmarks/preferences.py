"""`--task dpo` against TRL's `DPOTrainer`, on real pairs in ShareGPT's form.

    python benchmarks/preferences.py losses PAIRS.json
    python benchmarks/preferences.py speed PAIRS.json [--pairs 300]

losses takes 5 steps with all weights in fp32, on the file's 4 shortest pairs. speed takes one epoch with LoRA, in which
the sides take turns by steps. Its times include each side's start-up, and the scores of the reference model.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from peers.environments import command_of
from turns import DEVICE, PRECISION, TakeTurns, run_sides

import megatrain
from megatrain.utils import hardware

ROLES = {"human": "user", "gpt": "assistant", "system": "system"}
BATCH, LORA_RANK = 8, 8


def write_pairs(rows: list[dict[str, Any]], file: Path) -> None:
    """Write them as TRL reads them."""

    def chat(turns: list[dict[str, str]]) -> list[dict[str, str]]:
        return [{"role": ROLES[turn["from"]], "content": turn["value"]} for turn in turns]

    sides = ["chosen", "rejected"]
    pairs = ({"prompt": chat(row["conversations"]), **{side: chat([row[side]]) for side in sides}} for row in rows)
    file.write_text("".join(json.dumps(pair) + "\n" for pair in pairs))


def losses(flags: argparse.Namespace, rows: list[dict[str, Any]], file: Path) -> None:
    write_pairs(sorted(rows, key=lambda row: len(json.dumps(row)))[:4], file)
    job = {"model": flags.model, "file": file, "epochs": 5, "batch": 4, "lr": 1e-6, "precision": "fp32"}
    command = command_of("dpo", "trl", lora_rank=0, takes_turns=False, **job)
    theirs = json.loads(subprocess.run(command, capture_output=True, check=True).stdout.splitlines()[-1])
    ours: list[float] = []

    class Record(megatrain.Callback):
        def on_iteration_end(self, trainer: Any, result: Any) -> None:
            ours.append(result.loss)

    run = {"epochs": 5, "global_batch_size": 4, "lr_decay_style": "constant", "weight_decay": 0, "precision": "fp32"}
    megatrain.finetune(task="dpo", load_pretrained=flags.model, train_data=file, callbacks=[Record()], **run)
    gap = max(abs(one - other) for one, other in zip(ours, theirs, strict=True))
    print(f"megatrain: {ours}\nTRL:       {theirs}\nthe largest gap: {gap:.1e}")


def speed(flags: argparse.Namespace, rows: list[dict[str, Any]], file: Path) -> None:
    write_pairs(rows := rows[: flags.pairs], file)
    job = {"model": flags.model, "file": file, "epochs": 1, "batch": BATCH, "lr": 1e-5, "precision": PRECISION}
    trl = command_of("dpo", "trl", lora_rank=LORA_RANK, takes_turns=True, **job)
    turns = run_sides(["megatrain", "TRL"], -(-len(rows) // BATCH), "--chosen", str(file), commands={"TRL": [trl]})
    print(f"{hardware.describe(DEVICE)}, {PRECISION}; an epoch of {len(rows)} pairs\n")
    print("| | Seconds | Of them to the end of the first step | Peak memory, MB |\n| --- | --- | --- | --- |")
    seconds = {side: sum(taken for taken, _ in own) for side, own in turns.items()}
    for side, own in turns.items():
        print(f"| {side} | {seconds[side]:.0f} | {own[0][0]:.0f} | {own[-1][1]:,.0f} |")
    print(f"\nmegatrain takes {seconds['megatrain'] / seconds['TRL']:.2f}x of TRL's time")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["losses", "speed"])
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--pairs", type=int, help="the file's first that many. Default: all")
    parser.add_argument("--side", help=argparse.SUPPRESS)
    parser.add_argument("--chosen", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.side:
        run = {"epochs": 1, "global_batch_size": BATCH, "lora_rank": LORA_RANK, "precision": PRECISION}
        megatrain.finetune(
            task="dpo", load_pretrained=flags.model, train_data=flags.chosen, callbacks=[TakeTurns()], **run
        )
        return
    with tempfile.TemporaryDirectory() as folder:
        compare = losses if flags.what == "losses" else speed
        compare(flags, json.loads(flags.file.read_text()), Path(folder, "pairs.jsonl"))


if __name__ == "__main__":
    main()
