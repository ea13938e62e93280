"""The validation loss of a run on a corpus with garbage in it, with the guards on and off, against a clean run.

    python benchmarks/garbage.py TEXT [--seeds 3]

TEXT is about 1 MB of ASCII. The garbage is runs of one rare character, planted in two ways. A stretch of the file is
scattered over the whole run by the shuffle. A stretch of the reading order, like a bad shard, comes all at once.
Each is tried with and without clipping, which is a defence of its own.
"""

import argparse
import io
import random
import tempfile
from contextlib import redirect_stdout
from itertools import product
from pathlib import Path
from typing import Any

import megatrain
from megatrain.training.past_samples import PastRun

RUN: dict[str, Any] = {"preset": "tiny", "model": "llama", "micro_batch_size": 12, "train_iters": 1000}
RUN |= {"split": "90,10,0", "precision": "fp32", "compile": False, "save_interval": 100, "eval_iters": 200}
GUARDS = {"max_rollbacks": 3, "ignore_grad_norm": 5}
BAD_ITERATIONS = range(800, 820)
BAD_SHARE = 0.005


def garbage(length: int, chance: random.Random) -> str:
    return "".join(chance.choice("~^`|{}<>@#%") * 64 for _ in range(length // 64 + 1))[:length]


def in_the_file(text: str, chance: random.Random) -> str:
    start, length = len(text) // 2, int(len(text) * BAD_SHARE)
    return text[:start] + garbage(length, chance) + text[start + length :]


def in_the_order(text: str, clean_run: Path, chance: random.Random) -> str:
    """The corpus keeps its length, so the same iterations read the same places."""
    past = PastRun(str(clean_run), ())
    for iteration in BAD_ITERATIONS:
        for sample in past.samples(iteration):
            inner = (sample.text or "")[1:-1]  # neighbouring samples share a token
            text = text.replace(inner, garbage(len(inner), chance), 1)
    return text


def train(text: str, run: Path, **more: Any) -> tuple[float, int]:
    (corpus := run.with_suffix(".txt")).write_text(text)
    with redirect_stdout(io.StringIO()):
        result = megatrain.pretrain(data_path=corpus, data_cache_path=run.parent / "cache", save=run, **RUN, **more)
    assert result.best_scores is not None
    return result.best_scores["loss"], result.skipped_iterations


def measure(text: str, seed: int, clip: float, folder: Path) -> None:
    same = {"seed": seed, "clip_grad": clip}
    clean, _ = train(text, folder / "clean", **same)
    guarded, _ = train(text, folder / "clean-guarded", **same, **GUARDS)
    print(f"seed {seed}, --clip-grad {clip}: clean {clean:.4f}; guarded is identical: {guarded == clean}")
    chance = random.Random(seed)
    for name, spoilt in [("file", in_the_file(text, chance)), ("order", in_the_order(text, folder / "clean", chance))]:
        on, skipped = train(spoilt, folder / f"{name}-on", **same, **GUARDS)
        off, _ = train(spoilt, folder / f"{name}-off", **same)
        print(
            f"  a stretch of the {name}: guards on {on:.4f} ({on / clean - 1:+.2%}, {skipped} skipped), "
            f"off {off:.4f} ({off / clean - 1:+.2%})",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    flags = parser.parse_args()
    for seed, clip in product(range(flags.seeds), [1, 0]):
        with tempfile.TemporaryDirectory() as folder:
            measure(flags.text.read_text(), seed, clip, Path(folder))


if __name__ == "__main__":
    main()
