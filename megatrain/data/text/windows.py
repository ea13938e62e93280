"""A window that slides over a text, so that each token after the first is scored once."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from megatrain.data.collate import Tokens
from megatrain.data.tables.framing import Frame


class Windows(Sequence[Tokens]):
    """A token is scored in the first window that holds it, which is where it has the most context."""

    def __init__(self, tokens: np.ndarray, frame: Frame, stride: int) -> None:
        self._tokens, self._frame, self._stride = tokens, frame, stride
        self._width = max(frame.length, stride + 1)  # windows that do not overlap still share a token

    def __len__(self) -> int:
        return 1 + max(0, -(-(len(self._tokens) - self._width) // self._stride))

    def __getitem__(self, index: Any) -> Any:
        start = range(len(self))[index] * self._stride
        window, known = self._tokens[start : start + self._width].tolist(), self._width - self._stride if start else 1
        if self._frame.prepend_bos:  # in a later window, it takes the place of a token that is only context
            window[: len(self._frame.tokenizer.opening)] = self._frame.tokenizer.opening
        return self._frame.filler(window[:known], window[known:])
