"""Tacotron's dataset, losses, samples and synthesis."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatrain.contracts import Audio, Batch, Gathered, Image, Loss, Metric, Phase, Task, Term
from megatrain.errors import InputError
from megatrain.monitor.media import heat_map
from megatrain.recipes.audio.clips import Clip, Recordings, find_clips
from megatrain.recipes.audio.config import SynthesizeSettings
from megatrain.recipes.audio.spectra import Spectra
from megatrain.recipes.parts import RecipeParts, padded, shuffled_splits
from megatrain.recipes.tacotron.config import TacotronSettings
from megatrain.recipes.tacotron.model import Tacotron, encode, frames_of

_GUIDE_WIDTH = 0.2  # of Tachibana and others (2018)

# First in every model, so that a warm start finds them in the same rows.
_USUAL_CHARACTERS = " !\"'(),-.:;?abcdefghijklmnopqrstuvwxyz"
_STOP_WEIGHT = 5.0  # a clip has one last step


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
        clip = self._recordings.clips[index]
        every = self._settings.reduction_factor
        text = encode(clip.text, self._characters)
        frames = frames_of(self._recordings[index], self._spectra, every)
        shape = (len(frames) // every, len(text))
        folder = self._settings.alignments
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
    """Load an alignment as attention costs. Its frames, of any length, are stretched to the decoder's steps."""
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


class TacotronTask(Task):
    def __init__(self, settings: TacotronSettings, clip: Clip, example: Batch) -> None:
        self._settings, self._clip, self._example = settings, clip, example

    def phases(self, model: nn.Module) -> Sequence[Phase]:
        weights = {"alignment": self._settings.alignment_weight} if self._settings.alignment_weight else {}
        adapt = self._adapt if self._settings.mutual_information else None
        return [Phase("model", model, self._counts, self._losses, weights, after_step=adapt)]

    def samples(self, model: nn.Module, context: Any) -> Mapping[str, Audio | Image]:
        """Return one clip's samples. Its spectrograms are the true, the teacher-forced and the free-running one."""
        assert isinstance(model, Tacotron)
        batch = {name: tensor.to(context.device) for name, tensor in self._example.items()}
        forced = model(batch["text"], batch["speaker"], batch["frames"], batch["is_frame"])
        seconds = 2 * batch["frames"].shape[1] * self._settings.hop_ms / 1000
        free = model.speak(self._clip.text, self._clip.speaker if model.speakers else None, seconds)
        return {
            "alignment": heat_map(forced.alignments[0].T),
            "free_alignment": heat_map(free.alignments[0].T),
            "spectrograms": heat_map(torch.cat([batch["frames"][0], forced.fine[0], free.fine[0]]).T),
            "speech": Audio(model.waveform_of(free.fine[0]), self._settings.sample_rate),
        }

    def _counts(self, batch: Batch) -> dict[str, int]:
        frames = int(batch["is_frame"].sum())
        steps = frames // self._settings.reduction_factor
        settings = self._settings
        counts = {"mel": frames, "postnet": frames, "stop": steps}
        if settings.alignment_weight:
            counts["alignment"] = steps
        if settings.mutual_information:
            counts["mutual_information"] = int((batch["text"] > 0).sum())
        return counts

    def _losses(self, model: nn.Module, batch: Batch) -> Mapping[str, Term]:
        assert isinstance(model, Tacotron)
        speech = model(batch["text"], batch["speaker"], batch["frames"], batch["is_frame"])
        is_frame = batch["is_frame"]
        is_step = is_frame[:, :: self._settings.reduction_factor]
        is_last = (is_step & ~F.pad(is_step, (-1, 1))).float()
        stops = F.binary_cross_entropy_with_logits(speech.stops.float(), is_last, reduction="none")

        def over(is_counted: Tensor, values: Tensor) -> Loss:
            return Loss(values.where(is_counted, 0).sum(), is_counted.sum())

        coarse = speech.coarse.float().clone()  # a branch of its own, whose gradient can be measured
        # On held-out clips the stop's loss grows with its confidence, and would select a model that speaks badly.
        stop = over(is_step, stops * (1 + (_STOP_WEIGHT - 1) * is_last))
        terms: dict[str, Term] = {
            "mel": over(is_frame, (coarse - batch["frames"]).square().mean(-1)),
            "postnet": over(is_frame, (speech.fine - batch["frames"]).square().mean(-1)),
            "stop": stop if model.training else Metric(stop.total, stop.count),
        }
        if self._settings.alignment_weight:
            terms["alignment"] = over(is_step, (speech.alignments * batch["costs"]).sum(-1))
        if self._settings.mutual_information:
            terms |= _ctc_terms(model, batch, coarse, speech.coarse.float().clone())
        return terms

    def _adapt(self, model: nn.Module, gathered: Mapping[str, Tensor]) -> None:
        """Update the gradient-adaptive factor, so that the two losses' gradients on the frames are equally large."""
        factor = model.get_buffer("adaptive_factor")
        mel, reading = gathered["pulls"].sum(0).sqrt()
        if mel > 0 and reading > 0:
            factor.copy_((factor * mel / reading).clamp(max=self._settings.largest_adaptive_factor))


