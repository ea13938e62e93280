"""What the audio benchmarks share: the Free Spoken Digit Dataset's own split, a judge, and a timed run."""

import argparse
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatrain.recipes.audio.clips import Recordings, find_clips, random_cut
from megatrain.recipes.audio.spectra import Spectra
from megatrain.recipes.loading import load_recipe

RATE = 8000
TEST_INDEXES = range(5)


@dataclass(frozen=True)
class Digits:
    out: Path  # has the clips in train/ and test/
    further: list[str]  # flags for the recipe

    @classmethod
    def from_flags(cls, description: str) -> "Digits":
        parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
        parser.add_argument("fsdd", type=Path)
        parser.add_argument("out", type=Path)
        flags, further = parser.parse_known_args()
        for clip in flags.fsdd.glob("*.wav"):
            link = flags.out / ("test" if int(clip.stem.split("_")[2]) in TEST_INDEXES else "train") / clip.name
            link.parent.mkdir(parents=True, exist_ok=True)
            if not link.exists():
                link.symlink_to(clip.resolve())
        return cls(flags.out, further)

    def recordings(self, split: str) -> Recordings:
        return Recordings(find_clips(str(self.out / split)), RATE)

    def train(self, recipe: str, *flags: str, run: str = "") -> Any:
        """Returns the best model. A run that is already complete is only loaded."""
        folder, started = self.out / (run or recipe), time.monotonic()
        words = ["recipe", recipe, "--data-path", str(self.out / "train"), "--save", str(folder), *flags, *self.further]
        subprocess.run([sys.executable, "-m", "megatrain", *words], check=True, stdout=subprocess.DEVNULL)
        print(f"{folder}: {(time.monotonic() - started) / 60:.1f} min on {torch.get_num_threads()} threads", flush=True)
        return load_recipe(str(folder), "--load", [recipe])[1].requires_grad_(False)


def digits_of(recordings: Recordings) -> list[int]:
    return [int(clip.path.name[0]) for clip in recordings.clips]


class Judge:
    """A small convolutional classifier of log-mel spectrograms, trained on the real training clips alone."""

    def __init__(self, digits: Digits) -> None:
        torch.manual_seed(0)
        blocks = [(nn.Conv1d(width, 64, 5, padding=2), nn.BatchNorm1d(64), nn.ReLU()) for width in (32, 64, 64)]
        layers = [layer for block in blocks for layer in (*block, nn.MaxPool1d(2))]
        self._network = nn.Sequential(
            *layers, nn.AdaptiveMaxPool1d(1), nn.Flatten(), nn.Dropout(0.3), nn.Linear(64, 10)
        )
        clips, steps = digits.recordings("train"), 500
        labels, optimizer = torch.tensor(digits_of(clips)), torch.optim.AdamW(self._network.parameters(), 3e-3)
        for step in range(steps):
            optimizer.param_groups[0]["lr"], batch = 3e-3 * (1 - step / steps), torch.randint(len(clips), (32,))
            features = _features(torch.stack([random_cut(clips[index], RATE) for index in batch.tolist()]))
            optimizer.zero_grad()
            F.cross_entropy(self._network(features + 0.2 * torch.randn(32, 32, 1)), labels[batch]).backward()
            optimizer.step()
        self._network.eval().requires_grad_(False)
        test = digits.recordings("test")
        accuracy = self.accuracy([test[index] for index in range(len(test))], digits_of(test))
        print(f"the judge recognises {accuracy:.1%} of the {len(test)} real test clips", flush=True)

    def accuracy(self, waveforms: Sequence[Tensor], digits: Sequence[int]) -> float:
        centred = [F.pad(each, ((RATE - len(each)) // 2, (RATE - len(each) + 1) // 2)) for each in waveforms]
        return (self._network(_features(torch.stack(centred))).argmax(-1) == torch.tensor(digits)).float().mean().item()


def _features(waveforms: Tensor) -> Tensor:
    """The loudest 50 dB."""
    log_mel = Spectra(RATE, 80, 32).log_mel(waveforms)
    return (log_mel - log_mel.amax((1, 2), keepdim=True)).clamp(min=-5.75) / 2 + 2
