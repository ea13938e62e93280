"""GPT-2 on LAMBADA and COPA: lm-evaluation-harness with its own model, and `--eval-tasks` under three layouts.

    python benchmarks/harness.py lambada_test.jsonl copa/val.jsonl TEXT [--limit 300]

The task files are the harness's `lambada_openai` and `copa`, over local files. Each layout scores the model in a run of
one iteration on TEXT, at a rate of 0.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from lm_eval import simple_evaluate
from lm_eval.tasks import TaskManager

MODEL = "openai-community/gpt2"
TASKS = {
    "lambada": {
        "output_type": "loglikelihood",
        "doc_to_text": "{{text.split(' ')[:-1]|join(' ')}}",
        "doc_to_target": "{{' ' + text.split(' ')[-1]}}",
    },
    "copa": {
        "output_type": "multiple_choice",
        "doc_to_text": "{{premise.strip()[:-1]}} {{'because' if question == 'cause' else 'therefore'}}",
        "doc_to_choice": "{{[' ' + choice1[0]|lower + choice1[1:], ' ' + choice2[0]|lower + choice2[1:]]}}",
        "doc_to_target": "label",
    },
}
SCORES = ["lambada/acc", "lambada/perplexity", "copa/acc"]
LAYOUTS = {
    "1 rank": (1, []),
    "2 ranks, ZeRO-3": (2, ["--zero-stage", "3"]),
    "Tensor 2": (2, ["--tensor-model-parallel-size", "2"]),
}


def write_tasks(files: dict[str, Path], folder: Path) -> None:
    for name, own in TASKS.items():
        data = {"data_files": {"test": str(files[name].resolve())}, "cache_dir": str(folder / "cache")}
        task = {"task": name, "dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
        (folder / f"{name}.yaml").write_text(json.dumps(task | own))


def theirs(folder: Path, limit: int | None) -> dict[str, float]:
    manager = TaskManager(include_path=folder, include_defaults=False)
    model = {"pretrained": MODEL, "dtype": "float32", "device": "cpu"}
    results = simple_evaluate("hf", model, list(TASKS), task_manager=manager, limit=limit, bootstrap_iters=0)["results"]
    return {name: results[name.partition("/")[0]][f"{name.partition('/')[2]},none"] for name in SCORES}


def ours(folder: Path, limit: int | None, text: Path, ranks: int, layout: list[str]) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as run:
        flags = (
            f"--load-pretrained {MODEL} --seq-length 16 --global-batch-size 2 --train-iters 1 --lr 0 --eval-iters 0 "
            f"--precision fp32 --lora-rank 1 --no-eval-on-start --eval-tasks {' '.join(TASKS)}"
        ).split()
        flags += ["--data-path", str(text), "--eval-tasks-path", str(folder), "--save", run, *layout]
        flags += ["--eval-tasks-limit", str(limit)] if limit else []
        launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", str(ranks)]
        subprocess.run([*launcher, "-m", "megatrain", "pretrain", *flags], check=True, stdout=sys.stderr)
        records = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
        return next(record for record in records if record["event"] == "validation")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in [*TASKS, "text"]:
        parser.add_argument(name, type=Path)
    parser.add_argument("--limit", type=int, help="each task's first documents. Default: all")
    flags = parser.parse_args()

    def report(name: str, scores: dict[str, float]) -> None:
        print(f"| {name} | {' | '.join(f'{scores[score]:.4f}' for score in SCORES)} |", flush=True)

    print(f"| | {' | '.join(SCORES)} |\n| --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        write_tasks(vars(flags), Path(folder))
        for name, layout in LAYOUTS.items():
            report(name, ours(Path(folder), flags.limit, flags.text, *layout))
        report("The harness", theirs(Path(folder), flags.limit))


if __name__ == "__main__":
    main()
