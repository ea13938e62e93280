"""The kinds of tokenizer, behind one small contract."""

import hashlib
import json
import operator
import unicodedata
from abc import ABC, abstractmethod
from array import array
from collections.abc import Mapping, Sequence
from functools import cached_property, reduce
from itertools import groupby
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import sentencepiece

from megatrain.data.tokenizers.comparing import first_difference
from megatrain.errors import InputError, import_hf

END_PIECE = "<|endoftext|>"  # how the byte and char tokenizers spell the end of a document
USUAL_END_TOKENS = [END_PIECE, "<|end_of_text|>", "</s>", "<eos>"]
NO_TEMPLATE = "the tokenizer has no chat template; give it one with --chat-template chatml, or a file"


class Tokenizer(ABC):
    """Turns text into ids and back. It can be serialised, so that a checkpoint carries its own."""

    kind: ClassVar[str]
    file_name: ClassVar[str]  # in a checkpoint's folder
    vocab_size: int
    eod: int | None  # the id that ends a document
    opening: Sequence[int] = ()  # the start token, if its model expects one
    further_stops: Sequence[int] = ()  # at which its model's own settings end generation
    unknown: int | None = None  # the id that stands for any text that has no token

    @property
    def stops(self) -> list[int]:
        """The ids that end generation."""
        return list(dict.fromkeys(id for id in [self.eod, *self.further_stops] if id is not None))

    def opened(self, ids: Sequence[int]) -> list[int]:
        """Prepend the start token to `ids`, unless they already begin with it."""
        return list(ids) if list(ids[:1]) == list(self.opening) else [*self.opening, *ids]

    @property
    def chat_template(self) -> str | dict[str, str] | None:
        """The Jinja template of its chats, or several by name."""
        return None

    def apply_chat_template(
        self, messages: Sequence[Mapping[str, Any]], tokenize: bool = True, **keywords: Any
    ) -> str | list[int]:
        """Return a chat's ids or its text. The template gets the keywords, such as `add_generation_prompt`."""
        text = self.render_chat(messages, keywords)
        return self.encode(text).tolist() if tokenize else text

    def render_chat(self, messages: Sequence[Mapping[str, Any]], keywords: Mapping[str, Any]) -> str:
        raise InputError(NO_TEMPLATE)

    def framed(self, *texts: Sequence[int]) -> tuple[list[int], list[int]]:
        """Return one or two texts' ids between the marks that an encoder expects, and each id's segment."""
        ids = [id for text in texts for id in [*text, self.eod or 0]]
        return ids, [0] * len(ids)

    def spelt_out(self, ids: Sequence[int]) -> str:
        """Return what `decode` does, but with each end of a document shown."""
        end = "" if self.eod is None else self.spelling(self.eod)
        runs = groupby(ids, lambda id: id == self.eod)
        return "".join(end * len(list(run)) if is_end else self.decode(list(run)) for is_end, run in runs)

    def spelling(self, id: int) -> str:
        return self.pieces()[id] or ""

    def lacking(self, text: str) -> set[str]:
        """Return the characters of `text` that have no token."""
        return set()

    def lost_in(self, text: str) -> list[str]:
        """Return the parts of `text` that become the unknown token."""
        return []

    @cached_property
    def drops_line_breaks(self) -> bool:
        """Whether a line feed becomes a space or nothing."""
        if self.lacking("a\n"):
            return False
        ids = self.encode("a\na").tolist()
        return ids in (self.encode("aa").tolist(), [] if self.lacking(" ") else self.encode("a a").tolist())

    @abstractmethod
    def pieces(self) -> Sequence[str | None]:
        """Return how each id is spelt, or None if it has no token."""

    def difference_from(self, other: "Tokenizer") -> str | None:
        """Describe a token on which the two tokenizers disagree, if there is one."""
        return first_difference(self.pieces(), other.pieces(), (self.eod, other.eod))

    def agrees_with(self, other: "Tokenizer") -> bool:
        """Return whether each id that both tokenizers have stands for the same text."""
        return self.difference_from(other) is None

    @abstractmethod
    def encode(self, text: str) -> np.ndarray:
        """Return the ids of `text`, with no special token added."""

    def encode_all(self, texts: list[str]) -> tuple[np.ndarray, list[int]]:
        """Return the concatenated ids of the texts, and the number of ids in each."""
        each = [self.encode(text) for text in texts]
        return np.concatenate([np.empty(0, np.int32), *each]), list(map(len, each))

    def encode_after(self, before: str, text: str) -> list[int]:
        """Return the ids that `text` adds to `before`. Encoded alone, it might gain a start-of-text prefix."""
        head = self.encode(before).tolist()
        whole = self.encode(before + text).tolist()
        return whole[len(head) :] if whole[: len(head)] == head else self.encode(text).tolist()

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str: ...

    def decode_text(self, ids: Sequence[int]) -> str:
        """Return what `decode` does, without any special token."""
        return self.decode(ids)

    def decode_after(self, prompt: Sequence[int], ids: Sequence[int]) -> str:
        """Return the text that `ids` add to a prompt. Decoded alone, they might lose a leading space."""
        return self.decode([*prompt, *ids])[len(self.decode(prompt)) :]

    @abstractmethod
    def content(self) -> bytes:
        """Return the tokenizer, serialised."""

    @classmethod
    @abstractmethod
    def from_content(cls, content: bytes) -> Self: ...

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.kind.encode() + self.content()).hexdigest()


