"""GLM's blank infilling (Du and others, 2022): a text with masks, and then the piece that each mask stands for."""

import math
import random
from collections.abc import Sequence
from functools import cache
from itertools import pairwise

import numpy as np

from megatrain.config.glm_markers import Markers
from megatrain.config.settings import InfillingSettings
from megatrain.data.collate import Tokens
from megatrain.data.text.packing import NO_LABEL, PackedSamples
from megatrain.data.tokenizers.kinds import Tokenizer
from megatrain.errors import InputError
from megatrain.utils.seeds import derive_seed

Span = tuple[int, int]  # start and stop

_SPAN_LENGTHS = range(1, 40)
_SENTENCE_ENDS = tuple(".?!;\n\u3002\uff1f\uff01\uff1b\u2026")


def blank_out(text: np.ndarray, spans: Sequence[Span], mask: int, markers: Markers) -> dict[str, np.ndarray]:
    """Mask the `spans`, and append their tokens in that order: each fed after a start marker, up to an end marker."""
    kept: list[int] = []
    places, cursor = {}, 0
    for start, stop in sorted(spans):
        kept += [*text[cursor:start], mask]
        places[start] = len(kept) - 1
        cursor = stop
    kept += [*text[cursor:]]

    tokens = kept
    labels = [NO_LABEL] * len(kept)
    positions = [*range(len(kept))]
    inner = [0] * len(kept)
    for start, stop in spans:
        tokens += [markers.start, *text[start:stop]]
        labels += [*text[start:stop], markers.end]
        positions += [places[start]] * (stop - start + 1)
        inner += range(1, stop - start + 2)
    fields = {"tokens": tokens, "labels": labels, "positions": positions, "spans": inner}
    return {name: np.array(values, np.int64) for name, values in fields.items()}


class SpanMasker:
    """Chooses a text's blanks. Each text draws its own kind, so the mix does not depend on the batch's layout."""

    def __init__(self, settings: InfillingSettings, markers: Markers, tokenizer: Tokenizer | None) -> None:
        if settings.gap_sentence_prob and tokenizer is None:
            raise InputError("--gap-sentence-prob needs to know where sentences end; name the data's --tokenizer")
        self._settings, self._markers, self._tokenizer = settings, markers, tokenizer
        self._odds = [settings.avg_block_length**length / math.factorial(length) for length in _SPAN_LENGTHS]
        self._ends_sentence = cache(self._decode_end)

    def __call__(self, text: np.ndarray, rng: random.Random) -> dict[str, np.ndarray]:
        settings = self._settings
        markers = self._markers
        kind = rng.random()
        if kind < settings.bert_prob:
            return blank_out(text, self.short_spans(len(text), rng), markers.short, markers)
        if kind < settings.bert_prob + settings.gap_sentence_prob:
            return blank_out(text, self.sentences(text, rng), markers.sentence, markers)
        length = rng.randint(math.ceil(settings.gpt_min_ratio * len(text)), len(text))
        return blank_out(text, [(len(text) - length, len(text))], markers.long, markers)

    def short_spans(self, size: int, rng: random.Random) -> list[Span]:
        """Return short spans in a shuffled order. No two touch."""
        lengths: list[int] = []
        while sum(lengths) < self._settings.mask_ratio * size and (room := size - sum(lengths) - len(lengths)) > 0:
            lengths.append(min(room, *rng.choices(_SPAN_LENGTHS, self._odds)))
        rng.shuffle(lengths)  # the last one drawn tends to be long
        gaps = sorted(rng.sample(range(size - sum(lengths) + 1), len(lengths)))
        spans = [(gap + sum(lengths[:n]), gap + sum(lengths[: n + 1])) for n, gap in enumerate(gaps)]
        return rng.sample(spans, len(spans))

    def sentences(self, text: np.ndarray, rng: random.Random) -> list[Span]:
        ends = [place + 1 for place, id in enumerate(text[:-1].tolist()) if self._ends_sentence(id)]
        left = self._settings.mask_ratio * len(text)
        spans = []
        for start, stop in rng.sample(list(pairwise([0, *ends, len(text)])), len(ends) + 1):
            if left > 0:
                spans.append((start, stop))
                left -= stop - start
        return spans

    def _decode_end(self, id: int) -> bool:
        tokenizer = self._tokenizer
        assert tokenizer is not None
        return id == tokenizer.eod or (id < tokenizer.vocab_size and tokenizer.decode([id]).endswith(_SENTENCE_ENDS))


class InfillingSamples:
    """Packed text with its blanks. A sample is a list of segments: one, unless there is a memory between them."""

    def __init__(self, texts: PackedSamples, masker: SpanMasker, segments: Sequence[Span], seed: int) -> None:
        self.texts, self._masker, self._segments, self._seed = texts, masker, segments, seed

    def __len__(self) -> int:
        return len(self.texts)

    @property
    def is_remote(self) -> bool:
        return self.texts.is_remote

    def sample(self, position: int) -> list[Tokens]:
        return self.samples([position])[0]

    def samples(self, positions: Sequence[int]) -> list[list[Tokens]]:
        return list(map(self._with_blanks, positions, self.texts.samples(positions)))

    def _with_blanks(self, position: int, packed: dict[str, np.ndarray]) -> list[Tokens]:
        rng = random.Random(derive_seed(self._seed, "blanks", position))
        text = packed["tokens"][packed["labels"] != NO_LABEL]  # a split's last sample is padded
        segments: list[Tokens] = []
        for start, stop in self._segments:
            segment = self._masker(text[start:stop] if start < len(text) else text[:1], rng)
            if start >= len(text):  # it stands in for padding, so that all ranks make as many passes
                segment["labels"][:] = NO_LABEL
            segments.append(segment | {"positions": segment["positions"] + start})
        return segments


def segments_of(settings: InfillingSettings, seq_length: int) -> list[Span]:
    length = (settings.segment_length or -(-seq_length // 2)) if settings.mem_length else seq_length
    return [(start, min(start + length, seq_length)) for start in range(0, seq_length, length)]
