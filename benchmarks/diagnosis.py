"""Whether the first finding of `megatrain logs` names a planted fault, with its rank and its onset.

    PYTHONPATH=. python benchmarks/diagnosis.py [PLANT...] [--seeds 3] [--healthy 10]

Each cause of slowness costs a tenth of a healthy iteration, on 4 ranks that pose as 2 hosts. The model is tiny, and
each block sleeps in place of a GPU's work, so that the ranks need no core each. Other work on their cores slows their
collectives, which is then found too. Each ending is planted in a job of 3 new processes.
"""

import argparse
import gc
import io
import os
import random
import resource
import signal
import sys
import tempfile
import time
from contextlib import ExitStack, closing, redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.utils.data import default_collate

import megatrain
from megatrain.errors import MegatrainError
from megatrain.logs.report import Report
from megatrain.logs.source import Source
from megatrain.models.backbone import Block
from megatrain.models.experts.mixture import Experts, Mixture
from tests.pair import FORKS, Pair, free_port

COST = 0.1
INTERVAL, LENGTH, ROWS = 4, 48, 2
RUN: dict[str, Any] = {"num_layers": 2, "hidden_size": 16, "num_attention_heads": 2, "seq_length": 64, "vocab_size": 16}
RUN |= {"lr": 3e-3}
RUN |= {"precision": "fp32", "compile": False, "micro_batch_size": ROWS, "log_interval": INTERVAL, "train_iters": 60}
LAYOUTS: dict[str, dict[str, Any]] = {
    "zero-1": {"zero_stage": 1, "global_batch_size": 4 * ROWS},
    "zero-2": {"zero_stage": 2, "global_batch_size": 4 * ROWS},
    "pipeline": {"pipeline_model_parallel_size": 2, "global_batch_size": 16 * ROWS, "train_iters": 28},
    "experts": {
        "num_experts": 4,
        "topk": 1,
        "expert_interval": 2,
        "expert_parallel_size": 4,
        "global_batch_size": 4 * ROWS,
    },
}
# Each plant's finding and layout.
SLOWNESS = {
    "rank-always": ("slow-rank", "zero-2"),
    "rank-from": ("slow-rank", "zero-1"),
    "rank-at-times": ("slow-rank", "zero-1"),
    "host": ("slow-host", "zero-2"),
    "stages": ("uneven-stages", "pipeline"),
    "lengths": ("uneven-lengths", "zero-1"),
    "experts": ("uneven-experts", "experts"),
    "garbage": ("garbage-collection", "zero-1"),
    "reader": ("data", "zero-1"),
    "link": ("slow-link", "zero-1"),
}
ENDINGS: dict[str, dict[str, Any]] = {
    "host-out-of-memory": {},
    "gpu-out-of-memory": {},
    "signal": {},
    "killed": {},
    "time-limit": {"exit_duration_in_mins": 0.2, "train_iters": 10**5},
    "hang": {"distributed_timeout_minutes": 0.15},
    "mismatched-collectives": {"distributed_timeout_minutes": 0.15},
    "disk-full": {"save_interval": 1, "keep_last": 1, "hidden_size": 128, "save_buffer_mb": 0},
    "divergence": {"max_skipped_in_a_row": 8},
}
OF_NO_RANK = ("lengths", "garbage", "link", "time-limit", "divergence")


@dataclass(frozen=True)
class Trial:
    plant: str
    seed: int
    rank: int
    onset: int
    sleep_ms: float = 0.0  # of a healthy rank in an iteration
    cost_ms: float = 0.0

    @classmethod
    def drawn(cls, plant: str, seed: int, ranks: int) -> "Trial":
        chance = random.Random(f"{plant} {seed}")
        rank, onset = chance.randrange(ranks), chance.randrange(13, 25)
        rank -= rank % 2 if plant in ("host", "stages") else 0  # the first of its host or stage
        return cls(plant, seed, rank, 1 if plant in ("rank-always", "stages") else onset)


