"""Keeps the fp8 extra out of the way. `transformers` imports torchao if it finds it, which is slow and noisy."""

import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

# By logger: of compiled kernels that training does not use, and of a deprecated call in torchao's own code.
_NOISE = {"torchao": "Failed to load", "torch.utils._pytree": "is an Enum subclass"}

_hiding = ExitStack()


def silence_torchao() -> None:
    """Drop the warnings that importing it gives, about which a user can do nothing."""
    for logger, words in _NOISE.items():
        logging.getLogger(logger).addFilter(partial(_lacks, words))


def _lacks(words: str, record: logging.LogRecord) -> bool:
    return words not in str(record.msg)


@contextmanager
def hiding_torchao() -> Iterator[None]:
    """Have it seem not to be installed, unless `transformers` may have found it already."""
    with _hiding:
        if sys.modules.keys().isdisjoint(["torchao", "transformers"]):
            sys.modules["torchao"] = None  # type: ignore[assignment]
            _hiding.callback(sys.modules.pop, "torchao")
        yield


def reveal_torchao() -> None:
    """End the hiding, for FP8 or for code of the user's."""
    _hiding.close()
