"""From prompts or chats to text: continuations, replies or, from a GLM, a prompt with its blanks filled."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, takewhile
from typing import Any, cast

import numpy as np
import torch
from torch import nn

from megatrain.config.glm_markers import MASK_NAMES, Markers, markers_of
from megatrain.contracts import Batch, Evaluator
from megatrain.data.chats.messages import read_messages
from megatrain.data.chats.transcripts import Transcriber, as_one_text
from megatrain.data.collate import align_right
from megatrain.data.tables.framing import Encoder, Frame
from megatrain.data.tables.table import Row
from megatrain.data.tokenizers.kinds import Tokenizer
from megatrain.errors import InputError
from megatrain.models.calling import settings_of
from megatrain.models.foreign import is_encoder_decoder, positions_of
from megatrain.models.generation import Completion, Sampler, fill, generate, sizes_of
from megatrain.models.transformer import Transformer
from megatrain.utils.reading import print_note

Prompt = str | Sequence[Mapping[str, Any]]  # a text, or a chat's messages

PROMPTS_IN_A_BATCH = 16  # whatever the micro-batch, so that the layout does not change how they round


@dataclass(frozen=True)
class Written:
    text: str  # with the prompt, unless that is a chat or an encoder's
    completion: str  # what is new; a line for each blank
    tokens: int


class Writer:
    """Writes a model's text for prompts. `keywords` are for the chat template, such as its `tools`."""

    def __init__(
        self,
        model: nn.Module,
        tokenizer: Tokenizer,
        sampler: Sampler,
        most: int,
        special_tokens_as: str = "auto",
        **keywords: Any,
    ) -> None:
        if not getattr(model, "can_generate", lambda: False)():
            raise InputError(
                f"a {type(model).__name__} writes no text; use a built-in language model or one of transformers"
            )
        self._model = model
        self._tokenizer = tokenizer
        self._sampler = sampler
        self._most = most
        self._keywords = keywords
        self._frame = Frame(tokenizer, 0, None, "padded", special_tokens_as=special_tokens_as)
        self._has_noted = False
        self._transcriber = Transcriber(tokenizer)
        self._markers = markers_of(settings) if (settings := settings_of(model)) else None

    def write(self, prompt: Prompt, seed: int) -> Written:
        """Continue one prompt. Under a model that is split or sharded, all ranks do so alike."""
        if self._markers:
            if not isinstance(prompt, str):
                raise InputError("a GLM fills blanks, and takes no chat; give it a text")
            return self._fill_in(cast(Transformer, self._model), self._markers, prompt, seed)
        ids = self._ids_of(prompt)
        if is_encoder_decoder(self._model):
            device = next(self._model.parameters()).device
            batch = {name: values.to(device) for name, values in _collate([(ids, seed)]).items()}
            with torch.no_grad():
                (new,) = self._completion(bool)(self._model, batch).tolist()
            return self._written(prompt, ids, [id for id in new if id >= 0])
        kept = len(self._tokenizer.opening)
        endless = generate(self._model, ids, self._sampler, seed, self._tokenizer.vocab_size, kept)
        stops = self._transcriber.stops
        return self._written(prompt, ids, list(takewhile(lambda id: id not in stops, islice(endless, self._most))))

    def write_all(self, prompts: Sequence[Prompt], seed: int, context: Evaluator) -> list[Written]:
        """Continue the prompts in batches, which the ranks divide. Each has a seed of its own, counted from `seed`.

        Those that might outgrow the model's context are written alone, with a window that slides.
        """
        ids = {} if self._markers else {number: self._ids_of(prompt) for number, prompt in enumerate(prompts)}
        room = positions_of(sizes_of(self._model)) - self._most
        fitting = {number: (own, seed + number) for number, own in ids.items() if len(own) <= room}
        completed = complete_all(list(fitting.values()), self._completion(context.on_any_rank), context)
        new = dict(zip(fitting, completed, strict=True))
        return [
            self._written(prompt, ids[number], new[number]) if number in new else self.write(prompt, seed + number)
            for number, prompt in enumerate(prompts)
        ]

    def _completion(self, on_any_rank: Callable[[bool], bool]) -> Completion:
        return Completion(self._most, self._transcriber.stops, self._tokenizer.vocab_size, on_any_rank, self._sampler)

    def _ids_of(self, prompt: Prompt) -> list[int]:
        tokenizer = self._tokenizer
        if isinstance(prompt, str):
            encode = Encoder(self._frame, "the prompt")
            ids = encode(_checked(prompt))
        else:
            row = Row("the chat", {"messages": list(prompt), "chat_template_kwargs": self._keywords})
            encode = Encoder(self._frame, row.place)
            chat = read_messages(row, "messages")
            if is_encoder_decoder(self._model):
                ids = encode(as_one_text(chat, row), role="message")
            else:
                ids = self._transcriber.prompt_of_chat(chat, row, encode)
        self._note(encode)
        if is_encoder_decoder(self._model):
            ids, _ = tokenizer.framed(ids)
        elif isinstance(prompt, str):
            ids = tokenizer.opened(ids) or [tokenizer.eod or 0]
        if max(ids) >= (size := sizes_of(self._model).vocab_size):
            raise InputError(f"the prompt has the token {max(ids)}, and the model has only {size}; remove it")
        return ids

    def _note(self, encode: Encoder) -> None:
        """Say what became of the first prompt whose tokens are not simply its text."""
        if not self._has_noted and (facts := encode.findings.facts("time")):
            print_note(", ".join(facts))
            self._has_noted = True

    def _fill_in(self, model: Transformer, markers: Markers, prompt: str, seed: int) -> Written:
        """Fill the masks, or else a blank at the end. The space before a mask belongs to the piece, as in training."""
        tokenizer, encode = self._tokenizer, Encoder(self._frame, "the prompt")
        parts = re.split(rf" *({'|'.join(map(re.escape, MASK_NAMES))})", _checked(prompt))
        if len(parts) == 1:
            parts += [MASK_NAMES[-1], ""]
        ids = tokenizer.opened(encode(parts[0]))
        for mask, text in zip(parts[1::2], parts[2::2], strict=True):
            ids += [markers[MASK_NAMES.index(mask)], *encode(text, "a")]
        self._note(encode)
        if len(ids) > (room := model.settings.max_position_embeddings):
            raise InputError(f"the prompt has {len(ids)} tokens, and this GLM reads {room}; shorten it")
        pieces = fill(model, ids, self._sampler, seed, tokenizer.vocab_size, self._most)
        word = [id for id in ids if id not in markers][:1]
        parts[1::2] = [tokenizer.decode_after(word, piece) for piece in pieces]
        return Written("".join(parts), "\n".join(parts[1::2]), sum(map(len, pieces)))

    def _written(self, prompt: Prompt, ids: list[int], new: list[int]) -> Written:
        if is_encoder_decoder(self._model):
            return Written(text := self._tokenizer.decode(new), text, len(new))
        completion = self._tokenizer.decode_after(ids, new)
        if isinstance(prompt, str):
            return Written(prompt + completion, completion, len(new))
        return Written(reply := self._transcriber.up_to_end_of_turn(completion), reply, len(new))


def complete_all(
    prompts: Sequence[tuple[list[int], int]], completion: Completion, context: Evaluator
) -> list[list[int]]:
    """Return the new ids after each prompt, which comes with its seed. Prompts of like length share a batch."""
    if not prompts:
        return []
    order = sorted(range(len(prompts)), key=lambda number: -len(prompts[number][0]))
    rows = context.batched_by(_collate, PROMPTS_IN_A_BATCH).predict([prompts[number] for number in order], completion)
    return [[id for id in row if id >= 0] for row in rows[np.argsort(order)].tolist()]


def _collate(prompts: list[tuple[list[int], int]]) -> Batch:
    batch, _ = align_right([{"tokens": np.array(ids, np.int64)} for ids, _ in prompts])
    return batch | {"seeds": torch.tensor([seed % 2**63 for _, seed in prompts])}


def _checked(prompt: str) -> str:
    try:
        prompt.encode()
    except UnicodeError:
        raise InputError("the prompt is not UTF-8 text; check the terminal's encoding") from None
    return prompt
