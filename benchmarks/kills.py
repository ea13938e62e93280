"""Kills a run again and again, also in the middle of saves, and compares it with one that was left alone.

    python benchmarks/kills.py TEXT [--kills 30] [--change-layouts]

Each kill is a SIGKILL, to one rank and then the other. A kill counts as inside a save if it leaves that save's draft.
With --change-layouts the run is bitwise, and each restart has another count of 1 to 4 ranks and another ZeRO stage.
"""

import argparse
import json
import math
import multiprocessing
import os
import random
import socket
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch

from megatrain.checkpoint.reader import Checkpoint
from megatrain.checkpoint.run_folder import RunFolder, iteration_of
from megatrain.commands.main import main as run_command
from megatrain.distributed.ranks import Ranks
from megatrain.verify.trials import largest

FLAGS = (
    "--preset tiny --lr 1e-3 --split 90,10,0 --hidden-dropout 0.1 --global-batch-size 8 --micro-batch-size 2 "
    "--precision fp32 --no-compile --log-interval 1 --eval-interval 10 --eval-iters 1 --save-interval 4 --keep-last 2"
)
LATEST_KILL, LONGEST_LIFE = 12, 18  # iterations after each restart
Layout = tuple[int, int]  # ranks and ZeRO stage

# Ranks are forked from a process that has only made the slow imports. On a GPU, DeepSpeed's would start CUDA there.
FORKS = multiprocessing.get_context("forkserver")
_IMPORTS = ["megatrain.training.run", "torch.utils.tensorboard", "torch._dynamo"]
FORKS.set_forkserver_preload(_IMPORTS + ([] if torch.cuda.is_available() else ["megatrain.engine.deepspeed.engine"]))


def run_rank(words: list[str], variables: dict[str, object], log: Path) -> None:
    os.environ.update({name: str(value) for name, value in variables.items()})
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(output, stream)
    sys.exit(run_command(["pretrain", *words]))


class Life:
    """One start of the run."""

    def __init__(self, run: RunFolder, words: list[str], layout: Layout) -> None:
        self._run, self._earlier = run, len(records(run))
        self.resumed_at = max(map(iteration_of, run.steps()), default=0)
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        size, stage = layout
        shared = {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        words = [*words, "--zero-stage", str(stage), "--save", str(run.path)]
        self._log = run.path.with_suffix(".log")
        self._log.write_text("")
        self.ranks = [
            FORKS.Process(target=run_rank, args=(words, shared | {"RANK": rank, "LOCAL_RANK": rank}, self._log))
            for rank in range(size)
        ]
        for rank in self.ranks:
            rank.start()

    def losses(self) -> dict[int, float]:
        return losses_in(records(self._run)[self._earlier :])

    def is_saving(self) -> bool:
        """A draft that is older than the newest checkpoint is a removal."""
        newest = max(map(iteration_of, self._run.steps()), default=0)
        return any(iteration_of(draft.with_suffix("")) > newest for draft in self._run.path.glob(".global_step*.tmp"))

    def wait_until(self, condition: Callable[[], bool], pause: float) -> None:
        while not condition():
            if any(rank.exitcode is not None for rank in self.ranks):
                self.kill(random.Random())
                sys.exit(f"the run ended by itself:\n{self._log.read_text()}")
            time.sleep(pause)

    def kill(self, chance: random.Random) -> None:
        for rank in chance.sample(self.ranks, len(self.ranks)):
            rank.kill()
        for rank in self.ranks:
            rank.join()

    def finish(self) -> None:
        for rank in self.ranks:
            rank.join()
        if any(rank.exitcode for rank in self.ranks):
            sys.exit(self._log.read_text())


def records(run: RunFolder) -> list[dict]:
    found, path = [], run.path / "metrics.jsonl"
    for line in path.read_text().splitlines() if path.exists() else []:
        with suppress(ValueError):
            found.append(json.loads(line))
    return found


def losses_in(entries: list[dict]) -> dict[int, float]:
    return {entry["iteration"]: entry["loss"] for entry in entries if entry["event"] == "train"}


def live_and_die(life: Life, aim_at_a_save: bool, chance: random.Random) -> None:
    length = chance.randint(1, LATEST_KILL)
    life.wait_until(lambda: len(life.losses()) >= length, 0.01)
    if aim_at_a_save:
        life.wait_until(life.is_saving, 0.0005)
    time.sleep(chance.uniform(0, 0.005 if aim_at_a_save else 0.03))
    life.kill(chance)


def other_than(last: int, choices: range, chance: random.Random) -> int:
    return chance.choice([each for each in choices if each != last])


def final_tensors(run: RunFolder) -> dict[str, bytes]:
    checkpoint = Checkpoint(run.steps()[0], Ranks())
    sizes = {name: math.prod(entry["shape"]) for name, entry in checkpoint.manifest.tensors.items()}
    return {name: checkpoint.read(name, 0, size).numpy().tobytes() for name, size in sizes.items()}


def measure(text: Path, kills: int, change_layouts: bool, seed: int, folder: Path) -> dict:
    chance, layout = random.Random(seed), (2, 2)
    words = [*FLAGS.split(), "--data-path", str(text), "--train-iters", str((kills + 1) * LONGEST_LIFE)]
    words += ["--bitwise"] if change_layouts else []
    unbroken, broken = RunFolder(folder / "unbroken"), RunFolder(folder / "broken")
    Life(unbroken, words, layout).finish()
    expected = losses_in(records(unbroken))

    inside_saves, differences = 0, []
    for number in range(kills + 1):
        life = Life(broken, words, layout)
        if number < kills:
            live_and_die(life, number % 3 < 2, chance)
            inside_saves += life.is_saving()
        else:
            life.finish()
        differences += [abs(loss - expected[iteration]) for iteration, loss in life.losses().items()]
        if change_layouts:
            layout = (other_than(layout[0], range(1, 5), chance), other_than(layout[1], range(4), chance))

    ours, theirs = map(final_tensors, (broken, unbroken))
    return {
        "kills": kills,
        "inside_saves": inside_saves,
        "iterations": len(expected),
        "every_iteration_logged": losses_in(records(broken)).keys() == expected.keys(),
        "losses_compared": len(differences),
        "largest_loss_difference": largest(differences),
        "final_tensors_identical": ours == theirs,
        "same_best": broken.best.resolve().name == unbroken.best.resolve().name,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--change-layouts", action="store_true", help="other ranks and another stage at each restart")
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(measure(flags.text, flags.kills, flags.change_layouts, flags.seed, Path(folder)), indent=1))


if __name__ == "__main__":
    main()
