"""Sums an iteration's gradients exactly, over its passes and the ranks."""

import math
from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Mapping
from itertools import chain

import torch
import torch.distributed as dist
from torch import Tensor

from megatrain.engine.bitwise.buckets import Bucket, Sending, width_of
from megatrain.engine.bitwise.grids import Grids
from megatrain.memory.model_sizes import BITWISE_BUCKET_BYTES
from megatrain.parallel.placement import Placement

_MOST_UNDER_WAY = 2


class GradientSums:
    """Sums gradients exactly. Every rank sends the same buckets in the same order, from the last layers on.

    The `narrow` parameters are summed in 32 bits, and the others in 64: an embedding's rare rows have gradients a
    million times smaller than its common ones, and Adam gives them steps of the same size.
    """

    def __init__(
        self, names: Mapping[Tensor, str], narrow: Collection[Tensor], placement: Placement, stage: int, overlaps: bool
    ) -> None:
        """`names` are in the model's order. It `overlaps` only if a pass gives each a gradient at most once."""
        mesh = placement.mesh
        self.grids = Grids()
        self.buckets = list(_buckets(names, narrow, placement, stage))
        self.bucket_of = {parameter: bucket for bucket in self.buckets for parameter in bucket.parameters}
        self.scales: dict[Tensor, float] = {}
        self._names = names
        self._placement = placement
        self._overlaps = overlaps
        self._sends_each_pass = any(bucket.is_sent_each_pass for bucket in self.buckets)
        self._tied = placement.stage.tied if placement.stage else None  # it waits for another stage's gradient
        in_the_stage = sorted(set(chain(*mesh.expert.gather(list(names.values())))))
        self.all_names = sorted(set(chain(*mesh.pipeline.gather(in_the_stage))))
        self._places = {name: place for place, name in enumerate(self.all_names)}
        self._peaks, self._peaks_of_the_pass = torch.zeros(2, len(self.all_names), device=mesh.world.device)
        self._complete: set[Tensor] = set()
        self._started = 0
        self._under_way: deque[Sending] = deque()
        self._is_last_pass = self._is_filler = False

    def begin(self, summands: int) -> None:
        """Start the sums of at most so many gradients for each parameter."""
        self._peaks.zero_()
        for bucket in self.buckets:
            bucket.clear()
            for parameter in bucket.parameters:
                self.scales[parameter] = self.grids.scale(self._names[parameter], bucket.dtype, summands)

    def begin_pass(self, is_last: bool, is_filler: bool) -> None:
        self._is_last_pass, self._is_filler = is_last, is_filler

    @torch.no_grad()
    def take(self, parameter: Tensor) -> bool:
        """Move a parameter's new gradient into the sums. Return whether it counts, which a filler batch's does not."""
        gradient, parameter.grad = parameter.grad, None
        name, bucket = self._names[parameter], self.bucket_of[parameter]
        counts = not self._is_filler or name in self._placement.experts  # which also serve the other ranks' tokens
        if gradient is not None and counts:
            self._peaks_of_the_pass[self._places[name]] += bucket.add(parameter, gradient, self.scales[parameter])
        if self._sends_each_pass or (self._overlaps and self._is_last_pass and parameter is not self._tied):
            self._complete.add(parameter)
            while self._started < len(self.buckets) and self._complete >= {*self.buckets[self._started].parameters}:
                self._send_next()
        return counts

    def end_pass(self) -> None:
        torch.maximum(self._peaks, self._peaks_of_the_pass, out=self._peaks)
        self._peaks_of_the_pass.zero_()
        if self._sends_each_pass and not self._is_last_pass:
            self._send_the_rest()

    def finish(self) -> dict[str, float]:
        """Complete the sums, and return each tensor's peak over all passes and ranks. That of NaN is infinite."""
        if (stage := self._placement.stage) and self._tied in self.bucket_of:
            stage.collect_tied_gradient(self.bucket_of[self._tied].table())
        self._send_the_rest()
        world = self._placement.mesh.world
        has_unsent = self._peaks.new_full((1,), any(bucket.has_unsent for bucket in self.buckets))
        greatest = torch.cat([has_unsent, self._peaks.nan_to_num(math.inf, math.inf)])
        with world.waiting[-1]():
            if world.size > 1:
                dist.all_reduce(greatest, dist.ReduceOp.MAX, world.control_group)
            any_has_unsent, *peaks = greatest.tolist()
        if any_has_unsent:  # a parameter's second gradient in the last pass came after its bucket had gone
            self._send_the_rest()
        return dict(zip(self.all_names, peaks, strict=True))

    def _send_next(self) -> None:
        bucket = self.buckets[self._started]
        self._started += 1
        if bucket.ranks.size == 1:
            return
        if len(self._under_way) == _MOST_UNDER_WAY:
            self._under_way.popleft().finish()
        self._under_way.append(bucket.send())

    def _send_the_rest(self) -> None:
        while self._started < len(self.buckets):
            self._send_next()
        while self._under_way:
            self._under_way.popleft().finish()
        self._started = 0
        self._complete.clear()


def _buckets(
    names: Mapping[Tensor, str], narrow: Collection[Tensor], placement: Placement, stage: int
) -> Iterator[Bucket]:
    """Yield the buckets in the order in which a backward pass fills them."""
    tied = placement.stage.tied if placement.stage else None
    filling: defaultdict[tuple[torch.dtype, bool], list[Tensor]] = defaultdict(list)

    def bucket_of(members: list[Tensor], dtype: torch.dtype) -> Bucket:
        return Bucket(members, dtype, placement.holders(names[members[0]]), stage)

    for parameter in reversed(list(names)):
        dtype = torch.int32 if parameter in narrow else torch.int64
        if parameter is tied or _bytes_of([parameter], dtype) >= BITWISE_BUCKET_BYTES:
            yield bucket_of([parameter], dtype)
            continue
        kind = (dtype, names[parameter] in placement.experts)
        filling[kind].append(parameter)
        if _bytes_of(filling[kind], dtype) >= BITWISE_BUCKET_BYTES:
            yield bucket_of(filling.pop(kind), dtype)
    yield from (bucket_of(members, dtype) for (dtype, _), members in filling.items())


def _bytes_of(parameters: list[Tensor], dtype: torch.dtype) -> int:
    return dtype.itemsize * sum(width_of(parameter, 1) for parameter in parameters)
