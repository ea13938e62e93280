"""The peak memory of a finetuning run, on few chats and on many.

    python benchmarks/chat_memory.py kto_mix_messages.json [--formats jsonl json parquet csv] [--counts 4000 40000]

It repeats the file's chats, each with its number in its first message, and trains a tiny model for two iterations. The
figure is the largest resident set of any process of the run. Other flags go to `megatrain finetune`.
"""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle, islice
from pathlib import Path
from typing import Any

RUN = (
    "finetune --task sft --num-layers 1 --num-attention-heads 2 --hidden-size 32 --seq-length 256 --cut-long-rows "
    "--no-compile --precision fp32 --engine ddp --exit-interval 2"
)


def chats(source: Path, count: int) -> Iterator[list[dict[str, Any]]]:
    for number, row in enumerate(islice(cycle(json.loads(source.read_bytes())), count)):
        first, *rest = row["messages"]
        yield [first | {"content": f"{number}. {first['content']}"}, *rest]


def write(path: Path, source: Path, count: int) -> None:
    rows = [{"messages": chat} for chat in chats(source, count)]
    if path.suffix == ".parquet":
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([["messages"], *([json.dumps(row["messages"])] for row in rows)])
    else:
        path.write_text(json.dumps(rows) if path.suffix == ".json" else "\n".join(map(json.dumps, rows)))


def peak_mib(path: Path, flags: list[str]) -> float:
    words = [*RUN.split(), "--train-data", str(path), "--save", f"{path}.run", *flags]
    process = subprocess.Popen([sys.executable, "-m", "megatrain", *words], stdout=subprocess.DEVNULL, cwd=path.parent)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"the run on {path.name} failed")
    return usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path)
    parser.add_argument("--formats", nargs="+", default=["jsonl", "json", "parquet", "csv"])
    parser.add_argument("--counts", nargs="+", type=int, default=[4000, 40000])
    arguments, flags = parser.parse_known_args()
    for suffix in arguments.formats:
        for count in arguments.counts:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, f"chats.{suffix}")
                with ProcessPoolExecutor(1) as writer:  # a child starts with its parent's peak, so that must stay low
                    writer.submit(write, path, arguments.source, count).result()
                started, peak = time.monotonic(), peak_mib(path, flags)
                size, seconds = path.stat().st_size / 2**20, time.monotonic() - started
                print(f"{suffix}: {count:,} chats, {size:.0f} MiB; peak {peak:,.0f} MiB, {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main()
