"""The transformer with its two output layers, and the frozen VQ-VAE that makes its codes heard."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatrain.config.presets import FAMILIES
from megatrain.config.settings import ModelSettings
from megatrain.models.attention import KeyValueCache
from megatrain.models.generation import Sampler
from megatrain.models.initial import InitialWeights
from megatrain.models.transformer import Backbone
from megatrain.recipes.prior.config import PriorSettings
from megatrain.recipes.prior.layout import Layout
from megatrain.recipes.vqvae.model import VqVae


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
        self.backbone = Backbone(ModelSettings(**FAMILIES["llama"] | sizes))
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
        """The logits of the next code, and of the next character."""
        added = (self.hints(hints) * (hints > 0)[..., None]).sum(-2) if self.hints else 0
        with self.backbone.embedding.register_forward_hook(lambda _, inputs, x: x + added):
            x = self.backbone.norm(self.backbone.hidden(tokens, None, None, caches))
        return self.codes(x), self.lyrics(x) if self.lyrics else x[..., :0]


class Prior(nn.Module):
    def __init__(self, settings: PriorSettings, vqvae: VqVae, labels: Sequence[str], characters: str) -> None:
        super().__init__()
        self.settings, self.level = settings, level_of(settings, vqvae)
        self.layout = layout_of(settings, vqvae, labels, characters)
        self.transformer, self.vqvae = CodeTransformer(settings, self.layout), vqvae.requires_grad_(False)

    def sample(
        self, labels: Sequence[str], lyrics: str, primer: Tensor, above: Tensor | None, most: int, temperature: float
    ) -> Tensor:
        """`primer` and up to `most` more codes, or under `above` as many as that has room for.

        A full context drops its older half.
        """
        layout, device, context = self.layout, self.vqvae.level(0).codebook.codes.device, self.settings.seq_length
        total = len(primer) + most if above is None else len(above) * layout.ratio
        prefix = layout.prefix(labels, lyrics)[0].tolist()
        codes = primer.tolist()[:total]
        hints = layout.hints(above, total + 1)
        chance = torch.Generator().manual_seed(int(torch.randint(2**62, ())))
        while len(codes) < total:
            first = max(0, len(codes) - context // 2)
            caches = [KeyValueCache() for _ in self.transformer.backbone.blocks]
            tokens, own = prefix + codes[first:], F.pad(hints[first : len(codes) + 1], (0, 0, len(prefix) - 1, 0))
            while len(codes) < min(total, first + context):
                logits = self.transformer(torch.tensor([tokens], device=device), own[None].to(device), caches)[0][0, -1]
                may_end = above is None and len(codes) > len(primer)
                if (code := Sampler(temperature).pick(logits[: layout.end + may_end], chance)) == layout.end:
                    return torch.tensor(codes, device=device)
                codes.append(code)
                tokens, own = [code], hints[len(codes), None]
        return torch.tensor(codes, device=device)


def level_of(settings: PriorSettings, vqvae: VqVae) -> int:
    return len(vqvae.levels) - 1 if settings.level is None else settings.level


def layout_of(settings: PriorSettings, vqvae: VqVae, labels: Sequence[str], characters: str) -> Layout:
    own, *higher = vqvae.settings.hops[level_of(settings, vqvae) :]
    return Layout(
        vqvae.settings.codebook_size, labels, characters, settings.lyrics_length, higher[0] // own if higher else 0
    )
