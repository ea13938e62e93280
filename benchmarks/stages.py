"""What an average, a cool-down, upcycling and a longer context gain on real text, and the memory that averaging takes.

    python benchmarks/stages.py quality TRAIN.txt VALID.txt [--seeds 3]
    python benchmarks/stages.py memory

The last two branch from the first seed's run, beside a control that takes as many tokens with no change.
"""

import argparse
import contextlib
import io
import json
import math
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

import megatrain
from megatrain.checkpoint.copies import write_weights
from megatrain.checkpoint.stored_model import Shapes, StoredModel
from megatrain.commands.main import main as run_command
from megatrain.config.model import ModelSettings
from megatrain.contracts import WEIGHTS, Piece
from megatrain.distributed.ranks import Ranks

ITERATIONS, COOLDOWN, AVERAGED, APART, FURTHER = 400, 80, 8, 10, 150
# Prints a command's peak in KiB. A child of this process would count this one's memory too.
PEAK_OF = """
import resource, subprocess, sys
subprocess.check_call(sys.argv[1:])
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def command(*words: Any) -> dict[str, Any]:
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.redirect_stderr(io.StringIO()):
        assert run_command([*map(str, words), "--json"]) == 0
    return json.loads(output.getvalue())


def quality(train: str, valid: str, seeds: int, folder: Path) -> None:
    def pretrain(name: str, **settings: Any) -> Path:
        with contextlib.redirect_stdout(io.StringIO()):
            megatrain.pretrain(save=folder / name, **settings)
        return folder / name

    def loss(model: Path, length: int = 256) -> float:
        return command("evaluate", "--load", model, "--data", valid, "--seq-length", length, "--stride", length)["loss"]

    command("train-tokenizer", "--input", train, "--vocab-size", 2048, "--output", folder / "pieces.model")
    text = {"data_path": train, "split": "1", "seq_length": 256, "global_batch_size": 8, "precision": "fp32"}
    base = text | {"preset": "llama-tiny", "tokenizer": folder / "pieces.model", "max_position_embeddings": 256}
    base |= {"lr_decay_style": "constant", "min_lr": 0, "train_iters": ITERATIONS, "save_interval": APART}
    print(f"| Seed | Constant rate | Average | Cool-down | Share of its gain |\n{'| --- ' * 5}|")
    shares = []
    for seed in range(1, seeds + 1):
        run = pretrain(f"base{seed}", seed=seed, keep_last=AVERAGED, **base)
        command("average", run, "--last", AVERAGED, "--output", folder / f"average{seed}")
        cooled = pretrain(f"cool{seed}", load=run, cooldown_iters=COOLDOWN, save_interval=10**6)
        last, average, cool = map(loss, [run, folder / f"average{seed}", cooled])
        shares.append((last - average) / (last - cool))
        print(f"| {seed} | {last:.4f} | {average:.4f} | {cool:.4f} | {shares[-1]:.0%} |", flush=True)
    print(f"| Mean | | | | {fmean(shares):.0%} |\n")

    further = text | {"load_pretrained": folder / "cool1", "train_iters": FURTHER, "lr": 1e-3, "seed": 9}
    longer = {"seq_length": 1024, "max_position_embeddings": 1024, "global_batch_size": 2, "rope_theta": 100_000}
    dense = pretrain("dense", **further)
    mixture = pretrain("mixture", moe_use_upcycling=True, num_experts=8, **further)
    long = pretrain("long", **further | longer)
    print(f"| After {FURTHER} more iterations | Loss at 256 | At 1,024 |\n{'| --- ' * 3}|")
    print(f"| None | {loss(folder / 'cool1'):.4f} | |\n| With no change | {loss(dense):.4f} | |")
    print(f"| Upcycled | {loss(mixture):.4f} | |\n| At 1,024 tokens | {loss(long):.4f} | {loss(long, 1024):.4f} |")


class Random(StoredModel):
    """A billion parameters, of which a quarter are in one tensor, as an embedding's may be."""

    name = location = "random"
    settings = vars(ModelSettings())

    def shapes(self) -> Shapes:
        return {"table": (128_000, 2048)} | {f"matrix{number}": (8192, 2048) for number in range(44)}

    def read(self, name: str, start: int, stop: int) -> torch.Tensor:
        return torch.rand(stop - start)

    def tokenizer(self) -> None:
        return None

    def take_fingerprint(self, ranks: Ranks) -> str:
        return "random"


def memory(folder: Path) -> None:
    def pieces(model: StoredModel, names: list[str]) -> Iterator[Piece]:
        for name, shape in model.shapes().items():
            yield Piece(WEIGHTS + name, shape, 0, model.read(name, 0, math.prod(shape)))

    for name in ("first", "second"):
        write_weights(Random(), {"location": name}, pieces, folder / name, Ranks())
    words = ["average", f"{folder}/first", f"{folder}/second", "--output", f"{folder}/average"]
    printed = subprocess.check_output(
        [sys.executable, "-c", PEAK_OF, sys.executable, "-m", "megatrain", *words], text=True
    )
    count = sum(map(math.prod, Random().shapes().values()))
    print(f"averaging two models of {count:,} parameters peaks at {int(printed.split()[-1]) / 2**20:.2f} GiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["quality", "memory"])
    parser.add_argument("texts", nargs="*")
    parser.add_argument("--seeds", type=int, default=3)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if flags.what == "memory":
            memory(Path(folder))
        else:
            train, valid = flags.texts
            quality(train, valid, flags.seeds, Path(folder))


if __name__ == "__main__":
    main()
