"""Samples tokens from a language model, one at a time, with a key-value cache."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatrain.config.glm_markers import markers_of
from megatrain.errors import InputError
from megatrain.models.attention import KeyValueCache
from megatrain.models.calling import positions_of
from megatrain.models.transformer import Transformer

_GREEDY = {"do_sample": False, "num_beams": 1}  # whatever the model's own settings say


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


def sizes_of(model: Any) -> Any:
    """Return the settings of the built-in model, or those of the text part of a model of `transformers`."""
    return model.settings if isinstance(model, Transformer) else model.config.get_text_config()


@torch.no_grad()
def generate(
    model: nn.Module, prompt: Sequence[int], sampler: Sampler, seed: int, vocab_size: int, kept: int = 0
) -> Iterator[int]:
    """Yield an endless continuation of the prompt, among the first `vocab_size` ids.

    When the context is full, its older half is dropped, except for the first `kept` tokens.
    """
    capacity = positions_of(sizes_of(model))
    generator = torch.Generator().manual_seed(seed % 2**63)
    context = list(prompt)
    del context[kept : kept + max(0, len(context) - capacity)]
    while True:
        next_logits = _cached_reader(model)
        while len(context) <= capacity:
            context.append(sampler.pick(next_logits(context)[:vocab_size], generator))
            yield context[-1]
        del context[kept : -max(1, capacity // 2)]


def _cached_reader(model: nn.Module) -> Callable[[list[int]], Tensor]:
    """Return a function from a context, which may only grow between calls, to the next token's logits."""
    device = next(model.parameters()).device
    if isinstance(model, Transformer):
        caches = [KeyValueCache() for _ in model.blocks]
        return lambda context: model(torch.tensor([context[caches[0].length :]], device=device), caches=caches)[0, -1]
    past: dict[str, Any] = {}

    def read(context: list[int]) -> Tensor:
        output = model(torch.tensor([context[-1:] if past else context], device=device), use_cache=True, **past)
        if "cache" in output.keys():  # noqa: SIM118 (a model with no cache reads its whole context again)
            past["cache"] = output["cache"]
        return output.logits[0, -1]

    return read


@torch.no_grad()
def fill(
    model: Transformer, text: Sequence[int], sampler: Sampler, seed: int, vocab_size: int, most: int
) -> list[list[int]]:
    """Return a GLM's piece for each mask in `text`, from left to right. Each piece sees those before it."""
    markers = markers_of(model.settings)
    device = next(model.parameters()).device
    assert markers is not None
    generator = torch.Generator().manual_seed(seed % 2**63)
    caches = [KeyValueCache() for _ in model.blocks]
    unseen = [(id, place, 0) for place, id in enumerate(text)]
    pieces: list[list[int]] = []
    for place in (place for place, id in enumerate(text) if id in markers):
        piece: list[int] = []
        pieces.append(piece)
        unseen.append((markers.start, place, 1))
        while len(piece) < min(most, model.settings.max_position_embeddings):
            tokens, positions, spans = torch.tensor(unseen, device=device).T[:, None]
            logits = model(tokens, positions=positions, caches=caches, spans=spans)[0, -1]
            unseen = []
            id = sampler.pick(torch.cat([logits[:vocab_size], logits[markers.end, None]]), generator)
            if id == vocab_size:  # the end marker
                break
            piece.append(id)
            unseen.append((id, place, len(piece) + 1))
    return pieces


def complete_greedily(
    model: nn.Module,
    prompts: Mapping[str, Tensor],
    most: int,
    stops: Sequence[int],
    vocab_size: int,
    on_any_rank: Callable[[bool], bool],
) -> Tensor:
    """Return the greedy continuations (B, most) of left-padded prompts. Ids from a stop on mean nothing.

    All ranks take the same number of steps, since under ZeRO-3 they fetch the weights together.
    """
    tokens, positions, documents, spans = (prompts.get(name) for name in ["tokens", "positions", "documents", "spans"])
    assert tokens is not None and positions is not None and documents is not None
    if not isinstance(model, Transformer):
        if not hasattr(model, "generate"):
            raise InputError(f"a {type(model).__name__} can't write responses; pass --generated-rows 0")
        ending = {"max_new_tokens": most, "eos_token_id": list(stops) or None, "pad_token_id": stops[0] if stops else 0}
        is_shared = torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1
        writer: Any = model
        new = writer.generate(
            tokens, attention_mask=documents, use_cache=True, synced_gpus=is_shared, **ending, **_GREEDY
        )
        return F.pad(new[:, tokens.shape[1] :], (0, most + tokens.shape[1] - new.shape[1]))

    stopping = torch.tensor(stops, device=tokens.device, dtype=torch.int64)
    caches = [KeyValueCache() for _ in model.blocks]
    new = tokens.new_zeros(len(tokens), most)
    for step in range(most):
        logits = model(tokens, positions=positions, documents=documents, caches=caches, spans=spans)[:, -1]
        ids = torch.arange(logits.shape[1], device=logits.device)
        allowed = (ids < vocab_size) | torch.isin(ids, stopping)
        new[:, step] = logits.where(allowed, -torch.inf).argmax(-1)
        if not on_any_rank(not torch.isin(new[:, : step + 1], stopping).any(1).all()):
            break
        tokens = new[:, step, None]
        documents = F.pad(documents, (0, 1), value=1)
        if spans is None:
            positions = positions[:, -1:] + 1
        else:  # a GLM's piece stays at the position of its mask
            positions, spans = positions[:, -1:], spans[:, -1:] + 1
    return new
