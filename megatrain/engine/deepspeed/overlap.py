"""Accumulates and reduces the gradients of ZeRO-1 in bf16, beside the last backward pass.

DeepSpeed would keep a bf16 gradient beside each fp32 one, and reduce a copy of them all once the passes had ended.
It divides each parameter group evenly among the replicas, so each group is made a bucket, and is reduce-scattered.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megatrain.config.zero_defaults import bucket_elements
from megatrain.engine.deepspeed import deepspeed
from megatrain.parallel.placement import Placement

_MOST_UNDER_WAY = 3  # each may have a copy, in gloo or in the type that is sent


@dataclass(frozen=True)
class _Bucket:
    parameters: Sequence[Tensor]
    gradients: Tensor  # theirs, in DeepSpeed's flat buffer
    own: Tensor  # this rank's partition of those
    group: Any


def as_buckets(groups: Sequence[dict[str, Any]], replicas: int) -> list[dict[str, Any]]:
    """Cut an optimizer's parameter groups into groups of a bucket each."""
    if replicas == 1:
        return list(groups)
    least = bucket_elements(replicas)
    buckets: list[dict[str, Any]] = []
    for group in groups:
        size = least
        for parameter in group["params"]:
            if size >= least:
                buckets.append(group | {"params": []})
                size = 0
            buckets[-1]["params"].append(parameter)
            size += parameter.numel()
    return buckets


class OverlappedReduction:
    """Every rank reduces the same buckets in the same order, from the last layers to the first."""

    def __init__(self, engine: Any, parameters: Iterable[Tensor], placement: Placement, overlaps: bool) -> None:
        """`parameters` are in the model's order. It `overlaps` only if a pass gives each a gradient at most once."""
        optimizer = engine.optimizer
        self.is_last_pass = False
        self.gradients: dict[Tensor, Tensor] = {}  # flat, in fp32
        for members, gradients in zip(optimizer.bf16_groups, optimizer.fp32_groups_gradients, strict=True):
            self.gradients |= dict(zip(members, gradients, strict=True))
        order = {parameter: index for index, parameter in enumerate(parameters)}
        buckets = map(
            _Bucket,
            optimizer.bf16_groups,
            optimizer.fp32_groups_gradients_flat,
            optimizer.fp32_groups_gradient_flat_partition,
            optimizer.real_dp_process_group,
        )
        self._buckets = sorted(buckets, key=lambda bucket: -order[bucket.parameters[0]])
        self._replicas = placement.mesh.replicas.size
        self._sent_type = engine.communication_data_type
        self._overlaps = overlaps
        self._tied = placement.stage.tied if placement.stage else None  # it waits for another stage's gradient
        self._complete: set[Tensor] = set()
        self._started = 0
        self._under_way: deque[tuple[_Bucket, Tensor, Any]] = deque()
        self.hooks = [parameter.register_post_accumulate_grad_hook(self._on_gradient) for parameter in self.gradients]

    def finish(self) -> None:
        """Reduce the remaining buckets, and wait for all. This rank's partition then holds the mean gradient."""
        while self._started < len(self._buckets):
            self._start_next()
        while self._under_way:
            self._end_oldest()
        self._started = 0
        self._complete.clear()
        if self._replicas > 1:  # experts too, since their gradients come from the tokens of all the replicas
            for bucket in self._buckets:
                bucket.own.mul_(1 / self._replicas)

    @torch.no_grad()
    def _on_gradient(self, parameter: Tensor) -> None:
        if parameter.grad is not None:
            self.gradients[parameter].view(parameter.shape).add_(parameter.grad.to_dense())
            parameter.grad = None
        if not (self._overlaps and self.is_last_pass) or parameter is self._tied:
            return
        self._complete.add(parameter)
        while self._started < len(self._buckets) and self._complete.issuperset(self._buckets[self._started].parameters):
            self._start_next()

    def _start_next(self) -> None:
        bucket = self._buckets[self._started]
        self._started += 1
        if (ranks := deepspeed.comm.get_world_size(bucket.group)) == 1:
            return
        if len(self._under_way) == _MOST_UNDER_WAY:
            self._end_oldest()
        sent = bucket.gradients.to(self._sent_type)
        own = sent.chunk(ranks)[deepspeed.comm.get_rank(bucket.group)]
        work = deepspeed.comm.reduce_scatter_tensor(own, sent, group=bucket.group, async_op=True)
        self._under_way.append((bucket, own, work))

    def _end_oldest(self) -> None:
        bucket, own, work = self._under_way.popleft()
        work.wait()
        if own.dtype != bucket.own.dtype:
            bucket.own.copy_(own)
