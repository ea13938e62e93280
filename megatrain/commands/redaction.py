"""Keeps the secrets of URLs out of standard error, whoever writes there: megatrain, a library or a traceback."""

import sys
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from typing import Any, TextIO, cast

from megatrain.errors import redacted


class _Redacting:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(redacted(text))
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def redacting_errors() -> Iterator[None]:
    try:
        with redirect_stderr(cast(TextIO, _Redacting(sys.stderr))) if sys.stderr else redirect_stderr(None):
            yield
    except Exception:
        sys.excepthook = _print_traceback  # Python prints it once the block has ended
        raise


def _print_traceback(kind: type[BaseException], error: BaseException, trace: Any) -> None:
    print(redacted("".join(traceback.format_exception(kind, error, trace))), end="", file=sys.stderr)


def without_secrets_of(words: Sequence[str], message: str) -> str:
    """Redact the arguments that a message quotes. Only they tell where a password with spaces in it ends."""
    for word in words:
        joined = "".join(word.split())
        if (safe := redacted(joined)) != joined:
            for quoted in (word, word.partition("=")[2] if word.startswith("-") else word):
                message = message.replace(redacted(quoted), safe)
    return message
