"""`make demo`: train a tokenizer and a small model on the text that Python ships, and sample from it."""

import json
import os
import shlex
import socket
import subprocess
import sys
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

FOLDER = Path("runs/demo")
CORPUS, TOKENIZER, RUN, RUN_FILE = (FOLDER / name for name in ["python.jsonl", "python.model", "run", "run.yaml"])
LIBRARY_MODULES = ["argparse", "calendar", "difflib", "heapq", "inspect", "random", "statistics", "string", "textwrap"]
PARAGRAPHS_IN_A_DOCUMENT = 12

SETTINGS = f"""\
data_path: {CORPUS}
tokenizer: {TOKENIZER}
split: 92,4,4
preset: llama-tiny
num_layers: 2
seq_length: 64
micro_batch_size: 16
train_iters: 500
lr: 5e-3
log_interval: 50
eval_interval: 100
save: {RUN}
"""
TRAIN = f"launch/pretrain.py --deepspeed_config ds_configs/zero2.json --config {RUN_FILE}"
NEXT_STEPS = f"""
What to try next, after `source .venv/bin/activate`:

  Train it further; the same command resumes, here on another ZeRO stage:
    deepspeed {TRAIN.replace("zero2", "zero3")} --train-iters 1000
  Give it a prompt of your own:
    megatrain generate --load {RUN} --prompt "A class definition"
  See the curves:
    tensorboard --logdir {RUN}/tensorboard
  Train on your own text, as docs/pretraining.md explains:
    deepspeed launch/pretrain.py --deepspeed_config ds_configs/zero2.json --data-path YOURS.txt --save runs/mine
"""


def write_corpus() -> None:
    """Python's help topics and some of its library, cut into documents and mixed, since splits are contiguous."""
    modules = (Path(sysconfig.get_path("stdlib"), f"{name}.py") for name in LIBRARY_MODULES)
    texts = [*topics.values(), *(path.read_text(encoding="utf-8") for path in modules if path.is_file())]
    documents = set()
    for paragraphs in (text.split("\n\n") for text in texts):
        for start in range(0, len(paragraphs), PARAGRAPHS_IN_A_DOCUMENT):
            documents.add("\n\n".join(paragraphs[start : start + PARAGRAPHS_IN_A_DOCUMENT]))
    mixed = sorted(documents, key=lambda text: (len(text) % 31, text))
    CORPUS.write_text("".join(json.dumps({"text": text}) + "\n" for text in mixed))


def run(command: str) -> None:
    print(f"\n$ {command}", flush=True)
    program, *arguments = shlex.split(command)
    if status := subprocess.run([Path(sysconfig.get_path("scripts"), program), *arguments]).returncode:
        sys.exit(status)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def show_curve() -> None:
    records = map(json.loads, (RUN / "metrics.jsonl").read_text().splitlines())
    losses = {record["iteration"]: record["loss"] for record in records if record["event"] == "train"}
    print("\niteration  loss")
    for iteration, loss in losses.items():
        print(f"{iteration:9d}  {loss:.2f}  {'#' * round(50 * loss / max(losses.values()))}")


def main() -> None:
    os.chdir(Path(__file__).parent.parent)
    FOLDER.mkdir(parents=True, exist_ok=True)
    RUN_FILE.write_text(SETTINGS)
    if not TOKENIZER.exists():
        write_corpus()
        run(f"megatrain train-tokenizer --input {CORPUS} --vocab-size 2000 --output {TOKENIZER}")
    run(f"deepspeed --quiet --num_gpus 1 --master_port {free_port()} {TRAIN}")
    show_curve()
    run(f"megatrain generate --load {RUN} --prompt 'If the object' --max-new-tokens 80 --temperature 0.6")
    print(NEXT_STEPS)


if __name__ == "__main__":
    main()