class ByteTokenizer(Tokenizer):
    """A tokenizer whose ids are the bytes of UTF-8, followed by an end-of-document id."""

    kind, file_name = "byte", "tokenizer-byte.json"
    vocab_size, eod = 257, 256

    def encode(self, text: str) -> np.ndarray:
        return np.frombuffer(text.encode(), np.uint8)

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(id for id in ids if id != self.eod).decode(errors="replace")

    def pieces(self) -> Sequence[str | None]:
        return [*(f"<0x{byte:02X}>" for byte in range(256)), END_PIECE]

    def content(self) -> bytes:
        return b"{}"

    @classmethod
    def from_content(cls, content: bytes) -> Self:
        return cls()


class CharTokenizer(Tokenizer):
    """A tokenizer whose ids are a corpus's characters in order, then end-of-document, then characters added later."""

    kind, file_name = "char", "tokenizer-char.json"

    def __init__(self, characters: str, added: str = "") -> None:
        self.characters = "".join(sorted(set(characters)))
        self.added = added
        self.eod = len(self.characters)
        self._pieces = [*self.characters, END_PIECE, *added]
        self.vocab_size = len(self._pieces)
        self._ids = np.full(0x110000, -1, np.int32)
        self._ids[_code_points(self.characters + added)] = np.delete(np.arange(self.vocab_size), self.eod)

    def extended(self, text: str) -> "CharTokenizer":
        """Return a tokenizer with the same ids, and a new one for each character of `text` that this one lacks."""
        return CharTokenizer(self.characters, self.added + "".join(sorted(self.lacking(text))))

    def lacking(self, text: str) -> set[str]:
        return {character for character in set(text) if self._ids[ord(character)] < 0}

    def encode(self, text: str) -> np.ndarray:
        ids = self._ids[_code_points(text)]
        if len(ids) and ids.min() < 0:
            raise _no_token_for(text[ids.argmin()])
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        return "".join(self._pieces[id] for id in ids if id != self.eod)

    def pieces(self) -> Sequence[str | None]:
        return self._pieces

    def content(self) -> bytes:
        return json.dumps({"characters": self.characters} | ({"added": self.added} if self.added else {})).encode()

    @classmethod
    def from_content(cls, content: bytes) -> Self:
        return cls(**json.loads(content))


def _no_token_for(character: str) -> InputError:
    return InputError(
        f"the model's tokenizer has no token for the character {character!r}; remove it from the text, or start from "
        "a model that was pretrained with --tokenizer byte"
    )


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")


def _end_to_end(each: list[list[int]]) -> tuple[np.ndarray, list[int]]:
    return np.frombuffer(array("i", reduce(operator.iadd, each, [])), np.int32), list(map(len, each))


