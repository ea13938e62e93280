"""A run in a bucket: through kills and an outage, and how long it waits for its data.

    python benchmarks/bucket.py kills input.txt [--kills 20] [--outage 30]
    python benchmarks/bucket.py waiting [--iterations 30]

It needs an S3 server over plain HTTP, such as SeaweedFS's, in AWS_ENDPOINT_URL, and credentials for it. The runs reach
it through a relay on loopback, which delays requests or is down. Everything goes into a new bucket, which is removed.
"""

import argparse
import json
import os
import random
import socket
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import fsspec
import numpy as np

from megatrain.checkpoint.manifest import Manifest
from megatrain.checkpoint.run_folder import RunFolder
from megatrain.data.text.indexed import IndexedWriter

# Wide enough for a checkpoint to be uploaded in parts.
KILLED = (
    "--preset tiny --hidden-size 192 --split 90,10,0 --hidden-dropout 0.1 --precision fp32 --no-compile --engine ddp "
    "--log-interval 1 --eval-interval 10 --eval-iters 1 --save-interval 4 --keep-last 2"
)
CACHE_MB = 20


class Relay:
    """Passes connections on to the server. `on_request` sees the start of each request, and may take its time."""

    def __init__(self, server: str) -> None:
        self._server = (urlsplit(server).hostname, urlsplit(server).port)
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=256)
        self.endpoint = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.down_until = 0.0
        self.on_request: Callable[[bytes], None] = lambda start: None
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self) -> None:
        while True:
            client, _ = self._listener.accept()
            server = socket.create_connection(self._server)
            for ends in [(client, server), (server, client)]:
                ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=self._pass_on, args=ends, daemon=True).start()

    def _pass_on(self, source: socket.socket, target: socket.socket) -> None:
        with suppress(OSError):
            while (content := source.recv(2**20)) and time.monotonic() > self.down_until:
                if content.startswith((b"GET /", b"HEAD /", b"PUT /", b"POST /", b"DELETE /")):
                    self.on_request(content.partition(b"\r\n")[0])
                target.sendall(content)
        for end in (source, target):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
        source.close()


def start(words: list[object], endpoint: str, cache: Path) -> "subprocess.Popen[str]":
    variables = os.environ | {"AWS_ENDPOINT_URL": endpoint}
    command = [sys.executable, "-u", "-m", "megatrain", "pretrain", *map(str, words), "--data-cache-path", str(cache)]
    return subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def kills(flags: argparse.Namespace, s3: Any, bucket: str, relay: Relay, folder: Path) -> None:
    s3.put(flags.text, f"{bucket}/input.txt")
    words: list[object] = [*KILLED.split(), "--train-iters", 20 * (flags.kills + 2)]
    there = [*words, "--data-path", f"s3://{bucket}/input.txt", "--save", f"s3://{bucket}/run"]
    chance, orphans = random.Random(0), 0
    for number in range(flags.kills):
        process = start(there, relay.endpoint, folder / f"cache{number}")
        is_in_upload, steps = number % 2 == 0, chance.randint(6, 14)
        is_due = threading.Event()

        def kill_in_upload(request: bytes, process: Any = process, is_due: Any = is_due) -> None:
            if is_due.is_set() and b"global_step" in request and b"partNumber" in request:
                process.kill()

        relay.on_request = kill_in_upload
        assert process.stdout
        for line in process.stdout:
            if (steps := steps - ("lm loss:" in line)) == 0:
                is_due.set() if is_in_upload else process.kill()
        if process.wait() != -9:
            sys.exit(f"start {number} ended by itself: {line}")
        orphans += bool(s3.list_multipart_uploads(bucket))

    process, trained = start(there, relay.endpoint, folder / "last"), []
    assert process.stdout
    for line in process.stdout:
        trained += [time.monotonic()] * ("lm loss:" in line)
        if len(trained) == 5 and not relay.down_until:
            relay.down_until = time.monotonic() + flags.outage
    if process.wait():
        sys.exit(line)
    start([*words, "--data-path", flags.text, "--save", folder / "run"], relay.endpoint, folder / "own").communicate()
    runs = [RunFolder(f"s3://{bucket}/run"), RunFolder(folder / "run")]
    ends = [Manifest.read(run.steps()[0]).files for run in runs]
    records = [map(json.loads, (run.path / "metrics.jsonl").read_text().splitlines()) for run in runs]
    losses = [{each["iteration"]: each["loss"] for each in own if each["event"] == "train"} for own in records]
    print(f"{flags.kills} kills, of which {orphans} left parts of an upload, and an outage of {flags.outage} s")
    print(f"iterations during the outage: {sum(moment < relay.down_until for moment in trained[5:])}")
    print(f"weights and moments are {'bit-identical' if ends[0] == ends[1] else 'DIFFERENT'}")
    print(f"the {len(losses[1])} logged losses are {'identical' if losses[0] == losses[1] else 'DIFFERENT'}")
    print(f"left over: {len(s3.list_multipart_uploads(bucket))} uploads, {len(s3.glob(f'{bucket}/run/.*'))} drafts")


