"""The prior's losses, dataset and samples."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatrain.config.resolve import stored_values
from megatrain.contracts import Audio, Batch, Loss, Metric, Phase, Task, Term
from megatrain.data.text.packing import NO_LABEL
from megatrain.errors import InputError
from megatrain.recipes.audio.clips import Clip, Recordings, find_clips, random_cut, read_audio
from megatrain.recipes.audio.config import SynthesizeSettings
from megatrain.recipes.loading import load_recipe
from megatrain.recipes.parts import RecipeParts, padded, shuffled_splits
from megatrain.recipes.prior.config import PriorSettings
from megatrain.recipes.prior.model import Layout, Prior, layout_of, level_of
from megatrain.recipes.vqvae.config import VqVaeSettings
from megatrain.recipes.vqvae.model import VqVae

_SAMPLE_SECONDS = 2


@dataclass(frozen=True)
class Sequences:
    """A dataset that encodes clips on demand. For training, a random shift and gain first vary each clip's codes."""

    recordings: Recordings
    settings: PriorSettings
    vqvae: VqVae
    layout: Layout
    varied: bool

    def __len__(self) -> int:
        return len(self.recordings)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        clip = self.recordings.clips[index]
        codes, above, ends = self.encoded(index)
        return self.layout.example(self.labels_of(clip), clip.text, codes, above, ends)

    def labels_of(self, clip: Clip) -> list[str]:
        return [label for label in clip.labels if label in self.layout.labels]

    @torch.no_grad()
    def encoded(self, index: int) -> tuple[Tensor, Tensor | None, bool]:
        """Return the codes, those of the level above, and whether the clip ends with them."""
        number = level_of(self.settings, self.vqvae)
        waveform = self.recordings[index]
        level = self.vqvae.level(number)
        if self.varied:
            waveform = F.pad(waveform, (int(torch.randint(level.hop, ())), 0)) * (0.7 + 0.3 * torch.rand(()))
        room = self.settings.seq_length * level.hop
        cut = random_cut(waveform, room) if self.varied and len(waveform) > room else waveform[:room]
        above = self.vqvae.level(number + 1).encode(cut[None])[0] if self.layout.ratio else None
        return level.encode(cut[None])[0], above, len(waveform) <= room


