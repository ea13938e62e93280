"""How a clip becomes a sequence: its labels, its lyrics, a start, its codes and an end."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from megatrain.data.text.packing import NO_LABEL
from megatrain.errors import InputError, suggestion


@dataclass(frozen=True)
class Layout:
    """The ids are the codes, the end, the start, the labels and the characters, in that order."""

    codes: int
    labels: Sequence[str]
    characters: str
    lyrics_length: int
    ratio: int  # codes of this level for each of the one above; 0 at the top

    @property
    def end(self) -> int:
        return self.codes

    @property
    def size(self) -> int:
        return self.codes + 2 + len(self.labels) + len(self.characters)

    @property
    def hint_size(self) -> int:
        return 1 + 3 * self.codes + self.ratio

    def prefix(self, labels: Sequence[str], lyrics: str) -> tuple[Tensor, Tensor]:
        """The tokens before the codes, and what each but the last is to predict among the characters."""
        if unknown := [label for label in labels if label not in self.labels]:
            hint = suggestion(unknown[0], self.labels) or f"; it has {', '.join(self.labels[:20]) or 'none'}"
            raise InputError(f"the prior has no label {unknown[0]}{hint}")
        known = [each for each in lyrics.lower() if each in self.characters]
        letters = [self.characters.index(each) for each in known[: self.lyrics_length]]
        named = [self.end + 2 + self.labels.index(label) for label in labels]
        tokens = [self.end, *named, *(self.size - len(self.characters) + each for each in letters), self.end + 1]
        return torch.tensor(tokens), torch.tensor([NO_LABEL] * len(named) + letters + [NO_LABEL])

    def hints(self, above: Tensor | None, count: int) -> Tensor:
        """For each of `count` codes (count, 4): the code above it with its two neighbours, and its place under it."""
        if above is None:
            return torch.zeros(count, 4, dtype=torch.int64)
        places, above = torch.arange(count), F.pad(above.cpu() + 1, (1, 2))
        near = (above[places // self.ratio + shift] for shift in range(3))
        near_ids = [(each + self.codes * table).where(each > 0, 0) for table, each in enumerate(near)]
        return torch.stack([*near_ids, 1 + 3 * self.codes + places % self.ratio], dim=1)

    def example(
        self, labels: Sequence[str], lyrics: str, codes: Tensor, above: Tensor | None, ends: bool
    ) -> dict[str, Tensor]:
        tokens, letters = self.prefix(labels, lyrics)
        targets = F.pad(codes, (0, 1), value=self.end if ends else NO_LABEL)
        return {
            "tokens": torch.cat([tokens, codes]),
            "hints": F.pad(self.hints(above, len(targets)), (0, 0, len(letters), 0)),
            "codes": F.pad(targets, (len(letters), 0), value=NO_LABEL),
            "lyrics": F.pad(letters, (0, len(targets)), value=NO_LABEL),
        }
