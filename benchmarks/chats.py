"""Tokens per second of megatrain and of TRL's `SFTTrainer`, as they finetune a model on real chats.

    python benchmarks/chats.py CHATS.json [--lora-ranks 0 8] [--chats 16] [--epochs 3]

CHATS.json is a list of objects with `messages`. Both sides learn the replies of its first chats that have one question
and fit the length, with about as many steps, and take turns by epochs. A first epoch, with the start-up, is left out.
"""

import argparse
import json
import math
import tempfile
from pathlib import Path
from typing import Any

from peers.environments import command_of
from peers.turn import end_turn
from turns import DEVICE, PRECISION, run_sides, spread

import megatrain
from megatrain.utils import hardware

LENGTH, BATCH = 1024, 8


def choose_chats(flags: argparse.Namespace, file: Path) -> int:
    """Write the chats to `file`, and return how many tokens they have."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(flags.model)
    chats = [row["messages"] for row in json.loads(flags.file.read_text()) if len(row["messages"]) == 2]
    sized = [(chat, len(tokenizer.apply_chat_template(chat)["input_ids"])) for chat in chats]
    chosen = [(chat, size) for chat, size in sized if size <= LENGTH][: flags.chats]
    file.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat, _ in chosen))
    return sum(size for _, size in chosen)


def run_megatrain(flags: argparse.Namespace) -> None:
    class TakeTurns(megatrain.Callback):
        def on_epoch_end(self, trainer: Any) -> None:
            end_turn()

    megatrain.finetune(
        deepspeed_config=Path(__file__).parent.parent / "ds_configs" / "zero2.json",
        task="sft",
        load_pretrained=flags.model,
        train_data=flags.chosen,
        global_batch_size=BATCH,
        lora_rank=flags.lora_ranks[0],
        epochs=1000,  # so that the defaults are those of a run of real length
        exit_interval=(1 + flags.epochs) * flags.chats // BATCH,
        callbacks=[TakeTurns()],
    )


def race(flags: argparse.Namespace, file: Path, tokens: int, rank: int) -> None:
    trl = command_of(
        "trl",
        "trl",
        model=flags.model,
        file=file,
        length=LENGTH,
        rows_in_a_step=math.ceil(math.ceil(tokens / LENGTH) * BATCH / flags.chats),
        epochs=1 + flags.epochs,
        precision=PRECISION,
        lora_rank=rank,
    )
    own_flags = ["--lora-ranks", str(rank), "--chosen", str(file)]
    turns = run_sides(["megatrain", "TRL"], 1 + flags.epochs, *own_flags, commands={"TRL": [trl]})
    for side, own in turns.items():
        ratios = [theirs / ours for (ours, _), (theirs, _) in zip(turns["megatrain"][1:], own[1:], strict=True)]
        cells = [
            f"LoRA of rank {rank}" if rank else "All weights",
            side,
            spread([tokens / seconds for seconds, _ in own[1:]], ",.0f"),
            spread(ratios, ".2f") if side != "megatrain" else "",
            f"{own[-1][1]:,.0f}",
            f"{own[0][0]:.0f}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--lora-ranks", type=int, nargs="+", default=[0, 8], help="0 trains all the weights")
    parser.add_argument("--chats", type=int, default=16, help=f"in an epoch; a multiple of {BATCH}")
    parser.add_argument("--epochs", type=int, default=3, help="timed epochs of each side")
    parser.add_argument("--side", help=argparse.SUPPRESS)
    parser.add_argument("--chosen", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.side:
        run_megatrain(flags)
        return
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "chats.jsonl"
        tokens = choose_chats(flags, file)
        print(f"{hardware.describe(DEVICE)}, {PRECISION}; {flags.chats} chats of {tokens:,} tokens in all\n")
        print("| Trains | | Tokens/s | megatrain is faster by | Peak memory, MB | First epoch, s |")
        print("| --- " * 6 + "|")
        for rank in flags.lora_ranks:
            race(flags, file, tokens, rank)


if __name__ == "__main__":
    main()
