"""A task made from a user's `forward_step(model, batch)`."""

from collections.abc import Callable, Sequence

from torch import Tensor, nn

from megatrain.contracts import Batch, Loss, Phase, Task

ForwardStep = Callable[[nn.Module, Batch], Tensor | Loss]


class ForwardStepTask(Task):
    def __init__(self, forward_step: ForwardStep) -> None:
        self._forward_step = forward_step

    def phases(self, model: nn.Module) -> Sequence[Phase]:
        return [Phase("model", model, None, lambda module, batch: {"lm": self._forward_step(module, batch)})]
