"""Samples tokens from a language model with a key-value cache: after one prompt without end, or after a batch."""

import inspect
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatrain.config.glm_markers import markers_of
from megatrain.errors import InputError
from megatrain.models.attention import KeyValueCache
from megatrain.models.calling import new_caches, settings_of
from megatrain.models.foreign import is_encoder_decoder, positions_of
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


def sizes_of(model: Any) -> Any:
    """Return the settings of the built-in model, or those of the text part of a model of `transformers`."""
    return settings_of(model) or model.config.get_text_config()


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
        tokens = torch.tensor([context], device=next(model.parameters()).device)
        read = _reader(model, {"tokens": tokens, "positions": torch.arange(len(context), device=tokens.device)[None]})
        logits = next(read)
        while True:
            context.append(sampler.pick(logits[0, :vocab_size], generator))
            yield context[-1]
            if len(context) > capacity:
                break
            logits = read.send(tokens.new_tensor([context[-1:]]))
        del context[kept : -max(1, capacity // 2)]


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


@dataclass(frozen=True)
class Completion:
    """Continues a batch of left-padded prompts, with a cache. A row's tokens do not depend on the other rows."""

    most: int
    stops: Sequence[int]
    vocab_size: int
    on_any_rank: Callable[[bool], bool]
    sampler: Sampler = Sampler(temperature=0)
    has_ended: Callable[[list[int]], bool] | None = None  # given a row's new ids, if more than a stop may end it
    # Given a row's prompt and `most`, what adjusts the logits (1, V) that follow its ids (1, S), if anything does.
    steering: Callable[[Tensor, int], Callable[[Tensor, Tensor], Tensor] | None] | None = None

    def __call__(self, model: nn.Module, prompts: Mapping[str, Tensor]) -> Tensor:
        """Return the continuations (B, most), with -1 from each one's stop on. Sampling needs the prompts' `seeds`.

        All ranks take the same number of steps, since under ZeRO-3 they fetch the weights together.
        """
        tokens = prompts["tokens"]
        read = _reader(model, prompts)
        seeds = prompts["seeds"].tolist() if self.sampler.temperature else []
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        stops = tokens.new_tensor(self.stops)
        new = tokens.new_full((len(tokens), self.most), -1)
        is_open = torch.ones_like(new[:, 0], dtype=torch.bool)
        own_prompts = [row[own.bool()] for row, own in zip(tokens, prompts["documents"], strict=True) if self.steering]
        rules = [self.steering(prompt, self.most) for prompt in own_prompts if self.steering]
        logits = next(read)
        for step in range(self.most):
            ids = torch.arange(logits.shape[1], device=logits.device)
            logits = logits.where((ids < self.vocab_size) | torch.isin(ids, stops), -torch.inf)
            if any(rules):
                seen = (torch.cat([own, row.clamp(min=0)]) for own, row in zip(own_prompts, new[:, :step], strict=True))
                steered = zip(filter(None, rules), seen, logits.float(), strict=True)
                logits = torch.cat([rule(row[None], own[None]) for rule, row, own in steered])
            picked = tokens.new_tensor([*map(self.sampler.pick, logits, generators)]) if seeds else logits.argmax(-1)
            is_open &= ~torch.isin(picked, stops)
            new[:, step] = picked.where(is_open, -1)
            if self.has_ended:
                rows = zip(new[:, : step + 1].tolist(), is_open.tolist(), strict=True)
                is_open = is_open.new_tensor([goes_on and not self.has_ended(row) for row, goes_on in rows])
            if step + 1 == self.most or not self.on_any_rank(bool(is_open.any())):
                break
            logits = read.send(picked[:, None])
        return new


_Reader = Generator[Tensor, Tensor, None]  # is sent each row's next token (B, 1), and yields the logits after it


def _reader(model: nn.Module, prompts: Mapping[str, Tensor]) -> _Reader:
    """Return a reader of the prompts' `tokens` and `positions`. Any `documents` are 0 for padding, and else 1."""
    if caches := new_caches(model):
        return _built_in_reader(model, prompts, caches)
    if not hasattr(model, "generate"):
        raise InputError(f"a {type(model).__name__} can't write responses; pass --generated-rows 0")
    return _encoder_decoder_reader(model, prompts) if is_encoder_decoder(model) else _decoder_reader(model, prompts)


def _built_in_reader(model: nn.Module, prompts: Mapping[str, Tensor], caches: list[KeyValueCache]) -> _Reader:
    tokens, positions = prompts["tokens"], prompts["positions"]
    documents, spans = prompts.get("documents"), prompts.get("spans")
    while True:
        tokens = yield model(tokens, positions=positions, documents=documents, caches=caches, spans=spans)[:, -1]
        documents = None if documents is None else F.pad(documents, (0, 1), value=1)
        if spans is None:
            positions = positions[:, -1:] + 1
        else:  # a GLM's piece stays at the position of its mask
            positions, spans = positions[:, -1:], spans[:, -1:] + 1


def _decoder_reader(model: nn.Module, prompts: Mapping[str, Tensor]) -> _Reader:
    tokens, positions = prompts["tokens"], prompts["positions"]
    mask = prompts.get("documents", torch.ones_like(tokens))
    taken = inspect.signature(model.forward).parameters
    past: dict[str, Any] = {}
    while True:
        fresh = slice(-1 if past else 0, None)
        optional = {"position_ids": positions[:, fresh], "logits_to_keep": 1}
        optional = {name: value for name, value in optional.items() if name in taken}
        output = model(tokens[:, fresh], attention_mask=mask, use_cache=True, **optional, **past)
        past = _cache_in(output)
        tokens = torch.cat([tokens, (yield output.logits[:, -1])], dim=1)
        positions = torch.cat([positions, positions[:, -1:] + 1], dim=1)
        mask = F.pad(mask, (0, 1), value=1)


def _encoder_decoder_reader(model: Any, prompts: Mapping[str, Tensor]) -> _Reader:
    order = prompts["documents"].argsort(dim=1, descending=True, stable=True)  # an encoder's padding comes last
    mask = prompts["documents"].gather(1, order)
    inputs: dict[str, Any] = {"input_ids": prompts["tokens"].gather(1, order)}
    tokens = torch.full_like(order[:, :1], model.config.decoder_start_token_id)
    while True:
        output = model(**inputs, attention_mask=mask, decoder_input_ids=tokens, use_cache=True)
        inputs = {"encoder_outputs": (output.encoder_last_hidden_state,), **_cache_in(output)}
        tokens = yield output.logits[:, -1]


def _cache_in(output: Any) -> dict[str, Any]:
    """Return the keyword that hands a model its cache again. One that has none reads its whole context again."""
    return {name: value for name, value in output.items() if name == "cache"}