class Slowness(megatrain.Callback):
    """Sleeps in place of the blocks' work, and plants a cause of slowness."""

    def __init__(self, trial: Trial, passes: int) -> None:
        self.trial, self.passes, self.rank = trial, passes, int(os.environ["RANK"])
        self.chance = random.Random(f"{trial} {self.rank}")
        self.plant, self.extra_ms, self.blocks = "", 0.0, 1
        self.garbage: list[list] = []

    def on_train_begin(self, trainer: Any) -> None:
        blocks = [module for module in trainer.model.modules() if isinstance(module, Block)]
        self.blocks = len(blocks)
        for block in blocks:
            block.register_forward_hook(self.compute)
            if isinstance(block.feed_forward, Mixture):
                block.feed_forward.router.register_forward_hook(self.route)
        if self.trial.plant == "garbage":
            gc.freeze()
            self.garbage = [[] for _ in range(200_000)]
            gc.collect()
            began = time.process_time()
            gc.collect()
            self.garbage = [[] for _ in range(int(200 * self.trial.cost_ms / (time.process_time() - began)))]

    def on_iteration_begin(self, trainer: Any) -> None:
        trial, iteration = self.trial, trainer.progress.iteration + 1
        self.plant = trial.plant if iteration >= trial.onset else ""
        is_drawn = iteration == trial.onset or self.chance.random() < 1 / 4
        is_mine, is_my_half = self.rank == trial.rank, self.rank // 2 == trial.rank // 2
        # A stage costs the run half of its excess, since the other could take over that much.
        costs = {"rank-always": is_mine, "rank-from": is_mine, "rank-at-times": 4 * (is_mine and is_drawn)}
        self.extra_ms = (costs | {"host": is_my_half, "stages": 2 * is_my_half}).get(self.plant, 0) * trial.cost_ms

    def compute(self, block: Any, inputs: Any, output: torch.Tensor) -> None:
        if self.plant == "garbage" and self.chance.random() < 1 / 6:  # so one rank or another does in most iterations
            gc.collect()
        ms = self.trial.sleep_ms * output.shape[1] / LENGTH + self.extra_ms
        time.sleep(ms / self.blocks / self.passes / 1000)

    def route(self, router: Any, inputs: Any, scores: torch.Tensor) -> torch.Tensor:
        """Deal the tokens out evenly, and then give one expert as many more as it takes the cost to compute."""
        choices = torch.arange(len(scores)) % 4
        choices[: len(scores) // 3 * (self.plant == "experts")] = self.trial.rank
        return scores + 100 * torch.nn.functional.one_hot(choices, 4)

    def collate(self, samples: list[Any]) -> dict[str, torch.Tensor]:
        if self.plant == "reader" and self.rank == self.trial.rank:
            time.sleep(self.trial.cost_ms / 1000)
        # The longest of four lengths lies 0.6 of their spread above the mean.
        spread = self.trial.cost_ms / self.trial.sleep_ms / 0.6
        length = round(LENGTH * (1 + self.chance.uniform(-spread, spread) * (self.plant == "lengths")))
        return {name: values[:, :length] for name, values in default_collate(samples).items()}

    def patches(self) -> list[Any]:
        all_reduce, forward = dist.all_reduce, Experts.forward

        def slow_all_reduce(tensor: torch.Tensor, **keywords: Any) -> Any:
            if self.plant == "link" and self.rank == self.trial.rank and tensor.dtype == torch.float64:
                time.sleep(self.trial.cost_ms / 1000)  # in the step's one sum
            return all_reduce(tensor, **keywords)

        def sleeping_experts(experts: Any, tokens: torch.Tensor, choices: torch.Tensor) -> torch.Tensor:
            time.sleep(self.trial.cost_ms * len(tokens) / (ROWS * LENGTH) / 1000)
            return forward(experts, tokens, choices)

        links = [patch.object(dist, "all_reduce", slow_all_reduce)] if self.trial.plant == "link" else []
        host = patch("socket.gethostname", lambda: f"host{self.rank // 2}")
        return [host, patch.object(Experts, "forward", sleeping_experts), *links]


class Failure(megatrain.Callback):
    """Plants an ending in the forward pass of one iteration."""

    def __init__(self, trial: Trial) -> None:
        self.trial = trial

    def on_iteration_begin(self, trainer: Any) -> None:
        if trainer.progress.iteration + 1 == self.trial.onset and trainer.rank == self.trial.rank:
            trainer.model.register_forward_hook(self.fail)

    def fail(self, model: Any, inputs: Any, loss: torch.Tensor) -> torch.Tensor:
        match self.trial.plant:
            case "host-out-of-memory":
                torch.empty(2**55, device="cpu")
            case "gpu-out-of-memory":  # past the allocator's own limit, since the null runtime has none
                torch.cuda.set_per_process_memory_fraction(0.001)
                torch.empty(2**28, device=loss.device)
            case "signal" | "killed":
                os.kill(os.getpid(), signal.SIGTERM if self.trial.plant == "signal" else signal.SIGKILL)
            case "hang":
                time.sleep(600)
            case "mismatched-collectives":
                dist.all_reduce(torch.ones(1, device=loss.device))
            case "disk-full":  # the logs still fit
                resource.setrlimit(resource.RLIMIT_FSIZE, (2**18, 2**18))
            case "divergence":
                return loss * torch.inf
        return loss


def pretrain(seed: int, **keywords: Any) -> None:
    rows = (torch.arange(65) + torch.arange(512)[:, None]) % 16
    data = [{"tokens": row[:-1], "labels": row[1:]} for row in rows]
    megatrain.pretrain(train_data=data, seed=seed, **RUN | keywords)


def train_slowly(trial: Trial, run: Path, **keywords: Any) -> None:
    slowness = Slowness(trial, passes=8 if "pipeline_model_parallel_size" in keywords else 1)
    with ExitStack() as cleanup, redirect_stdout(io.StringIO()):
        for each in slowness.patches():
            cleanup.enter_context(each)
        pretrain(trial.seed, save=run, callbacks=[slowness], collate_fn=slowness.collate, **keywords)


def train_to_failure(trial: Trial, run: Path, rank: int, port: int) -> None:
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 3, "LOCAL_WORLD_SIZE": 3, "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in place.items()}, MASTER_ADDR="127.0.0.1")
    output = os.open(run.with_suffix(".out"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(output, stream)
    own = {"zero_stage": 1, "global_batch_size": 6 * ROWS} | ENDINGS[trial.plant]
    try:
        pretrain(trial.seed, save=run, callbacks=[Failure(trial)], **own)
    except MegatrainError as error:
        sys.exit(f"megatrain: error: {error}")


def end(trial: Trial, run: Path) -> None:
    port = free_port()
    ranks = [FORKS.Process(target=train_to_failure, args=(trial, run, rank, port)) for rank in range(3)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(120)
        rank.kill()


def first_finding(run: Path) -> tuple[Any, float]:
    """Return a run's first finding, if any, and the time of an iteration."""
    with closing(Source(str(run))) as source:
        report = Report.of(source.read_all())
    return next(iter(report.findings), None), report.summary.iteration_ms


def judge(trial: Trial, kind: str, run: Path) -> bool:
    """Print and return whether the first finding has the kind, the rank and, within a log interval, the onset."""
    found, _ = first_finding(run)
    rank = None if trial.plant in OF_NO_RANK else trial.rank
    is_right = found is not None and (found.kind, found.rank) == (kind, rank)
    is_right = is_right and (trial.plant == "time-limit" or abs((found.iteration or 0) - trial.onset) <= INTERVAL)
    seen = f"{found.kind}, rank {found.rank}, from {found.iteration}" if found else "nothing"
    seen += f", {found.speedup:.2f} times as fast without" if found and found.speedup else ""
    print(
        f"{trial.plant} {trial.seed}, rank {rank}, from {trial.onset}: {seen}: {'right' if is_right else 'WRONG'}",
        flush=True,
    )
    return is_right


def measure_slowness(plants: list[str], flags: argparse.Namespace, folder: Path) -> tuple[list[bool], list[bool]]:
    """Return whether each plant was found, and whether each healthy run had no finding. Those also set the cost."""
    layouts = list(dict.fromkeys(SLOWNESS[plant][1] for plant in plants))
    usual_ms, clean, right = {}, [], []
    with closing(Pair(4)) as ranks:
        for seed in range(max(flags.healthy, len(layouts))):
            layout, run = layouts[seed % len(layouts)], folder / f"healthy-{seed}"
            ranks(
                train_slowly,
                Trial("", seed, 0, 0, flags.sleep_ms),
                run,
                **LAYOUTS[layout],
            )
            found, usual_ms[layout] = first_finding(run)
            clean.append(found is None)
            print(
                f"healthy {seed}, {layout}, {usual_ms[layout]:.0f} ms: {found.kind if found else 'no finding'}",
                flush=True,
            )
        for plant, seed in ((plant, seed) for seed in range(flags.seeds) for plant in plants):
            (kind, layout), run = SLOWNESS[plant], folder / f"{plant}-{seed}"
            trial = replace(Trial.drawn(plant, seed, 4), sleep_ms=flags.sleep_ms, cost_ms=COST * usual_ms[layout])
            ranks(train_slowly, trial, run, **LAYOUTS[layout])
            right.append(judge(trial, kind, run))
    return right, clean


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("plants", nargs="*", help=f"slowness, endings, or any of {', '.join([*SLOWNESS, *ENDINGS])}")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--healthy", type=int, default=10, help="runs; each layout has at least one")
    parser.add_argument("--sleep-ms", type=float, default=200)
    parser.add_argument("--keep", type=Path, help="a new folder for the runs")
    flags = parser.parse_args()
    chosen = {*flags.plants} or {"slowness", "endings"}
    if unknown := chosen - {"slowness", "endings", *SLOWNESS, *ENDINGS}:
        parser.error(f"there is no plant {min(unknown)}")
    endings = [name for name in ENDINGS if chosen & {name, "endings"}]
    endings = [name for name in endings if name != "gpu-out-of-memory" or torch.cuda.is_available()]
    with tempfile.TemporaryDirectory() as temporary:
        (folder := flags.keep or Path(temporary)).mkdir(exist_ok=True)
        if plants := [name for name in SLOWNESS if chosen & {name, "slowness"}]:
            right, clean = measure_slowness(plants, flags, folder)
            print(
                f"slowness: {sum(right)} of {len(right)} right; no finding in {sum(clean)} of {len(clean)} healthy runs"
            )
        right = []
        for trial in (Trial.drawn(plant, seed, 3) for seed in range(flags.seeds) for plant in endings):
            end(trial, run := folder / f"{trial.plant}-{trial.seed}")
            right.append(judge(trial, trial.plant, run))
        if endings:
            print(f"endings: {sum(right)} of {len(right)} right")


if __name__ == "__main__":
    main()
