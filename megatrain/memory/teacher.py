"""What a teacher adds to a rank's memory and work."""

from dataclasses import dataclass

MOST_BYTES_HELD_WHOLE = 2**30  # gathering a smaller model's weights for each pass would cost more than it saves


@dataclass(frozen=True)
class TeacherSizes:
    parameters: int
    in_a_block: int  # of its largest block or table, which is what ranks that divide it gather at once
    width: int  # of its widest layer, apart from the logits
    flops_per_token: float  # of a forward pass
    can_be_divided: bool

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
