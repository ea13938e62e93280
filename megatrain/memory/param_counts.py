"""Counts a model's parameters in the ways that its memory depends on."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor, nn

from megatrain.models.compile import blocks_of, hidden_matrices
from megatrain.models.experts import Mixture


@dataclass(frozen=True)
class ParamCounts:
    parameters: int
    trainable: int
    under_muon: int
    in_experts: int  # of those that train
    largest_tensor: int
    largest_block: int

    @property
    def moments(self) -> int:
        """Adam keeps two for each parameter, and Muon one."""
        return 2 * self.trainable - self.under_muon


def count_parameters(model: nn.Module, optimizer: str) -> ParamCounts:
    """The model may be on the meta device."""

    def count(tensors: Iterable[Tensor]) -> int:
        return sum(tensor.numel() for tensor in tensors)

    experts = (module.experts for module in model.modules() if isinstance(module, Mixture))
    return ParamCounts(
        in_experts=count(parameter for each in experts for parameter in each.parameters() if parameter.requires_grad),
        parameters=count(model.parameters()),
        trainable=count(parameter for parameter in model.parameters() if parameter.requires_grad),
        under_muon=count(map(model.get_parameter, hidden_matrices(model))) if optimizer == "muon" else 0,
        largest_tensor=max((parameter.numel() for parameter in model.parameters()), default=0),
        largest_block=max(count(block.parameters()) for block in blocks_of(model)),
    )
