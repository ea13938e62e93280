"""The prior: its token layout, its transformer with two output layers, and the frozen VQ-VAE that decodes it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatrain.config.model import MODEL_KINDS, ModelSettings
from megatrain.data.text.packing import NO_LABEL
from megatrain.errors import InputError, suggestion
from megatrain.models.attention import KeyValueCache
from megatrain.models.backbone import Backbone
from megatrain.models.generation import Sampler
from megatrain.models.initial_weights import InitialWeights
from megatrain.recipes.prior.config import PriorSettings
from megatrain.recipes.vqvae.model import VqVae


@dataclass(frozen=True)
class Layout:
    """The vocabulary: codes, end, start, labels, characters. A sequence is labels, lyrics, start, codes, end."""

    codes: int
    labels: Sequence[str]
    characters: str
    lyrics_length: int
    ratio: int  # codes of this level for each of the one above; 0 at the top

    @property
    def end(self) -> int:
        return self.codes

    @property
    def size(self) -> int:
        return self.codes + 2 + len(self.labels) + len(self.characters)

    @property
    def hint_size(self) -> int:
        return 1 + 3 * self.codes + self.ratio

    def prefix(self, labels: Sequence[str], lyrics: str) -> tuple[Tensor, Tensor]:
        """Return the tokens before the codes, and the lyrics target of each but the last."""
        if unknown := [label for label in labels if label not in self.labels]:
            hint = suggestion(unknown[0], self.labels) or f"; it has {', '.join(self.labels[:20]) or 'none'}"
            raise InputError(f"the prior has no label {unknown[0]}{hint}")
        known = [each for each in lyrics.lower() if each in self.characters]
        letters = [self.characters.index(each) for each in known[: self.lyrics_length]]
        named = [self.end + 2 + self.labels.index(label) for label in labels]
        tokens = [self.end, *named, *(self.size - len(self.characters) + each for each in letters), self.end + 1]
        return torch.tensor(tokens), torch.tensor([NO_LABEL] * len(named) + letters + [NO_LABEL])

    def hints(self, above: Tensor | None, count: int) -> Tensor:
        """Return each code's conditioning (count, 4): the code above, that code's neighbours, and the offset."""
        if above is None:
            return torch.zeros(count, 4, dtype=torch.int64)
        places = torch.arange(count)
        above = F.pad(above.cpu() + 1, (1, 2))
        near = (above[places // self.ratio + shift] for shift in range(3))
        near_ids = [(each + self.codes * table).where(each > 0, 0) for table, each in enumerate(near)]
        return torch.stack([*near_ids, 1 + 3 * self.codes + places % self.ratio], dim=1)

    def example(
        self, labels: Sequence[str], lyrics: str, codes: Tensor, above: Tensor | None, ends: bool
    ) -> dict[str, Tensor]:
        tokens, letters = self.prefix(labels, lyrics)
        targets = F.pad(codes, (0, 1), value=self.end if ends else NO_LABEL)
        return {
            "tokens": torch.cat([tokens, codes]),
            "hints": F.pad(self.hints(above, len(targets)), (0, 0, len(letters), 0)),
            "codes": F.pad(targets, (len(letters), 0), value=NO_LABEL),
            "lyrics": F.pad(letters, (0, len(targets)), value=NO_LABEL),
        }


class CodeTransformer(nn.Module):
    def __init__(self, settings: PriorSettings, layout: Layout) -> None:
        super().__init__()
        width, heads = settings.hidden_size, settings.num_attention_heads
        sizes: dict[str, Any] = {
            "num_layers": settings.num_layers,
            "hidden_size": width,
            "ffn_hidden_size": width,
            "vocab_size": layout.size,
            "num_attention_heads": heads,
            "num_key_value_heads": heads,
            "max_position_embeddings": settings.seq_length,
        }
        self.backbone = Backbone(ModelSettings(**MODEL_KINDS["llama"] | sizes))
        self.hints = nn.Embedding(layout.hint_size, width, padding_idx=0) if layout.ratio else None
        self.codes = nn.Linear(width, layout.end + 1, bias=False)
        self.lyrics = nn.Linear(width, len(layout.characters), bias=False) if layout.characters else None
        initial = InitialWeights(self.backbone.settings, int(torch.randint(2**62, (), device="cpu")))
        for name, parameter in self.named_parameters():
            if not parameter.is_meta:
                parameter.data = initial.read(name, 0, parameter.numel()).view(parameter.shape).clone()

    def forward(
        self, tokens: Tensor, hints: Tensor, caches: Sequence[KeyValueCache] | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the logits of the next code, and of the next character."""
        added = (self.hints(hints) * (hints > 0)[..., None]).sum(-2) if self.hints else 0
        with self.backbone.embedding.register_forward_hook(lambda _, inputs, x: x + added):
            x = self.backbone.norm(self.backbone.hidden(tokens, None, None, caches))
        return self.codes(x), self.lyrics(x) if self.lyrics else x[..., :0]


class Prior(nn.Module):
    """A transformer over the codes of one level of a VQ-VAE, together with that frozen VQ-VAE."""

    def __init__(self, settings: PriorSettings, vqvae: VqVae, labels: Sequence[str], characters: str) -> None:
        super().__init__()
        self.settings = settings
        self.level = level_of(settings, vqvae)
        self.layout = layout_of(settings, vqvae, labels, characters)
        self.transformer = CodeTransformer(settings, self.layout)
        self.vqvae = vqvae.requires_grad_(False)

    def sample(
        self, labels: Sequence[str], lyrics: str, primer: Tensor, above: Tensor | None, most: int, temperature: float
    ) -> Tensor:
        """Return `primer` followed by up to `most` sampled codes or, given `above`, by as many as that covers.

        A full context drops its older half.
        """
        layout, device, context = self.layout, self.vqvae.level(0).codebook.codes.device, self.settings.seq_length
        total = len(primer) + most if above is None else len(above) * layout.ratio
        prefix = layout.prefix(labels, lyrics)[0].tolist()
        codes = primer.tolist()[:total]
        hints = layout.hints(above, total + 1)
        rng = torch.Generator().manual_seed(int(torch.randint(2**62, ())))
        while len(codes) < total:
            first = max(0, len(codes) - context // 2)
            caches = [KeyValueCache() for _ in self.transformer.backbone.blocks]
            tokens = prefix + codes[first:]
            own = F.pad(hints[first : len(codes) + 1], (0, 0, len(prefix) - 1, 0))
            while len(codes) < min(total, first + context):
                logits = self.transformer(torch.tensor([tokens], device=device), own[None].to(device), caches)[0][0, -1]
                may_end = above is None and len(codes) > len(primer)
                if (code := Sampler(temperature).pick(logits[: layout.end + may_end], rng)) == layout.end:
                    return torch.tensor(codes, device=device)
                codes.append(code)
                tokens = [code]
                own = hints[len(codes), None]
        return torch.tensor(codes, device=device)


def level_of(settings: PriorSettings, vqvae: VqVae) -> int:
    return len(vqvae.levels) - 1 if settings.level is None else settings.level


def layout_of(settings: PriorSettings, vqvae: VqVae, labels: Sequence[str], characters: str) -> Layout:
    own, *higher = vqvae.settings.hops[level_of(settings, vqvae) :]
    ratio = higher[0] // own if higher else 0
    return Layout(vqvae.settings.codebook_size, labels, characters, settings.lyrics_length, ratio)
