"""Turns the whole model, on the meta device, into one rank's part, and records how that part lies in the whole."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn

from megatrain.contracts import WEIGHTS, Piece, TensorSource
from megatrain.distributed.ranks import Ranks
from megatrain.models.transformer import Backbone
from megatrain.parallel.collectives import all_reduced
from megatrain.parallel.cuts import Cut
from megatrain.parallel.experts import split_experts
from megatrain.parallel.mesh import Mesh
from megatrain.parallel.pipeline import Stage
from megatrain.parallel.sequence import split_positions
from megatrain.parallel.tensor import split_layers


@dataclass(frozen=True)
class Placement:
    """Parameters are given by name."""

    mesh: Mesh
    aliases: Mapping[str, str]  # the other stored names of the whole model's tied weights
    cuts: Mapping[str, Cut] = field(default_factory=dict)
    copies: frozenset[str] = frozenset()  # another tensor rank or stage has the same, and saves and measures it
    summands: frozenset[str] = frozenset()  # their gradients are to be added up over the tensor ranks
    experts: frozenset[str] = frozenset()  # under expert parallelism
    stage: Stage | None = None

    def holders(self, parameter: str) -> Ranks:
        """The ranks that have the same part of it."""
        return self.mesh.expert_replicas if parameter in self.experts else self.mesh.replicas

    def pieces(self, parameter: str, own: Piece) -> Iterator[Piece]:
        """A piece of this rank's part of a parameter or its moments, as pieces of the whole."""
        if cut := self.cuts.get(parameter):
            yield from cut.pieces(own.name, own.start, own.values)
        else:
            yield own

    def read(self, parameter: str, source: TensorSource, name: str, start: int, stop: int) -> Tensor:
        cut = self.cuts.get(parameter)
        return cut.read(source, name, start, stop) if cut else source.read(name, start, stop)


def place(model: nn.Module, mesh: Mesh) -> Placement:
    """A model that is not split may be any, anywhere."""
    first_names = {tensor: name for name, tensor in model.named_parameters()}
    all_names = model.named_parameters(remove_duplicate=False)
    aliases = {WEIGHTS + name: WEIGHTS + first_names[each] for name, each in all_names if name != first_names[each]}
    if not mesh.is_split:
        return Placement(mesh, aliases)

    assert isinstance(model, Backbone)
    experts = split_experts(model, mesh.expert) if mesh.expert.size > 1 else set()
    cuts, summands = split_layers(model, mesh.tensor) if mesh.tensor.size > 1 else ({}, set())
    stage = Stage(model, mesh.pipeline) if mesh.pipeline.size > 1 else None
    if mesh.sequence.size > 1:
        split_positions(model, mesh.sequence)
    for parameter, cut in cuts.items():
        parameter.data = parameter.new_empty(cut.shape)

    kept = dict(model.named_parameters())
    copies: set[Tensor | None] = set() if mesh.tensor.is_first else {each for each in kept.values() if each not in cuts}
    copies |= {stage.tied} if stage and mesh.is_last_stage else set()

    def names(parameters: set) -> frozenset[str]:
        return frozenset(name for name, parameter in kept.items() if parameter in parameters)

    own_cuts = {name: cuts[parameter] for name, parameter in kept.items() if parameter in cuts}
    return Placement(mesh, aliases, own_cuts, names(copies), names(summands), names(experts), stage)


def allocate(
    model: nn.Module, placement: Placement, dtype: torch.dtype, then: Callable[[nn.Parameter], object]
) -> None:
    """Give each parameter memory with no values. `then` may shard it before the next is made."""
    mesh = placement.mesh
    for name, parameter in model.named_parameters():
        real = torch.empty(parameter.shape, dtype=dtype, device=mesh.world.device)
        torch.utils.swap_tensors(parameter, nn.Parameter(real, parameter.requires_grad))
        if name in placement.summands and parameter.requires_grad:
            parameter.register_hook(partial(all_reduced, ranks=mesh.tensor))
        then(parameter)
