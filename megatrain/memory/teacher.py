"""What a teacher adds to a rank's memory and work."""

from dataclasses import dataclass

from torch import nn

from megatrain.config.model import ModelSettings
from megatrain.models.compile import blocks_of
from megatrain.models.transformer import flops_per_token

MOST_BYTES_HELD_WHOLE = 2**30  # gathering a smaller model's weights for each pass would cost more than it saves


@dataclass(frozen=True)
class TeacherSizes:
    parameters: int
    in_a_block: int  # of its largest block or table, which is what ranks that divide it gather at once
    width: int  # of its widest layer, apart from the logits
    flops_per_token: float  # of a forward pass
    can_be_divided: bool

    @classmethod
    def of(cls, model: nn.Module, shape: ModelSettings, length: int, can_be_divided: bool) -> "TeacherSizes":
        """Measure a model, which may be on the meta device. `shape` has its sizes, and `length` is a sample's."""
        parts = [sum(each.numel() for each in block.parameters()) for block in blocks_of(model)]
        inner = shape.features_in_feed_forward(bool(shape.expert_layers)) * (2 if shape.is_gated else 1)
        return cls(
            parameters=sum(each.numel() for each in model.parameters()),
            in_a_block=max([*parts, *(each.numel() for each in model.parameters())]),
            width=max(inner, shape.query_size + 2 * shape.key_size),
            flops_per_token=flops_per_token(shape, length) / 3,
            can_be_divided=can_be_divided,
        )

    def is_divided(self, element: int, replicas: int) -> bool:
        return self.can_be_divided and replicas > 1 and self.parameters * element > MOST_BYTES_HELD_WHOLE

    def weight_bytes(self, element: int, replicas: int) -> float:
        """Return what a rank holds of it, given the bytes of an `element`."""
        if not self.is_divided(element, replicas):
            return self.parameters * element
        return (self.parameters / replicas + self.in_a_block) * element

    def activation_bytes(self, element: int, tokens: float) -> float:
        """Return what its forward pass holds at once: it keeps nothing, so a layer's input and output."""
        return 2 * self.width * tokens * element
