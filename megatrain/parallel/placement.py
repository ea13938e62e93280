"""Turns the whole model, on the meta device, into one rank's part, and records how that part lies in the whole."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from megatrain.contracts import WEIGHTS, MicroBatch, Piece, TensorSource
from megatrain.distributed.ranks import Ranks
from megatrain.models.attention import Cache
from megatrain.models.backbone import Backbone, Scope
from megatrain.models.layers import Replacement
from megatrain.models.transformer import Classifier, Labels, Transformer
from megatrain.parallel.experts import split_experts
from megatrain.parallel.mesh import Mesh, all_reduced, own_noise
from megatrain.parallel.pipeline import Stage
from megatrain.parallel.sequence import gather_positions, own_positions, padded, split_attention, split_loss
from megatrain.parallel.tensor import Cut, split_layers
from megatrain.utils import torch_private


@dataclass(frozen=True)
class Placement:
    """Where this rank's parameters lie in the whole model. They are given by name."""

    mesh: Mesh
    aliases: Mapping[str, str]  # the other stored names of the whole model's tied weights
    cuts: Mapping[str, Cut] = field(default_factory=dict)
    copies: frozenset[str] = frozenset()  # another tensor rank or stage has the same, and saves and measures it
    summands: frozenset[str] = frozenset()  # their gradients are to be added up over the tensor ranks
    experts: frozenset[str] = frozenset()  # under expert parallelism
    stage: Stage | None = None

    def holders(self, parameter: str) -> Ranks:
        """Return the ranks that hold the same part of a parameter."""
        return self.mesh.expert_replicas if parameter in self.experts else self.mesh.replicas

    def pieces(self, parameter: str, own: Piece) -> Iterator[Piece]:
        """Yield a piece of this rank's part of a parameter, or of its moments, as pieces of the whole tensor."""
        if cut := self.cuts.get(parameter):
            yield from cut.pieces(own.name, own.start, own.values)
        else:
            yield own

    def read(self, parameter: str, source: TensorSource, name: str, start: int, stop: int) -> Tensor:
        cut = self.cuts.get(parameter)
        return cut.read(source, name, start, stop) if cut else source.read(name, start, stop)

    def forward_each(self, micro_batches: Iterable[MicroBatch], forward: Callable[[MicroBatch], None]) -> None:
        """Run a pass with no gradients on each batch, through the pipeline if there is one."""
        if self.stage:
            self.stage.evaluate(micro_batches, forward)
        else:
            for batch in micro_batches:
                forward(batch)


class SplitModel(Replacement, Backbone):
    """One rank's part of the built-in model. It adds what the sequence ranks and the stages do around the blocks."""

    def __init__(self, model: Backbone, sequence: Ranks, stage: Stage | None) -> None:
        super().__init__(model)
        self._sequence = sequence
        self._stage = stage

    def forward(self, *inputs: Any, **keywords: Any) -> Tensor:
        output = super().forward(*inputs, **keywords)
        return self._stage.share_output(output) if self._stage else output

    def hidden(
        self,
        tokens: Tensor,
        positions: Tensor | None,
        documents: Tensor | None,
        caches: Sequence[Cache] | None = None,
        spans: Tensor | None = None,
    ) -> Tensor:
        ranks = self._sequence
        if ranks.size == 1 or caches:
            return self._run_stage(tokens, positions, documents, caches, spans)
        length = tokens.shape[1]
        if positions is None:
            positions = torch.arange(length, device=tokens.device)[None]
        if spans is None and self.settings.block_lm:
            spans = torch.zeros_like(tokens)
        inputs: list[Any] = [padded(values, ranks) for values in (tokens, positions, documents)]
        with self._own_dropout(f"sequence {ranks.rank}", tokens.device):
            x = self._run_stage(*inputs, None, padded(spans, ranks, value=1))
        return gather_positions(x, ranks)[:, :length]

    def embed(self, tokens: Tensor, positions: Tensor, spans: Tensor | None, is_cached: bool) -> Tensor:
        if self._stage and self._stage.number:
            return self._stage.room_for_activations(tokens)
        if self._sequence.size == 1 or is_cached:
            return self.embedding(tokens, positions, spans)
        return self.embedding(*(own_positions(values, self._sequence) for values in (tokens, positions, spans)))

    def run_blocks(self, x: Tensor, scopes: Sequence[Scope], caches: Sequence[Cache] | None) -> Tensor:
        run = self._stage.run_blocks if self._stage else super().run_blocks
        return run(x, scopes, caches)

    def _run_stage(self, *inputs: Any) -> Tensor:
        if self._stage is None:
            return super().hidden(*inputs)
        with self._own_dropout(f"stage {self._stage.number}", inputs[0].device):
            return super().hidden(*inputs)

    def _own_dropout(self, label: str, device: torch.device) -> AbstractContextManager[None]:
        is_random = self.settings.has_dropout or self.substitutes.is_random
        return own_noise(label, device) if self.training and is_random else nullcontext()