class PriorTask(Task):
    def __init__(self, settings: PriorSettings, held_out: Sequences, clip: Clip, index: int) -> None:
        self._settings = settings
        self._clip = clip
        self._labels = held_out.labels_of(clip)
        self._codes, self._above, _ = held_out.encoded(index)

    def phases(self, model: nn.Module) -> Sequence[Phase]:
        assert isinstance(model, Prior)
        self._terms = ["codes", "lyrics"] if model.layout.characters else ["codes"]
        weights = {"lyrics": self._settings.lyrics_weight} if model.layout.characters else {}
        return [Phase("prior", model.transformer, self._counts, partial(self._losses, model.layout), weights)]

    def samples(self, model: nn.Module, context: Any) -> Mapping[str, Audio]:
        """Sample with a held-out clip's labels and lyrics, once from nothing and once primed with the clip's start."""
        assert isinstance(model, Prior)
        level = model.vqvae.level(model.level)
        rate = model.vqvae.settings.sample_rate
        most = _SAMPLE_SECONDS * rate // level.hop
        above = None if self._above is None else self._above[: max(1, most // model.layout.ratio)]
        primers = {"sample": self._codes[:0], "primed": self._codes[: min(most, len(self._codes)) // 3]}
        drawn = {
            name: model.sample(self._labels, self._clip.text, each, above, most, 0.98) for name, each in primers.items()
        }
        return {name: Audio(level.decode(codes[None])[0], rate) for name, codes in drawn.items()}

    def _counts(self, batch: Batch) -> dict[str, int]:
        return {name: int((batch[name] != NO_LABEL).sum()) for name in self._terms}

    def _losses(self, layout: Layout, transformer: nn.Module, batch: Batch) -> Mapping[str, Term]:
        outputs = zip(self._terms, transformer(batch["tokens"], batch["hints"]), strict=False)
        each = {name: F.cross_entropy(logits.float().mT, batch[name], reduction="none") for name, logits in outputs}
        is_code = (batch["codes"] != NO_LABEL) & (batch["codes"] != layout.end)
        bits = Metric((each["codes"] * is_code).sum() / math.log(2), is_code.sum())
        terms = {name: Loss(losses.sum(), (batch[name] != NO_LABEL).sum()) for name, losses in each.items()}
        return {**terms, "bits_per_code": bits}


def prepare(settings: PriorSettings, path: str, split: str) -> RecipeParts:
    if settings.vqvae is None:
        raise InputError("a prior models the codes of a VQ-VAE; give its run with --vqvae")
    if settings.hidden_size % (2 * settings.num_attention_heads):
        raise InputError(f"--hidden-size {settings.hidden_size} must be an even multiple of --num-attention-heads")
    kind, model = load_recipe(settings.vqvae, "--vqvae", ["vqvae", "prior"])
    vqvae: VqVae = model.vqvae if kind == "prior" else model
    if level_of(settings, vqvae) >= len(vqvae.levels):
        raise InputError(f"--level {settings.level} is beyond {settings.vqvae}, whose top is {len(vqvae.levels) - 1}")
    clips = find_clips(path)
    labels = sorted({label for clip in clips for label in clip.labels}) if settings.labels else []
    characters = "".join(sorted({each for clip in clips for each in clip.text.lower()})) if settings.lyrics else ""
    recordings = Recordings(clips, vqvae.settings.sample_rate)
    layout = layout_of(settings, vqvae, labels, characters)
    training, held_out = (Sequences(recordings, settings, vqvae, layout, varied) for varied in (True, False))
    splits = shuffled_splits(len(clips), split, path)
    index = (splits[1] or splits[0])[0]
    books = b"".join(each.numpy().tobytes() for each in vqvae.buffers())
    return RecipeParts(
        model=lambda: Prior(settings, deepcopy(vqvae), labels, characters),
        task=PriorTask(settings, held_out, clips[index], index),
        examples=training,
        splits=splits,
        fingerprint=recordings.fingerprint + split + hashlib.sha256(books).hexdigest(),
        facts={"labels": labels, "characters": characters, "vqvae": asdict(vqvae.settings)},
        held_out=held_out,
        settled_layers=("vqvae",),
        collate=partial(padded, codes=NO_LABEL, lyrics=NO_LABEL),
    )


def restore(settings: PriorSettings, facts: Mapping[str, Any]) -> Prior:
    vqvae = VqVae(VqVaeSettings(**stored_values(VqVaeSettings, facts["vqvae"])))
    return Prior(settings, vqvae, facts["labels"], facts["characters"])


def synthesize(model: Prior, request: SynthesizeSettings) -> Audio:
    """Sample from the top level down. A prior with none above it takes that level's codes from `--input`."""
    vqvae, rate, device = model.vqvae, model.vqvae.settings.sample_rate, next(model.parameters()).device
    priors = [model, *(load_recipe(path, "--above", ["prior"])[1].to(device) for path in request.above)]
    priors.sort(key=lambda prior: -prior.level)
    is_chain = [prior.level for prior in reversed(priors)] == list(range(model.level, model.level + len(priors)))
    if not is_chain or not all(
        torch.equal(a, b) for each in priors for a, b in zip(each.vqvae.buffers(), vqvae.buffers(), strict=False)
    ):
        raise InputError(f"--above must name one prior of the same VQ-VAE for each level from {model.level + 1} up")
    if request.text and not any(prior.layout.characters for prior in priors):
        raise InputError("this prior was trained without lyrics; remove --text")
    if unknown := set((request.text or "").lower()).difference(*(prior.layout.characters for prior in priors)):
        raise InputError(f"this prior was not trained on {''.join(sorted(unknown))!r}; spell the text without")
    given = read_audio(request.input, rate).to(device)[None] if request.input else None
    above = None
    if priors[0].layout.ratio:
        if given is None:
            raise InputError(
                f"a prior of level {priors[0].level} needs the level above; give --above RUN or --input FILE"
            )
        above = vqvae.level(priors[0].level + 1).encode(given)[0]
        given = None
    for prior in priors:
        level = vqvae.level(prior.level)
        primer = torch.zeros(0, dtype=torch.int64) if given is None else level.encode(given)[0]
        most = math.ceil(request.seconds * rate / level.hop)
        above = prior.sample(request.label, request.text or "", primer, above, most, request.temperature)
    assert above is not None
    return Audio(level.decode(above[None])[0], rate)