def waiting(flags: argparse.Namespace, s3: Any, bucket: str, relay: Relay, folder: Path) -> None:
    chance = np.random.default_rng(0)
    with IndexedWriter(folder / "tokens", np.uint16) as writer:
        ends = np.cumsum(chance.geometric(1 / 500, 10 * CACHE_MB * 2**20 // 1000))
        writer.extend_documents(chance.integers(50_257, size=ends[-1], dtype=np.uint16), ends.tolist())
    s3.put(f"{folder}/tokens.*", f"{bucket}/")
    relay.on_request = lambda request: time.sleep(0.05)
    words: list[object] = ["--preset", "gpt-30m", "--vocab-size", 50_304, "--data-path", f"s3://{bucket}/tokens"]
    words += ["--data-cache-mb", CACHE_MB, "--train-iters", flags.iterations, "--log-interval", 1, "--split", 1]
    began = time.time()
    process = start([*words, "--save", folder / "run"], relay.endpoint, folder / "cache")
    said = process.communicate()[0]
    if process.returncode:
        sys.exit(said)
    lines = (folder / "run" / "metrics.jsonl").read_text().splitlines()
    first, *others = (each for each in map(json.loads, lines) if each["event"] == "train")
    ready = first["time"] - began - (first["iteration_ms"] - first["timers_ms"]["batch generator"]) / 1000
    share = sum(each["timers_ms"]["batch generator"] for each in others) / sum(each["iteration_ms"] for each in others)
    sizes = [path.stat().st_size / 2**20 for path in (folder / "tokens.bin", folder / "cache" / "blocks")]
    print(f"a corpus of {sizes[0]:.0f} MB and a cache of {sizes[1]:.0f}: the first batch after {ready:.1f} s")
    print(f"waiting for data: {share:.2%} of the next {len(others)} iterations")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["kills", "waiting"])
    parser.add_argument("text", nargs="?")
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--outage", type=float, default=30)
    parser.add_argument("--iterations", type=int, default=30)
    flags = parser.parse_args()
    if not (server := os.environ.get("AWS_ENDPOINT_URL", "")).startswith("http://"):
        parser.error("set AWS_ENDPOINT_URL to a server of your own, such as http://127.0.0.1:8333")
    s3, bucket = fsspec.filesystem("s3", use_listings_cache=False), f"megatrain-{uuid.uuid4().hex[:8]}"
    s3.mkdir(bucket)
    try:
        with tempfile.TemporaryDirectory() as folder:
            (kills if flags.what == "kills" else waiting)(flags, s3, bucket, Relay(server), Path(folder))
    finally:
        s3.rm(bucket, recursive=True)


if __name__ == "__main__":
    main()
