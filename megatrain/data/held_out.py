"""A set that is scored, and not trained on."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from megatrain.data.batches import BatchSharder, EvaluationBatches
from megatrain.data.samples import Examples, InOrder, check_dataset
from megatrain.data.schedule import Blend
from megatrain.data.streams import Stream, StreamEvaluation, is_stream


@dataclass(frozen=True)
class HeldOut:
    """Either a whole set, which the task scores in order, or the `most` first samples of one, which give its loss."""

    data: Any  # a dataset or a stream, as the user's code gets it
    source: Blend | Stream
    most: int | None = None
    fingerprint: str | None = None  # of its content, if it comes from a file and is whole
    apart: Mapping[str, "HeldOut"] = field(default_factory=dict)  # corpora that have left its blend, by name

    @classmethod
    def of(cls, data: Any, name: str, most: int | None = None, fingerprint: str | None = None) -> "HeldOut":
        """Hold out a dataset or a stream. `name` is for errors. A part of a dataset is drawn from its shuffle."""
        if is_stream(data):
            (stream := Stream(data, name)).check_repeats()
            return cls(data, stream, most)
        check_dataset(data, name)
        return cls(data, Blend([InOrder(data) if most is None else Examples(data, 0)], [1]), most, fingerprint)

    @classmethod
    def first_of(cls, blend: Blend, most: int) -> "HeldOut":
        return cls(_Drawn(blend, most), blend, most)

    @property
    def is_whole(self) -> bool:
        return self.most is None

    def batches(self, sharder: BatchSharder) -> EvaluationBatches | StreamEvaluation:
        if isinstance(self.source, Stream):
            return StreamEvaluation(self.source, sharder, self.most)
        return EvaluationBatches(self.source, sharder, self.most or len(self.data))


class _Drawn:
    """The first samples of a blend, as a dataset."""

    def __init__(self, blend: Blend, most: int) -> None:
        self._blend = blend
        self._draws = blend.draw_once(most)

    def __len__(self) -> int:
        return len(self._draws)

    def __getitem__(self, index: int) -> Any:
        return self._blend.load([self._draws[index]])[0]