class SentencePieceTokenizer(Tokenizer):
    kind, file_name = "sentencepiece", "tokenizer.model"

    def __init__(self, model: bytes) -> None:
        self._model = model
        self._processor = sentencepiece.SentencePieceProcessor()
        self._processor.LoadFromSerializedProto(model)
        self.vocab_size = self._processor.vocab_size()
        self.eod = self._processor.eos_id() if self._processor.eos_id() >= 0 else None
        self.unknown = self._processor.unk_id()

    def lost_in(self, text: str) -> list[str]:
        pairs = zip(self._processor.encode(text), self._processor.encode(text, out_type=str), strict=True)
        return [piece for id, piece in pairs if id == self.unknown]

    def encode(self, text: str) -> np.ndarray:
        return np.array(self._processor.encode(text), np.int32)

    def encode_all(self, texts: list[str]) -> tuple[np.ndarray, list[int]]:
        return _end_to_end(self._processor.encode(texts, num_threads=1))

    def decode(self, ids: Sequence[int]) -> str:
        return self._processor.decode(list(ids))

    def pieces(self) -> Sequence[str | None]:
        return self._processor.id_to_piece(list(range(self.vocab_size)))

    def content(self) -> bytes:
        return self._model

    @classmethod
    def from_content(cls, content: bytes) -> Self:
        return cls(content)


