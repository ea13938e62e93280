"""Turns the whole model, on the meta device, into one rank's part, and records how that part lies in the whole."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from megatrain.contracts import WEIGHTS, MicroBatch, Piece, TensorSource
from megatrain.distributed.ranks import Ranks
from megatrain.models.backbone import Backbone
from megatrain.parallel.collectives import all_reduced
from megatrain.parallel.context import divide_samples
from megatrain.parallel.cuts import Cut
from megatrain.parallel.experts import split_experts
from megatrain.parallel.mesh import Mesh
from megatrain.parallel.pipeline import Stage
from megatrain.parallel.sequence import divide_tokens
from megatrain.parallel.split_model import SplitClassifier, SplitTransformer
from megatrain.parallel.tensor import split_layers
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
    if mesh.is_sequence_parallel:
        summands |= divide_tokens(model, mesh.tensor)
    stage = Stage(model, mesh) if mesh.pipeline.size > 1 else None
    if mesh.context.size > 1:
        divide_samples(model, mesh)
    kind = {"head": SplitTransformer, "score": SplitClassifier}[model.output_layer]
    model = kind(model, mesh, stage)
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
