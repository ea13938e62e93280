"""Gives any tokenizer the special tokens and the chat template that the flags name. Its ids stay as they are."""

import re
from collections.abc import Sequence

from megatrain.config.settings import TokenizerSettings
from megatrain.data.tokenizers.converting import backend_of
from megatrain.data.tokenizers.kinds import CharTokenizer, HuggingFaceTokenizer, Tokenizer
from megatrain.errors import InputError, import_hf
from megatrain.storage.copies import local_copy
from megatrain.storage.paths import is_file, path_of
from megatrain.utils.reading import read_text

_CHATML_MARKS = ["<|im_start|>", "<|im_end|>"]
_CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
_IN_ANY_CHAT = "".join(map(chr, range(32, 127))) + "\n"  # which a char tokenizer gains, since afterwards it can't
_MARK = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")


def with_chat_tokens(tokenizer: Tokenizer, settings: TokenizerSettings) -> Tokenizer:
    """Return the tokenizer with the template and every special token. Those that it lacks get the next ids.

    Only `tokenizers` can tell a special token from its spelling, so any other kind becomes one of that library.
    """
    template, tokens = _template(settings.chat_template), list(settings.special_tokens)
    tokens += _CHATML_MARKS if template == _CHATML else []
    if not (template or tokens):
        return tokenizer
    check_special_tokens(tokens)
    if isinstance(tokenizer, HuggingFaceTokenizer):
        present = {token.content for token in tokenizer.added_tokens.values()}
        is_split = tokenizer.splits_special_tokens  # which would break them up, and which the copy does not keep
        tokenizer = _extended(tokenizer, [token for token in tokens if is_split or token not in present])
    else:
        tokenizer = _converted(tokenizer, tokens, template or "")
    return tokenizer.with_chat_template(template) if template else tokenizer


def check_special_tokens(tokens: Sequence[str]) -> None:
    for token in tokens:
        if len(token) < 2 or re.search(r"\s", token) or (token.isalpha() and not token.isupper()):
            raise InputError(f"--special-tokens {token!r} would be found in ordinary text; spell it as in '<|name|>'")
        if re.search(r"[>\]],[<\[]", token):
            raise InputError(f"--special-tokens {token!r} would be one token; put spaces between them, and not commas")


def has_only_gained(tokenizer: Tokenizer, earlier: Tokenizer) -> bool:
    """Return whether a tokenizer is an `earlier` one to which special tokens were added."""
    added = tokenizer.added_tokens if isinstance(tokenizer, HuggingFaceTokenizer) else {}
    further = range(earlier.vocab_size, tokenizer.vocab_size)
    return bool(further) and all(id in added for id in further) and tokenizer.agrees_with(earlier)


def _template(name: str | None) -> str | None:
    if name is None:
        return None
    if name.lower() == "chatml":
        return _CHATML
    if not is_file(path_of(name)):
        raise InputError(f"--chat-template {name} is not a file; check the path, or give chatml")
    return read_text(local_copy(path_of(name)))


def _converted(tokenizer: Tokenizer, tokens: list[str], template: str) -> HuggingFaceTokenizer:
    """Convert one of our own kinds. Its end token becomes special too, and so does each mark of the template's."""
    if isinstance(tokenizer, CharTokenizer) and template:
        tokenizer = tokenizer.extended(_IN_ANY_CHAT + template)
    pieces = set(tokenizer.pieces())
    marks = [mark for mark in _MARK.findall(template) if mark in pieces]
    end = [] if tokenizer.eod is None else [tokenizer.spelling(tokenizer.eod)]
    return _extended(HuggingFaceTokenizer(backend_of(tokenizer), tokenizer.eod), [*end, *tokens, *marks])


def _extended(tokenizer: HuggingFaceTokenizer, tokens: list[str]) -> HuggingFaceTokenizer:
    if not tokens:
        return tokenizer
    backend, special = backend_of(tokenizer), import_hf("tokenizers").AddedToken
    backend.add_special_tokens([special(token, normalized=False, special=True) for token in dict.fromkeys(tokens)])
    return HuggingFaceTokenizer(backend, tokenizer.eod, tokenizer.details, tokenizer.further_stops)
