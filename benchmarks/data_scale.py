"""Start-up on a large dataset, and the speed of `preprocess`.

    python benchmarks/data_scale.py start-up
    python benchmarks/data_scale.py preprocess input.txt TOKENIZER

start-up writes a sparse dataset of 10 billion tokens in 10 million documents. A fresh process then imports what it
needs, opens the data and loads one batch, from the start and from near the end of 10 passes.

preprocess makes JSON Lines of the paragraphs of a text, repeated. It alternates the tokenizer's own batch call, on
one core with the texts in memory, and what `preprocess --workers 1` does on that same core.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np

from megatrain.config.settings import TextSettings, TokenizerSettings
from megatrain.data.text.indexed import index_header
from megatrain.data.text.preprocess import tokenise_files
from megatrain.data.tokenizers.loading import open_tokenizer

DOCUMENTS, TOKENS, BATCH, CONTEXT, PASSES = 10**7, 10**10, 512, 2048, 10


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
    from megatrain.tasks.datasets import Growth, open_data

    keywords = {"data_path": prefix, "vocab_size": 50_257, "seq_length": CONTEXT, "global_batch_size": BATCH}
    settings = resolve(gather(read_keywords(keywords, OPTIONS, str)), ranks=1)
    data_schedule = open_data(settings, [None] * 3, None, Growth(), lambda line: None).data_schedule(
        settings.training, by_epochs=False
    )
    batches = TrainingBatches(data_schedule, BatchSharder(Ranks(), 8, default_collate), settings.training.seed)
    batches.load_state_dict(batches.state_dict() | {"cursors": [iteration * BATCH]}, iteration)
    assert sum(batch.examples for batch in next(batches)) == BATCH


def run_child(*words: object) -> str:
    """Through a small go-between, since a process starts with the peak memory of the one that forked it."""
    watch = "import os, subprocess, sys; print(os.wait4(subprocess.Popen(sys.argv[1:]).pid, 0)[2].ru_maxrss)"
    started = time.perf_counter()
    done = subprocess.run([sys.executable, "-c", watch, sys.executable, *map(str, words)], capture_output=True)
    if done.stderr:
        sys.exit(done.stderr.decode())
    return f"{time.perf_counter() - started:.1f} s, {int(done.stdout.split()[-1]) / 1024:.0f} MB"


def start_up(folder: Path) -> None:
    write_sparse(folder / "sparse")
    for iteration in (0, PASSES * TOKENS // (BATCH * CONTEXT) - 10):
        print(f"after iteration {iteration:,}:", run_child(__file__, "first-batch", folder / "sparse", iteration))


def preprocess(folder: Path, text: str, name: str) -> None:
    paragraphs = [part for part in Path(text).read_text().split("\n\n") if part.strip()]
    lines = "".join(json.dumps({"text": part}) + "\n" for part in paragraphs)
    corpus, copies = folder / "corpus.jsonl", max(1, 4 * 2**20 // len(lines))
    for times in (copies, 10 * copies):
        corpus.write_text(lines * times)
        flags = ["--input", corpus, "--tokenizer", name, "--output-prefix", folder / "out", "--append-eod"]
        print(f"{len(lines) * times / 2**20:.0f} MB on all cores:", run_child("-m", "megatrain", "preprocess", *flags))

    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    tokenizer = open_tokenizer(TokenizerSettings(name), str)
    assert tokenizer is not None
    held = vars(tokenizer)
    encode = held["_processor"].encode if "_processor" in held else held["_backend"].encode_batch_fast
    for joined in (1, 20):
        texts = ["\n\n".join(paragraphs[n : n + joined]) for n in range(0, len(paragraphs), joined)] * copies
        corpus.write_text("".join(json.dumps({"text": each}) + "\n" for each in texts))
        shares = []
        for _ in range(5):
            started = time.perf_counter()
            for first in range(0, len(texts), 1000):
                encode(texts[first : first + 1000])
            between = time.perf_counter()
            tokenise_files([corpus], TextSettings(), tokenizer, folder / "out", append_eod=True, workers=1)
            shares.append((between - started) / (time.perf_counter() - between))
        print(
            f"documents of {sum(map(len, texts)) / len(texts):,.0f} characters: {median(shares):.0%} of the "
            f"tokenizer's speed ({min(shares):.0%} to {max(shares):.0%})"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["start-up", "preprocess", "first-batch"])
    parser.add_argument("arguments", nargs="*")
    flags = parser.parse_args()
    if flags.what == "first-batch":
        return first_batch(flags.arguments[0], int(flags.arguments[1]))
    with tempfile.TemporaryDirectory() as folder:
        start_up(Path(folder)) if flags.what == "start-up" else preprocess(Path(folder), *flags.arguments)


if __name__ == "__main__":
    main()