def _ctc_terms(model: Tacotron, batch: Batch, for_mel: Tensor, for_reading: Tensor) -> dict[str, Term]:
    """Return the CTC terms. Validation only reports them, since a changing weight can't rank checkpoints."""
    logits = model.recogniser(for_reading, batch["is_frame"]).float()
    characters = (batch["text"] > 0).sum(1)
    lengths = (batch["is_frame"].sum(1), characters)
    by_frame = logits.log_softmax(-1).transpose(0, 1)
    total = F.ctc_loss(by_frame, batch["text"], *lengths, reduction="sum", zero_infinity=True)
    terms: dict[str, Term] = {
        "ctc": Metric(total, characters.sum()),
        "adaptive_factor": Metric(model.adaptive_factor.clone(), 1),
    }
    if not model.training:
        return terms
    pulls = logits.new_zeros(len(logits), 2)  # each clip's squared gradients, which the backward pass fills in
    for column, frames in enumerate([for_mel, for_reading]):
        frames.register_hook(partial(_record_gradient, pulls[:, column]))
    return terms | {
        "mutual_information": Loss(model.adaptive_factor.clone() * total, characters.sum()),
        "pulls": Gathered(pulls),
    }


def _record_gradient(pulls: Tensor, gradient: Tensor) -> None:
    pulls.copy_(gradient.square().sum((1, 2)))


def prepare(settings: TacotronSettings, path: str, split: str) -> RecipeParts:
    if settings.channels % 2:
        raise InputError(
            f"--channels {settings.channels} is odd, and two directions share them; try {settings.channels + 1}"
        )
    if settings.alignments and not settings.alignment_weight:
        raise InputError("--alignments have no effect with a weight of 0; add --alignment-weight 1")
    clips = find_clips(path)
    if silent := next((clip for clip in clips if not clip.text), None):
        raise InputError(f"{silent.path} has no transcript; put one in {silent.path.stem}.txt, or give a metadata.csv")
    others = {each for clip in clips for each in clip.text.lower()} - set(_USUAL_CHARACTERS)
    characters = _USUAL_CHARACTERS + "".join(sorted(others))
    speakers = sorted({clip.speaker for clip in clips})
    facts: dict[str, Any] = {"characters": characters, "speakers": speakers if any(speakers) else []}
    recordings = Recordings(clips, settings.sample_rate)
    splits = shuffled_splits(len(clips), split, path)
    utterances = Utterances(recordings, settings, **facts)
    shown = (splits[1] or splits[0])[0]
    task = TacotronTask(settings, clips[shown], collate([utterances[shown]]))
    fingerprint = recordings.fingerprint + split
    return RecipeParts(partial(restore, settings, facts), task, utterances, splits, fingerprint, facts, collate=collate)


def restore(settings: TacotronSettings, facts: Mapping[str, Any]) -> Tacotron:
    return Tacotron(settings, facts["characters"], facts["speakers"])


def synthesize(model: Tacotron, request: SynthesizeSettings) -> Audio:
    if not request.text or len(request.label) > 1:
        raise InputError("Tacotron speaks a text in one voice; give --text, and at most one --speaker")
    speech = model.speak(request.text, next(iter(request.label), None), request.seconds)
    return Audio(model.waveform_of(speech.fine[0]), model.settings.sample_rate)
