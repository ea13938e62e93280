"""From a prompt to text: a continuation or, from a GLM, the prompt with its blanks filled."""

import re
from dataclasses import dataclass
from itertools import islice, takewhile

from torch import nn

from megatrain.config.glm_markers import MASK_NAMES, Markers, markers_of
from megatrain.data.chats.transcripts import Transcriber
from megatrain.data.tokenizers.kinds import Tokenizer
from megatrain.errors import InputError
from megatrain.models.generation import Sampler, fill, generate, sizes_of
from megatrain.models.transformer import Transformer


@dataclass(frozen=True)
class Written:
    text: str  # with the prompt
    completion: str  # what is new; a line for each blank
    tokens: int


def write(model: nn.Module, tokenizer: Tokenizer, prompt: str, sampler: Sampler, seed: int, most: int) -> Written:
    is_built_in = isinstance(model, Transformer)
    if not is_built_in and not getattr(model, "can_generate", lambda: False)():
        raise InputError(
            f"a {type(model).__name__} writes no text; use a built-in language model or one of transformers"
        )
    try:
        if isinstance(model, Transformer) and (markers := markers_of(model.settings)):
            return _fill_in(model, markers, tokenizer, prompt, sampler, seed, most)
        ids = tokenizer.opened(tokenizer.encode(prompt).tolist()) or [tokenizer.eod or 0]
    except (UnicodeError, TypeError):
        raise InputError("the prompt is not UTF-8 text; check the terminal's encoding") from None
    sizes = sizes_of(model)
    if max(ids) >= sizes.vocab_size:
        raise InputError(f"the prompt has the token {max(ids)}, and the model has only {sizes.vocab_size}; remove it")
    stops = Transcriber(tokenizer).stops
    endless = generate(model, ids, sampler, seed, tokenizer.vocab_size, kept=len(tokenizer.opening))
    new = list(takewhile(lambda id: id not in stops, islice(endless, most)))
    completion = tokenizer.decode_after(ids, new)
    return Written(prompt + completion, completion, len(new))


def _fill_in(
    model: Transformer, markers: Markers, tokenizer: Tokenizer, prompt: str, sampler: Sampler, seed: int, most: int
) -> Written:
    """The space before a mask belongs to the piece, as it did in training. With no mask, the blank is at the end."""
    parts = re.split(rf" *({'|'.join(map(re.escape, MASK_NAMES))})", prompt)
    if len(parts) == 1:
        parts += [MASK_NAMES[-1], ""]
    ids = tokenizer.opened(tokenizer.encode(parts[0]).tolist())
    for mask, text in zip(parts[1::2], parts[2::2], strict=True):
        ids += [markers[MASK_NAMES.index(mask)], *tokenizer.encode_after("a", text)]
    if len(ids) > (room := model.settings.max_position_embeddings):
        raise InputError(f"the prompt has {len(ids)} tokens, and this GLM reads {room}; shorten it")
    pieces = fill(model, ids, sampler, seed, tokenizer.vocab_size, most)
    word = [id for id in ids if id not in markers][:1]
    parts[1::2] = [tokenizer.decode_after(word, piece) for piece in pieces]
    return Written("".join(parts), "\n".join(parts[1::2]), sum(map(len, pieces)))