class HuggingFaceTokenizer(Tokenizer):
    """A `tokenizers.Tokenizer`, with what its file lacks: the stop tokens, and `details` such as a chat template."""

    kind, file_name = "huggingface", "tokenizer-huggingface.json"

    def __init__(
        self, backend: Any, eod: int | None, details: dict[str, Any] | None = None, stops: Sequence[int] = ()
    ) -> None:
        backend.no_truncation()
        backend.no_padding()
        self._backend = backend
        self.details = details or {}
        self.vocab_size = max(backend.get_vocab().values()) + 1
        self.eod = eod
        self.further_stops = [id for id in stops if id != eod and 0 <= id < self.vocab_size]
        self.added_tokens: dict[int, Any] = backend.get_added_tokens_decoder()
        self.splits_special_tokens: bool = backend.encode_special_tokens  # and so no text can spell one
        self.normalises = backend.normalizer is not None
        self.unknown = _unknown_id(backend)
        self._has_token: set[str] = set()
        marked = backend.encode("" if self.lacking("a") else "a")
        self.opening = marked.ids[:1] if marked.special_tokens_mask[:1] == [1] and len(marked.ids) > 1 else []

    @property
    def chat_template(self) -> str | dict[str, str] | None:
        return self.details.get("chat_template") or None

    def with_chat_template(self, template: str) -> "HuggingFaceTokenizer":
        details = self.details | {"chat_template": template}
        return HuggingFaceTokenizer(self._backend, self.eod, details, self.further_stops)

    def renamed(self, names: Mapping[str, str]) -> "HuggingFaceTokenizer":
        """Return a copy in which these added tokens have other names, so that their old ones are plain text."""
        stored = json.loads(self.content())
        model = stored["tokenizer"]["model"]
        for token in stored["tokenizer"]["added_tokens"]:
            token["content"] = names.get(token["content"], token["content"])
        if isinstance(model["vocab"], dict):
            model["vocab"] = {names.get(piece, piece): id for piece, id in model["vocab"].items()}
            model["unk_token"] = names.get(model["unk_token"], model["unk_token"])
        else:
            model["vocab"] = [[names.get(piece, piece), score] for piece, score in model["vocab"]]
        if "merges" in model:
            model["merges"] = [pair for pair in model["merges"] if names.keys().isdisjoint([*pair, "".join(pair)])]
        return self.from_content(json.dumps(stored).encode())

    def render_chat(self, messages: Sequence[Mapping[str, Any]], keywords: Mapping[str, Any]) -> str:
        if (template := self.chat_template) is None:
            raise InputError(NO_TEMPLATE)
        if not isinstance(template, str):
            name = "tool_use" if "tools" in keywords and "tool_use" in template else "default"
            if name not in template:
                raise InputError(f"the tokenizer has several chat templates, and none is named {name}; rename one")
            template = template[name]
        special = {name: value for name, value in self.details.items() if name.endswith("_token")}
        special |= {} if self.eod is None else {"eos_token": self.spelling(self.eod)}
        render = import_hf("transformers.utils.chat_template_utils").render_jinja_template  # in Jinja's sandbox
        return render([list(messages)], **{**special, **keywords, "chat_template": template})[0][0]

    def framed(self, *texts: Sequence[int]) -> tuple[list[int], list[int]]:
        pattern = self._backend.encode(*["a"] * len(texts))
        places = zip(pattern.sequence_ids, pattern.type_ids, pattern.ids, strict=True)
        ids: list[int] = []
        segments: list[int] = []
        for (text, segment), run in groupby(places, lambda place: place[:2]):
            own = [id for *_, id in run] if text is None else texts[text]
            ids += own
            segments += [segment] * len(own)
        return ids, segments

    def lacking(self, text: str) -> set[str]:
        new = set(text) - self._has_token
        lacking = set(filter(self._lacks, new))
        self._has_token |= new - lacking
        return lacking

    def lost_in(self, text: str) -> list[str]:
        pairs = zip(*self.encode_with_offsets(text), strict=True)
        parts = ((id, text[start:stop]) for id, (start, stop) in pairs if id == self.unknown)
        return [part.strip() or part for id, part in parts if part.strip() != self.spelling(id)]

    def encode(self, text: str) -> np.ndarray:
        return np.array(self.encode_with_offsets(text)[0], np.int32)

    def encode_with_offsets(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """Return the ids, and the range of characters that each stands for."""
        self._check(text)
        encoded = self._backend.encode(text, add_special_tokens=False)
        return encoded.ids, encoded.offsets

    def encode_all(self, texts: list[str]) -> tuple[np.ndarray, list[int]]:
        self._check("".join(texts))
        return _end_to_end([each.ids for each in self._backend.encode_batch_fast(texts, add_special_tokens=False)])

    def decode(self, ids: Sequence[int]) -> str:
        return self._backend.decode([id for id in ids if id != self.eod], skip_special_tokens=False)

    def decode_text(self, ids: Sequence[int]) -> str:
        return self._backend.decode(list(ids), skip_special_tokens=True)

    def spelling(self, id: int) -> str:
        return self.added_tokens[id].content if id in self.added_tokens else self._backend.id_to_token(id)

    def pieces(self) -> Sequence[str | None]:
        return [self.spelling(id) for id in range(self.vocab_size)]

    def content(self) -> bytes:
        stored = {"eod": self.eod, "details": self.details, "tokenizer": json.loads(self._backend.to_str())}
        if self.further_stops:
            stored["stops"] = self.further_stops
        if self._backend.encode_special_tokens:
            stored["split_special_tokens"] = True
        return json.dumps(stored, sort_keys=True).encode()

    @classmethod
    def from_content(cls, content: bytes) -> Self:
        stored = json.loads(content)
        backend = import_hf("tokenizers").Tokenizer.from_str(json.dumps(stored["tokenizer"]))
        backend.encode_special_tokens = stored.get("split_special_tokens", False)
        return cls(backend, stored["eod"], stored.get("details"), stored.get("stops", ()))

    @cached_property
    def _has_all_ascii(self) -> bool:
        return not self.lacking("".join(map(chr, range(128))))

    def _lacks(self, character: str) -> bool:
        """Return whether a character has no token, as when BPE deletes it. Normalisers may drop spaces and marks."""
        try:
            ids = self._backend.encode(character, add_special_tokens=False).ids
        except Exception:  # the unknown token is not in the vocabulary; tokenizers raises nothing narrower
            return True
        return not ids and unicodedata.category(character)[0] not in "CMZ"

    def _check(self, text: str) -> None:
        if (text.isascii() and self._has_all_ascii) or not self.lacking(text):
            return
        for token in self.added_tokens.values():  # which needs none for its characters
            text = text if token.special and self.splits_special_tokens else text.replace(token.content, "")
        if lacking := self.lacking(text):
            raise _no_token_for(min(lacking))


def _unknown_id(backend: Any) -> int | None:
    if not hasattr(backend.model, "unk_token"):  # a unigram model, which shows it only in its file
        return json.loads(backend.to_str())["model"]["unk_id"]
    return None if backend.model.unk_token is None else backend.token_to_id(backend.model.unk_token)


KINDS: dict[str, type[Tokenizer]] = {
    "byte": ByteTokenizer,
    "char": CharTokenizer,
    "sentencepiece": SentencePieceTokenizer,
    "huggingface": HuggingFaceTokenizer,
}


def stored_tokenizer(folder: Path) -> Tokenizer | None:
    """Return the tokenizer that was saved into a checkpoint's folder."""
    for kind in KINDS.values():
        if (folder / kind.file_name).is_file():
            return kind.from_content((folder / kind.file_name).read_bytes())
    return None
