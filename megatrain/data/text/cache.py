"""Keeps what is derived from raw text, keyed by the text's content, so that it is worked out once."""

import dataclasses
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock

from megatrain.config.settings import TextSettings
from megatrain.data.text.indexed import IndexedDataset
from megatrain.data.text.preprocess import characters_of, tokenise_files
from megatrain.data.tokenizers.kinds import Tokenizer
from megatrain.errors import InputError
from megatrain.utils.files import file_digest, json_digest, write_json
from megatrain.utils.reading import holds_json

_FORMAT_VERSION = 1
_ALWAYS_HASH_BYTES = 2**28


class TokenCache:
    """Ranks that share the folder take turns at a lock; ranks that don't each build the same bytes. None waits for
    a file that another was meant to write."""

    def __init__(self, folder: str | None, text: TextSettings, say: Callable[[str], None]) -> None:
        default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "megatrain"
        self._folder = Path(folder or default).expanduser()
        self._text, self._say = text, say

    def tokens(self, files: list[Path], tokenizer: Tokenizer, name: str) -> IndexedDataset:
        with self._entry("tokens", self._content_key(files), tokenizer.fingerprint) as prefix:
            try:
                dataset = IndexedDataset(prefix)
                self._say(f"{name}: tokens are in the cache, {prefix}")
                return dataset
            except InputError:  # absent or damaged
                self._say(f"{name}: tokenising into the cache, {prefix}")
                tokenise_files(files, self._text, tokenizer, prefix, append_eod=True, workers=None)
                return IndexedDataset(prefix)

    def characters(self, files: list[Path]) -> str:
        return self._remember(lambda: characters_of(files, self._text), "characters", self._content_key(files))

    def _content_key(self, files: list[Path]) -> Any:
        return [dataclasses.asdict(self._text), [(holds_json(file), self._digest(file)) for file in files]]

    def _digest(self, file: Path) -> str:
        try:
            status = file.stat()
            if status.st_size <= _ALWAYS_HASH_BYTES:
                return file_digest(file)
        except OSError as error:
            raise InputError(f"{file}: {error.strerror}; check the file") from None
        # Any write moves the change time, which a program can't set back as it can the modification time.
        stamp = [str(file.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
        return self._remember(lambda: file_digest(file), "digest", stamp)

    def _remember(self, compute: Callable[[], str], kind: str, key: Any) -> str:
        with self._entry(kind, key) as prefix:
            path = prefix.with_suffix(".json")
            try:
                return json.loads(path.read_bytes())
            except (FileNotFoundError, ValueError):
                write_json(path, value := compute())
                return value

    @contextmanager
    def _entry(self, kind: str, *key: Any) -> Iterator[Path]:
        prefix = self._folder / f"{kind}-{json_digest([_FORMAT_VERSION, *key])[:24]}"
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with FileLock(prefix.with_suffix(".lock")):
                yield prefix
        except OSError as error:
            raise InputError(
                f"can't write the token cache in {self._folder}: {error.strerror}; choose another --data-cache-path"
            ) from None