class SplitTransformer(SplitModel, Transformer):
    def predict(self, x: Tensor, labels: Labels) -> Tensor:
        if self._stage and not self._stage.has_output:
            return self._stage.absent_output(x, labels)
        if self._sequence.size == 1 or not isinstance(labels, Tensor):  # every sequence rank gives a criterion all rows
            return self.head(x, labels)
        return split_loss(self.head, x, labels, self._sequence)


class SplitClassifier(SplitModel, Classifier):
    """One rank's part of a classifier. Every sequence rank scores all the sequences."""

    def predict(self, x: Tensor) -> Tensor:
        return self._stage.absent_output(x) if self._stage and not self._stage.has_output else self.score(x)


def place(model: nn.Module, mesh: Mesh) -> tuple[nn.Module, Placement]:
    """Return this rank's part of the model, and where it lies in the whole.

    Only the built-in model on the meta device can be split, and the result then takes its place. On a mesh that
    splits nothing, any model is returned as it is.
    """
    first_names = {tensor: name for name, tensor in model.named_parameters()}
    all_names = model.named_parameters(remove_duplicate=False)
    aliases = {WEIGHTS + name: WEIGHTS + first_names[each] for name, each in all_names if name != first_names[each]}
    if not mesh.is_split:
        return model, Placement(mesh, aliases)

    model = cast(Backbone, model)
    experts = split_experts(model, mesh.expert) if mesh.expert.size > 1 else set()
    cuts, summands = split_layers(model, mesh.tensor) if mesh.tensor.size > 1 else ({}, set())
    stage = Stage(model, mesh) if mesh.pipeline.size > 1 else None
    if mesh.sequence.size > 1:
        split_attention(model, mesh.sequence)
    kind = {"head": SplitTransformer, "score": SplitClassifier}[model.output_layer]
    model = kind(model, mesh.sequence, stage)
    for parameter, cut in cuts.items():
        parameter.data = parameter.new_empty(cut.shape)

    kept = dict(model.named_parameters())
    copies: set[Tensor | None] = set() if mesh.tensor.is_first else {each for each in kept.values() if each not in cuts}
    if stage and mesh.is_last_stage:
        copies.add(stage.tied)

    def names(parameters: set) -> frozenset[str]:
        return frozenset(name for name, parameter in kept.items() if parameter in parameters)

    own_cuts = {name: cuts[parameter] for name, parameter in kept.items() if parameter in cuts}
    return model, Placement(mesh, aliases, own_cuts, names(copies), names(summands), names(experts), stage)


def allocate(
    model: nn.Module, placement: Placement, dtype: torch.dtype, then: Callable[[nn.Parameter], object]
) -> None:
    """Give each tensor uninitialised memory. `then` may shard a parameter before the next is allocated."""
    mesh = placement.mesh
    torch_private.drop_weak_references(model)
    for name, parameter in model.named_parameters():
        real = torch.empty(parameter.shape, dtype=dtype, device=mesh.world.device)
        torch.utils.swap_tensors(parameter, nn.Parameter(real, parameter.requires_grad))
        if name in placement.summands and parameter.requires_grad:
            parameter.register_hook(partial(_summed_in_fp32, ranks=mesh.tensor))
        then(parameter)
    for buffer in model.buffers():
        torch.utils.swap_tensors(buffer, torch.empty_like(buffer, device=mesh.world.device))


def _summed_in_fp32(gradient: Tensor, ranks: Ranks) -> Tensor:
    """Add up the tensor ranks' parts of a pass's gradient. Only the whole is rounded, as it is on one rank."""
    return all_reduced(gradient.float(), ranks).to(gradient.dtype)
