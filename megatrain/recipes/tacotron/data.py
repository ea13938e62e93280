"""Each clip's text and frames, and the cost of each place that its attention might look at."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megatrain.errors import InputError
from megatrain.recipes.audio.clips import Recordings
from megatrain.recipes.audio.spectra import Spectra
from megatrain.recipes.parts import padded
from megatrain.recipes.tacotron.config import TacotronSettings
from megatrain.recipes.tacotron.model import encode, frames_of

_GUIDE_WIDTH = 0.2  # of Tachibana and others (2018)


class Utterances:
    def __init__(
        self, recordings: Recordings, settings: TacotronSettings, characters: str, speakers: Sequence[str]
    ) -> None:
        self._recordings, self._settings, self._characters, self._speakers = recordings, settings, characters, speakers
        self._spectra = Spectra.every(settings.hop_ms, settings.sample_rate, settings.mel_bands)
        if settings.alignments:
            for index in range(len(self)):
                self[index]  # so that a bad alignment is named before training

    def __len__(self) -> int:
        return len(self._recordings)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        clip, every = self._recordings.clips[index], self._settings.reduction_factor
        text, frames = encode(clip.text, self._characters), frames_of(self._recordings[index], self._spectra, every)
        shape, folder = (len(frames) // every, len(text)), self._settings.alignments
        costs = _given_costs(Path(folder).expanduser() / f"{clip.path.stem}.npy", shape) if folder else _guide(shape)
        return {
            "text": text,
            "speaker": torch.tensor(self._speakers.index(clip.speaker) if self._speakers else 0),
            "frames": frames,
            "is_frame": torch.ones(len(frames), dtype=torch.bool),
            "costs": costs,
        }


def collate(examples: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    longest = max(len(each["text"]) for each in examples)
    return padded([{**each, "costs": F.pad(each["costs"], (0, longest - len(each["text"])))} for each in examples])


def _guide(shape: tuple[int, int]) -> Tensor:
    steps, characters = ((torch.arange(count) + 0.5) / count for count in shape)
    return 1 - torch.exp(-(steps[:, None] - characters).square() / (2 * _GUIDE_WIDTH**2))


def _given_costs(path: Path, shape: tuple[int, int]) -> Tensor:
    """Its frames may be of any length: they are stretched to the decoder's steps."""
    try:
        given = torch.from_numpy(np.load(path, allow_pickle=False).astype(np.float32))
    except (OSError, ValueError, EOFError, AttributeError) as error:
        raise InputError(
            f"{path} is no array of numbers ({getattr(error, 'strerror', error)}); mend --alignments"
        ) from None
    if given.dim() != 2 or not len(given) or shape[1] - given.shape[1] not in (0, 1) or not given.isfinite().all():
        raise InputError(
            f"{path} has shape {list(given.shape)}; give finite weights, as frames by {shape[1] - 1} characters"
        )
    weights = F.adaptive_avg_pool1d(F.pad(given, (0, shape[1] - given.shape[1])).T, shape[0]).T
    return 1 - weights / weights.amax(1, keepdim=True).clamp(min=1e-9)
