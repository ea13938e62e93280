"""The time in which a `modern` model reaches the final loss of a GPT of its size, tuned with AdamW, on WikiText-2.

    python benchmarks/time_to_loss.py wiki.valid.raw wiki.test.raw [--seeds 1 2 3]

Both train on the first file with a SentencePiece tokenizer. Each one's rate is the best of a few on the last twentieth
of that file. The `modern` model gets a share of the GPT's iterations, and the two are then scored on the second file.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

from turns import spread, timed_run

from megatrain.commands.main import main as run_command

SIZES: dict[str, Any] = {
    "num_layers": 4,
    "hidden_size": 128,
    "num_attention_heads": 4,
    "seq_length": 128,
    "global_batch_size": 16,
    "micro_batch_size": 16,
}
RECIPES: dict[str, dict[str, Any]] = {"GPT": {"preset": "gpt-30m"}, "modern": {"preset": "modern-30m"}}
RATES = {"GPT": [5e-4, 1e-3, 2e-3, 4e-3], "modern": [2e-3, 4e-3, 8e-3]}
ABLATIONS: list[dict[str, Any]] = [{}, {"embedding_lr_scale": 1}]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("training_text")
    parser.add_argument("test_text")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--iterations", type=int, default=300, help="of the GPT")
    parser.add_argument("--share", type=float, default=0.3, help="of those, for the modern model")
    parser.add_argument("--ablations", action="store_true", help="also leave out parts of the modern recipe")
    flags = parser.parse_args()
    iterations = {"GPT": flags.iterations, "modern": round(flags.share * flags.iterations)}
    with tempfile.TemporaryDirectory() as folder:
        tokenizer = str(Path(folder) / "wiki.model")
        run_command(["train-tokenizer", "--input", flags.training_text, "--output", tokenizer, "--vocab-size", "2048"])
        common = SIZES | {"data_path": flags.training_text, "tokenizer": tokenizer, "compile": False}
        runs = {
            name: partial(timed_run, **common, **own, train_iters=iterations[name]) for name, own in RECIPES.items()
        }
        best_rates = {}
        for name, run in runs.items():
            losses = {rate: run(lr=rate, split="95,5,0")[0] for rate in RATES[name]}
            print(f"{name}: {', '.join(f'{loss:.3f} at {rate:g}' for rate, loss in losses.items())}", flush=True)
            best_rates[name] = min(losses, key=losses.__getitem__)
        scored = {"split": "1", "valid_data": flags.test_text}
        rounds = [
            {name: run(lr=best_rates[name], seed=seed, **scored) for name, run in runs.items()} for seed in flags.seeds
        ]
        for changes in ABLATIONS if flags.ablations else []:
            tuning = partial(runs["modern"], lr=best_rates["modern"], split="95,5,0", **changes)
            print(f"{', '.join(f'{tuning(seed=seed)[0]:.3f}' for seed in flags.seeds)}: {changes or 'the preset'}")
    for name in RECIPES:
        losses_by_seed, seconds = zip(*(each[name] for each in rounds), strict=True)
        each_loss = ", ".join(f"{loss:.3f}" for loss in losses_by_seed)
        print(f"{name}: loss {mean(losses_by_seed):.3f} ({each_loss}) in {spread(seconds, '.1f')} s")
    print(f"modern / GPT: {spread([each['modern'][1] / each['GPT'][1] for each in rounds], '.2f')} of the time")


if __name__ == "__main__":
    main()
