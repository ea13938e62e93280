"""Which digits the memory GAN draws, with its memory and without.

    python benchmarks/memory_gan.py MNIST_FOLDER OUT [further flags of the recipe]

The folder holds IDX files of images and labels. A classifier is trained on nine tenths of them, and labels 10,000
samples of each GAN's final weights. A sample counts for a digit only with a probability of 0.9 or more.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import megatrain
from megatrain.recipes.memory_gan.config import MemoryGanSettings
from megatrain.recipes.memory_gan.images import read_idx
from megatrain.recipes.memory_gan.model import MemoryGan

SAMPLES, CONFIDENT = 10_000, 0.9


def train_classifier(images: Tensor, labels: Tensor) -> nn.Module:
    torch.manual_seed(0)
    classifier = nn.Sequential(
        *(nn.Conv2d(1, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 32, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Dropout(0.3), nn.Linear(512, 10)),
    )
    optimizer, cut = torch.optim.Adam(classifier.parameters(), 2e-3), len(images) * 9 // 10
    order = torch.randperm(len(images))
    for _ in range(5):
        for batch in order[:cut][torch.randperm(cut)].split(64):
            optimizer.zero_grad()
            F.cross_entropy(classifier(images[batch]), labels[batch]).backward()
            optimizer.step()
    classifier.eval().requires_grad_(False)
    probabilities, guesses = classifier(images[order[cut:]]).softmax(-1).max(-1)
    accuracy, confident = (guesses == labels[order[cut:]]).float().mean(), (probabilities >= CONFIDENT).float().mean()
    print(f"the classifier: {accuracy:.1%} right and {confident:.1%} confident on held-out digits")
    return classifier


@torch.no_grad()
def shares_of_digits(run: Path, classifier: nn.Module) -> Tensor:
    settings = MemoryGanSettings(**json.loads((run / "config.json").read_text())["recipe"]["settings"])
    megatrain.load_model(run / (run / "latest").read_text(), into=(gan := MemoryGan(settings, colours=1)))
    torch.manual_seed(0)
    probabilities, digits = torch.cat([classifier(gan.draw(500)) for _ in range(SAMPLES // 500)]).softmax(-1).max(-1)
    return digits[probabilities >= CONFIDENT].bincount(minlength=10) / SAMPLES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mnist", type=Path)
    parser.add_argument("out", type=Path)
    arguments, further = parser.parse_known_args()
    images, labels = (torch.tensor(read_idx(next(arguments.mnist.glob(f"*{kind}*")))) for kind in ("images", "labels"))
    classifier = train_classifier(images[:, None] / 255, labels.long())
    for flag in ("--memory", "--no-memory"):
        run, started = arguments.out / flag.lstrip("-"), time.monotonic()
        words = ["recipe", "memory-gan", "--data-path", str(arguments.mnist), "--save", str(run), flag, *further]
        subprocess.run([sys.executable, "-m", "megatrain", *words], check=True, stdout=subprocess.DEVNULL)
        minutes, shares = (time.monotonic() - started) / 60, shares_of_digits(run, classifier)
        print(
            f"{flag}, {minutes:.1f} min: {shares.sum():.1%} confident; by digit, %:",
            *(f"{100 * x:.1f}" for x in shares),
        )
        print(f"  its grid is {max((run / 'samples').glob('grid-*.png'))}", flush=True)


if __name__ == "__main__":
    main()
