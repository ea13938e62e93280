"""Start-up on a large dataset, and the speed of `preprocess`.

    python benchmarks/data_scale.py start-up
    python benchmarks/data_scale.py preprocess input.txt TOKENIZER [SHARDS]
    python benchmarks/data_scale.py killed input.txt TOKENIZER [SHARDS]

start-up writes a sparse dataset of 10 billion tokens in 10 million documents. A fresh process then imports what it
needs, opens the data and loads one batch, from the start and from near the end of 10 passes.

preprocess makes shards of 1 MB of JSON Lines from the paragraphs of a text. It alternates the tokenizer's own batch
call, on every core with the texts in memory, and the whole command. killed stops the command halfway, and repeats it.
"""

import argparse
import filecmp
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import cache, partial
from itertools import accumulate
from pathlib import Path
from statistics import fmean

import numpy as np

from megatrain.config.settings import TokenizerSettings
from megatrain.data.text.indexed import index_header, pair_of
from megatrain.data.text.preprocess import usable_cores
from megatrain.data.tokenizers.loading import open_tokenizer

DOCUMENTS, TOKENS, BATCH, CONTEXT, PASSES = 10**7, 10**10, 512, 2048, 10
TURN_SECONDS = 5


def write_sparse(prefix: Path) -> None:
    half = np.random.default_rng(0).integers(1, 2 * TOKENS // DOCUMENTS, size=DOCUMENTS // 2)
    lengths = np.concatenate([half, 2 * TOKENS // DOCUMENTS - half])
    with prefix.with_suffix(".idx").open("wb") as index, prefix.with_suffix(".bin").open("wb") as content:
        index.write(index_header(np.dtype("<u2"), DOCUMENTS, DOCUMENTS + 1))
        for column in (lengths.astype("<i4"), 2 * (np.cumsum(lengths) - lengths), np.arange(DOCUMENTS + 1)):
            index.write(column.data)
        content.truncate(2 * TOKENS)


def first_batch(prefix: str, iteration: int) -> None:
    from torch.utils.data import default_collate

    from megatrain.config.keywords import read_keywords
    from megatrain.config.resolve import OPTIONS, gather, resolve
    from megatrain.data.batches import BatchSharder, TrainingBatches
    from megatrain.distributed.ranks import Ranks
    from megatrain.tasks.opening import open_data
    from megatrain.tasks.run_data import Learner

    keywords = {"data_path": prefix, "vocab_size": 50_257, "seq_length": CONTEXT, "global_batch_size": BATCH}
    settings = resolve(gather(read_keywords(keywords, OPTIONS, str)), ranks=1)
    data_schedule = open_data(settings, [None] * 3, Learner(), False, lambda line: None).data_schedule(
        settings.training
    )
    batches = TrainingBatches(data_schedule, BatchSharder(Ranks(), 8, default_collate), settings.training.seed)
    batches.load_state_dict(batches.state_dict() | {"cursors": [iteration * BATCH]}, iteration)
    assert sum(batch.examples for batch in next(batches)) == BATCH


def _watched(words: Iterable[object]) -> list[str]:
    """Through a small go-between, since a process starts with the peak memory of the one that forked it."""
    watch = "import os, subprocess, sys; print(os.wait4(subprocess.Popen(sys.argv[1:]).pid, 0)[2].ru_maxrss)"
    return [sys.executable, "-c", watch, sys.executable, *map(str, words)]


def _peak(printed: bytes) -> str:
    return f"{int(printed.split()[-1]) / 1024:.0f} MB"


def run_child(*words: object) -> str:
    started = time.perf_counter()
    done = subprocess.run(_watched(words), capture_output=True)
    if done.stderr:
        sys.exit(done.stderr.decode())
    return f"{time.perf_counter() - started:.1f} s, {_peak(done.stdout)}"


def start_up(folder: Path) -> None:
    write_sparse(folder / "sparse")
    for iteration in (0, PASSES * TOKENS // (BATCH * CONTEXT) - 10):
        print(f"after iteration {iteration:,}:", run_child(__file__, "first-batch", folder / "sparse", iteration))


@cache
def _own_batch_call(name: str) -> Callable[[list[str]], object]:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    held = vars(open_tokenizer(TokenizerSettings(name), str))
    if "_processor" in held:
        return partial(held["_processor"].encode, num_threads=1)
    return held["_backend"].encode_batch_fast


def _tokenizers_rate(name: str, texts: list[str]) -> float:
    """Return how many times a second the tokenizer alone gets through these texts, which are in memory."""
    encode = _own_batch_call(name)
    started = time.perf_counter()
    for _ in range(2):
        for first in range(0, len(texts), 1000):
            encode(texts[first : first + 1000])
    return 2 / (time.perf_counter() - started)


def _on_every_core(pool: ProcessPoolExecutor, name: str, texts: list[str]) -> float:
    return sum(pool.map(partial(_tokenizers_rate, name), [texts] * usable_cores()))


def _in_turns(words: list[object], between: Callable[[], float]) -> tuple[float, str, list[float]]:
    """Run a command, and pause it every few seconds to call `between`. A machine's speed drifts over minutes.

    Return the seconds for which the command ran, its peak memory, and the results of `between`.
    """
    seconds, results = 0.0, []
    with subprocess.Popen(_watched(words), stdout=subprocess.PIPE, start_new_session=True) as process:
        while process.returncode is None:
            os.killpg(process.pid, signal.SIGSTOP)
            results.append(between())
            started = time.perf_counter()
            os.killpg(process.pid, signal.SIGCONT)
            with suppress(subprocess.TimeoutExpired):
                printed, _ = process.communicate(timeout=TURN_SECONDS)
            seconds += time.perf_counter() - started
    return seconds, _peak(printed), results


def _shards(folder: Path, texts: list[str], count: int) -> tuple[list[str], list[object]]:
    """Write `count` shards of about 1 MB. Return the texts of one, and the flags that preprocess them."""
    taken = sum(size < 2**20 for size in accumulate(map(len, texts)))
    shutil.rmtree(folder / "in", ignore_errors=True)
    (folder / "in").mkdir()
    lines = [json.dumps({"text": text}) + "\n" for text in texts[:taken]]
    for number in range(count):
        (folder / "in" / f"{number:04d}.jsonl").write_text("".join(lines[number:] + lines[:number]))
    return texts[:taken], ["-m", "megatrain", "preprocess", "--input", folder / "in", "--append-eod", "--overwrite"]


def preprocess(folder: Path, text: str, name: str, shards: str = "100") -> None:
    paragraphs = [part for part in Path(text).read_text().split("\n\n") if part.strip()]
    cores = usable_cores()
    for joined in (1, 20):
        texts = ["\n\n".join(paragraphs[n : n + joined]) for n in range(0, len(paragraphs), joined)]
        texts, words = _shards(folder, texts, int(shards))
        words += ["--tokenizer", name, "--output-prefix", folder / "out"]
        with ProcessPoolExecutor(cores) as pool:
            seconds, peak, rates = _in_turns(words, partial(_on_every_core, pool, name, texts))
        print(
            f"{shards} shards, documents of {sum(map(len, texts)) / len(texts):,.0f} characters: {seconds:.0f} s, "
            f"{peak}, {int(shards) / seconds / fmean(rates):.0%} of the tokenizer's speed on {cores} cores "
            f"({min(rates):.1f} to {max(rates):.1f} shards/s in {len(rates)} turns)",
            flush=True,
        )


def killed(folder: Path, text: str, name: str, shards: str = "100") -> None:
    _, words = _shards(folder, Path(text).read_text().split("\n\n"), int(shards))
    words += ["--tokenizer", name, "--output-prefix"]
    run_child(*words, folder / "whole")
    parts = folder / "out_text_document.shards"
    with subprocess.Popen([sys.executable, *map(str, [*words, folder / "out"])]) as process:
        while len(list(parts.glob("*.idx"))) < int(shards) // 2:
            time.sleep(0.05)
        process.kill()
    time.sleep(1)
    finished, begun = len(list(parts.glob("*.idx"))), len(list(parts.glob(".*.bin.*")))
    cost = run_child(*words, folder / "out")
    pairs = zip(*(pair_of(folder / f"{each}_text_document") for each in ("whole", "out")), strict=True)
    verdict = "the same bytes" if all(filecmp.cmp(one, other, False) for one, other in pairs) else "OTHER BYTES"
    print(f"killed with {finished} shards finished and {begun} begun; the rest took {cost}, and gave {verdict}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["start-up", "preprocess", "killed", "first-batch"])
    parser.add_argument("arguments", nargs="*")
    flags = parser.parse_args()
    if flags.what == "first-batch":
        return first_batch(flags.arguments[0], int(flags.arguments[1]))
    with tempfile.TemporaryDirectory() as folder:
        tasks: dict[str, Callable[..., None]] = {"start-up": start_up, "preprocess": preprocess, "killed": killed}
        tasks[flags.what](Path(folder), *flags.arguments)


if __name__ == "__main__":
    main()
