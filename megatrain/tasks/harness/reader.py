"""`Reader`: what the harness needs to know of the model that takes its benchmarks."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from megatrain.data.tokenizers.kinds import Tokenizer


@dataclass(frozen=True)
class Reader:
    tokenizer: Tokenizer | None
    length: int  # its context
    batch_size: int
    generation: Mapping[str, Any]  # its own settings for generating, which a task's override
