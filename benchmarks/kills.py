"""Kills a run again and again, also in the middle of saves, and compares it with one that was left alone.

    python benchmarks/kills.py TEXT [--kills 30] [--change-layouts]

Each kill is a SIGKILL, to one rank and then the other. A kill counts as inside a save if it leaves that save's draft.
"""

import argparse
import json
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from megatrain.checkpoint.manifest import Manifest
from megatrain.checkpoint.run_folder import RunFolder, iteration_of
from megatrain.verify.trials import largest

ROOT = Path(__file__).parent.parent
FLAGS = (
    "--preset tiny --lr 1e-3 --split 90,10,0 --hidden-dropout 0.1 --global-batch-size 8 --micro-batch-size 4 "
    "--precision fp32 --no-compile --log-interval 1 --eval-interval 10 --eval-iters 1 --save-interval 4 --keep-last 2"
)
COMPARED, LONGEST_LIFE = 10, 18  # iterations after each restart
Layout = tuple[int, int]  # ranks and ZeRO stage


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
        command = [sys.executable, ROOT / "launch/pretrain.py", *words, "--zero-stage", stage, "--save", run.path]
        self._log = run.path.with_suffix(".log")
        with self._log.open("w") as log:
            self.ranks = [
                subprocess.Popen(
                    list(map(str, command)),
                    env=os.environ | {k: str(v) for k, v in (shared | {"RANK": rank, "LOCAL_RANK": rank}).items()},
                    stdout=log,
                    stderr=log,
                )
                for rank in range(size)
            ]

    def losses(self) -> dict[int, float]:
        return losses_in(records(self._run)[self._earlier :])

    def is_saving(self) -> bool:
        """A draft that is older than the newest checkpoint is a removal."""
        newest = max(map(iteration_of, self._run.steps()), default=0)
        return any(iteration_of(draft.with_suffix("")) > newest for draft in self._run.path.glob(".global_step*.tmp"))

    def wait_until(self, condition: Callable[[], bool], pause: float) -> None:
        while not condition():
            if any(rank.poll() is not None for rank in self.ranks):
                self.kill(random.Random())
                sys.exit(f"the run ended by itself:\n{self._log.read_text()}")
            time.sleep(pause)

    def kill(self, chance: random.Random) -> None:
        for rank in chance.sample(self.ranks, len(self.ranks)):
            rank.kill()
        for rank in self.ranks:
            rank.wait()

    def finish(self) -> None:
        if any(rank.wait() for rank in self.ranks):
            sys.exit(self._log.read_text())


def records(run: RunFolder) -> list[dict]:
    found, path = [], run.path / "metrics.jsonl"
    for line in path.read_text().splitlines() if path.exists() else []:
        with suppress(ValueError):
            found.append(json.loads(line))
    return found


def losses_in(entries: list[dict]) -> dict[int, float]:
    return {entry["iteration"]: entry["loss"] for entry in entries if entry["event"] == "train"}


def live_and_die(life: Life, aim_at_a_save: bool, least: int, chance: random.Random) -> None:
    length = chance.randint(least, COMPARED + 2)
    life.wait_until(lambda: len(life.losses()) >= length, 0.01)
    if aim_at_a_save:
        life.wait_until(life.is_saving, 0.0005)
    time.sleep(chance.uniform(0, 0.005 if aim_at_a_save else 0.03))
    life.kill(chance)


def measure(text: Path, kills: int, change_layouts: bool, seed: int, folder: Path) -> dict:
    chance, layout = random.Random(seed), (2, 2)
    words = [*FLAGS.split(), "--data-path", str(text), "--train-iters", str((kills + 1) * LONGEST_LIFE)]
    unbroken, broken = RunFolder(folder / "unbroken"), RunFolder(folder / "broken")
    Life(unbroken, words, layout).finish()
    expected = losses_in(records(unbroken))

    inside_saves, differences = 0, []
    for number in range(kills + 1):
        life = Life(broken, words, layout)
        if number < kills:
            live_and_die(life, number % 3 < 2, COMPARED if change_layouts else 1, chance)
            inside_saves += life.is_saving()
        else:
            life.finish()
        losses = list(life.losses().items())[: COMPARED if change_layouts else None]
        differences += [abs(loss - expected[iteration]) for iteration, loss in losses]
        if change_layouts:
            layout = (3 - layout[0], chance.choice([stage for stage in range(4) if stage != layout[1]]))

    files = [Manifest.read(run.steps()[0]).files for run in (unbroken, broken)]
    return {
        "kills": kills,
        "inside_saves": inside_saves,
        "iterations": len(expected),
        "every_iteration_logged": losses_in(records(broken)).keys() == expected.keys(),
        "losses_compared": len(differences),
        "largest_loss_difference": largest(differences),
        "final_tensors_identical": files[0] == files[1],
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
