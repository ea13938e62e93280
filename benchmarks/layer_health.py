"""What watching the layers and the ranks costs, and whether growing attention logits are found in time and cured.

    python benchmarks/layer_health.py cost TEXT [FLAG=VALUE...]
    python benchmarks/layer_health.py logits TEXT [--seeds 3]

`cost` measures the layers in every other iteration of one run, and compares the processor time of neighbours. The
ranks' history is too cheap for that, so its own calls are timed. `logits` trains at a rate that is too high, with and
without --qk-clip, and reads the log as it stood after each record.
"""

import argparse
import io
import json
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, redirect_stdout
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import megatrain
from megatrain.logs.report import Report
from megatrain.logs.source import Source
from megatrain.training.callbacks.rank_report import RankReport

INTERVAL = 10
COSTED: dict[str, Any] = {"preset": "llama-tiny", "compile": False, "train_iters": 121, "eval_iters": 0}
UNSTABLE: dict[str, Any] = {"model": "llama", "num_layers": 2, "hidden_size": 64, "num_attention_heads": 2}
UNSTABLE |= {"tokenizer": "char", "seq_length": 32, "global_batch_size": 16, "micro_batch_size": 16, "eval_iters": 0}
UNSTABLE |= {"precision": "fp32", "compile": False, "train_iters": 600, "log_interval": INTERVAL, "weight_decay": 0}
UNSTABLE |= {"lr": 0.06, "lr_warmup_iters": 300, "lr_decay_style": "constant", "log_layer_stats": True}
DEPARTURE = 0.1  # above the loss of the clipped run, for good


class Stopwatch(megatrain.Callback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_iteration_end(self, trainer: Any, result: Any) -> None:
        self.ends.append(time.process_time())

    def seconds(self) -> list[float]:
        """Of each iteration from the second on."""
        return [end - before for before, end in zip(self.ends, self.ends[1:], strict=False)]


def train(text: Path, run: Path, **keywords: Any) -> list[dict[str, Any]]:
    with redirect_stdout(io.StringIO()):
        megatrain.pretrain(data_path=text, save=run, **keywords)
    return [
        each for each in map(json.loads, (run / "metrics.jsonl").read_text().splitlines()) if each["event"] == "train"
    ]


def cost(text: Path, folder: Path, more: dict[str, Any]) -> None:
    def paired(name: str, **keywords: Any) -> float:
        """Return by how much a logged iteration is longer than the next, as a share of that."""
        train(text, folder / name, callbacks=[watch := Stopwatch()], log_interval=2, **COSTED | more | keywords)
        seconds = watch.seconds()[10:]
        return median(logged / plain - 1 for logged, plain in zip(seconds[::2], seconds[1::2], strict=True))

    extra = paired("layers", log_layer_stats=True) - paired("plain")
    print(
        f"--log-layer-stats: {extra:.1%} of a logged iteration, so {extra / INTERVAL:.2%} at an interval of {INTERVAL}"
    )

    spent = [0.0]

    def timed(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            began = time.process_time()
            result = method(*arguments)
            spent[0] += time.process_time() - began
            return result

        return call

    with ExitStack() as patches:
        for name in ("on_iteration_end", "take", "add", "_time_collection"):
            patches.enter_context(patch.object(RankReport, name, timed(getattr(RankReport, name))))
        train(text, folder / "ranks", callbacks=[watch := Stopwatch()], log_interval=INTERVAL, **COSTED | more)
    seconds = watch.seconds()
    print(f"the ranks' history: {spent[0] / sum(seconds):.3%} of iterations of {1000 * median(seconds):.0f} ms")


def first_warning(run: Path) -> int | None:
    """Return the first record after which the log has the finding."""
    lines = (run / "metrics.jsonl").read_text().splitlines(keepends=True)
    for count in (number + 1 for number, line in enumerate(lines) if '"train"' in line):
        (run / "metrics.jsonl").write_text("".join(lines[:count]))
        with closing(Source(str(run))) as source:
            report = Report.of(source.read_all())
        if any(finding.kind == "growing-logits" for finding in report.findings):
            return report.summary.iteration
    return None


def logits(text: Path, folder: Path, seed: int, more: dict[str, Any]) -> None:
    free = train(text, folder / f"free-{seed}", seed=seed, **UNSTABLE | more)
    clipped = train(text, folder / f"clipped-{seed}", seed=seed, qk_clip=True, qk_clip_threshold=30, **UNSTABLE | more)
    near = [
        own["iteration"] for own, other in zip(free, clipped, strict=True) if own["loss"] < other["loss"] + DEPARTURE
    ]
    departure = f"departs at {near[-1] + INTERVAL}" if near[-1] < free[-1]["iteration"] else "never departs"
    print(
        f"seed {seed}: the finding is at iteration {first_warning(folder / f'free-{seed}')}, and the loss {departure}"
    )
    for name, records in [("free", free), ("clipped", clipped)]:
        largest = max(own.get("max_attention_logit", 0) for own in records[-1]["layers"].values())
        loss = median(record["loss"] for record in records[-5:])
        print(f"  {name}: the loss ends at {loss:.3f}, and the largest logit at {largest:,.0f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["cost", "logits"])
    parser.add_argument("text", type=Path)
    parser.add_argument("settings", nargs="*", metavar="FLAG=VALUE")
    parser.add_argument("--seeds", type=int, default=3)
    flags = parser.parse_args()
    more = dict(word.replace("-", "_", word.partition("=")[0].count("-")).split("=") for word in flags.settings)
    with tempfile.TemporaryDirectory() as folder:
        if flags.part == "cost":
            cost(flags.text, Path(folder), more)
        for seed in range(flags.seeds) if flags.part == "logits" else ():
            logits(flags.text, Path(folder), seed, more)


if __name__ == "__main__":
    main()
