"""Samples tokens from a transformer, one at a time, with a key-value cache."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from megatrain.models.attention import KeyValueCache
from megatrain.models.transformer import Transformer


@dataclass(frozen=True)
class Sampler:
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0

    def pick(self, logits: Tensor, generator: torch.Generator) -> int:
        if self.temperature == 0:
            return int(logits.argmax())
        logits, ids = logits.double().cpu().topk(min(self.top_k or len(logits), len(logits)))
        probabilities = ((logits - logits[0]) / self.temperature).softmax(-1)
        probabilities[probabilities.cumsum(-1) - probabilities >= self.top_p] = 0
        return int(ids[torch.multinomial(probabilities, 1, generator=generator)])


@torch.no_grad()
def generate(model: Transformer, prompt: Sequence[int], sampler: Sampler, seed: int, vocab_size: int) -> Iterator[int]:
    """An endless continuation, among the first `vocab_size` ids. A full context drops its older half."""
    capacity, device = model.settings.max_position_embeddings, model.head.weight.device
    generator = torch.Generator().manual_seed(seed % 2**63)
    context = list(prompt)[-capacity:]
    while True:
        caches = [KeyValueCache() for _ in model.blocks]
        while len(context) <= capacity:
            unseen = torch.tensor([context[caches[0].length :]], device=device)
            context.append(sampler.pick(model(unseen, caches=caches)[0, -1, :vocab_size], generator))
            yield context[-1]
        context = context[-max(1, capacity // 2) :]
