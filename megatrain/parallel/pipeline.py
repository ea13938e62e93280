"""Pipeline parallelism: each stage keeps some consecutive blocks.

Every stage is given the batch and runs the task on it, so a task knows nothing of stages. The modules that a stage
lacks are placeholders with no weights: the embedding's receives the previous stage's activations, and the output
layer's returns zeros. Outside the engine's passes, every stage is sent the last one's output, so a call of the model
works as it does on one rank.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from megatrain.config.settings import ModelSettings
from megatrain.distributed.ranks import Ranks
from megatrain.models.attention import Cache
from megatrain.models.layers import Replacement
from megatrain.models.transformer import Backbone, Embedding, Transformer, flops_per_token
from megatrain.parallel.mesh import spans


def layers_by_stage(settings: ModelSettings, stages: int, has_head: bool) -> list[range]:
    """Return each stage's layers, such that the busiest stage has the fewest FLOPs.

    Later stages get the layers that are left over, since they keep fewer activations.
    """
    count = settings.num_layers
    if stages == 1:
        return [range(count)]
    block = flops_per_token(replace(settings, vocab_size=0), settings.max_position_embeddings) / count
    head = 6 * settings.vocab_size * settings.hidden_size / block if has_head else 0  # in blocks

    def busiest(in_last: int) -> float:
        return max(in_last + head, math.ceil((count - in_last) / (stages - 1)))

    last = min(range(count - stages + 1, 0, -1), key=busiest)  # of equally good ones, the largest
    earlier = [range(count - last - span.stop, count - last - span.start) for span in spans(count - last, stages - 1)]
    return [*reversed(earlier), range(count - last, count)]


@dataclass
class Pass:
    """The tensors of one micro-batch that cross this stage's borders, one for each call of the model."""

    received: list[Tensor] = field(default_factory=list)
    outgoing: list[Tensor] = field(default_factory=list)
    returned: list[Tensor] = field(default_factory=list)  # the gradients of `outgoing`


class Stage:
    """This rank's stage: it sends and receives the activations and gradients that cross the stage's borders."""

    def __init__(self, model: Backbone, ranks: Ranks) -> None:
        """Replace the modules of `model` that belong to other stages with placeholders. The rest keep their names."""
        self.ranks = ranks
        self.waiting: Callable[[], AbstractContextManager[Any]] = nullcontext
        self._blocks = model.blocks
        self._width = model.settings.hidden_size
        self._pass: Pass | None = None
        self._shares_outputs = True
        self._is_last = ranks.rank == ranks.size - 1

        own = layers_by_stage(model.settings, ranks.size, isinstance(model, Transformer))[ranks.rank]
        for layer in set(range(len(model.blocks))) - set(own):
            model.blocks[layer] = _AbsentBlock()
        self.tied: Tensor | None = None  # the weight of which the first and the last stage each have a copy
        if isinstance(model, Transformer) and model.is_tied:
            model.is_tied = False
            self.tied = model.head.weight if ranks.is_first or self._is_last else None
        if not ranks.is_first:
            model.embedding = _ReceivingEmbedding(model.embedding, self)
        if not self._is_last:
            name = "head" if isinstance(model, Transformer) else "score"
            model.norm = nn.Identity()
            setattr(model, name, _AbsentOutput(len(model.get_parameter(f"{name}.weight"))))

    @contextmanager
    def running(self, training_pass: Pass | None) -> Iterator[None]:
        """Run a pass whose loss only the last stage needs. A training pass sends nothing until it is told to."""
        self._pass = training_pass
        self._shares_outputs = False
        try:
            yield
        finally:
            self._pass = None
            self._shares_outputs = True

    def objective(self, own: Tensor) -> Tensor:
        """Return the number to backpropagate for the running pass, once the next stage has sent its gradients."""
        assert self._pass is not None
        return own + _Returning.apply(self._pass.returned, *self._pass.outgoing) if self._pass.outgoing else own

    def send_activations(self, done: Pass) -> None:
        for x in done.outgoing:
            self._send(x, +1)

    def receive_gradients(self, done: Pass) -> None:
        done.returned += [self._fill(x.new_empty(x.shape), +1) for x in done.outgoing]

    def send_gradients(self, done: Pass) -> None:
        for x in done.received:
            self._send(torch.zeros_like(x) if x.grad is None else x.grad, -1)

    def receive_activations(self, tokens: Tensor) -> Tensor:
        x = self._fill(next(self._blocks.parameters()).new_empty(*tokens.shape, self._width), -1)
        if self._pass is not None:
            self._pass.received.append(x.requires_grad_())
        return x

    def pass_on(self, x: Tensor) -> Tensor:
        """Send the output of this stage's blocks to the next stage or, in a training pass, queue it for sending."""
        if self._is_last:
            return x
        if self._pass is None:
            self._send(x, +1)
        else:
            self._pass.outgoing.append(x)
        return x.detach()

    def share_output(self, output: Tensor) -> Tensor:
        """Return the last stage's output on every stage, unless the engine is running a pass."""
        if self._shares_outputs:
            output = output.detach().contiguous()
            dist.broadcast(output, group=self.ranks.group, group_src=self.ranks.size - 1)
        return output

    def _send(self, x: Tensor, step: int) -> None:
        with self.waiting():
            dist.send(x.detach().contiguous(), group=self.ranks.group, group_dst=self.ranks.rank + step)

    def _fill(self, x: Tensor, step: int) -> Tensor:
        with self.waiting():
            dist.recv(x, group=self.ranks.group, group_src=self.ranks.rank + step)
        return x


class _ReceivingEmbedding(Replacement, Embedding):
    """Returns the previous stage's activations. It keeps only the token table, if the output layer is tied to it."""

    def __init__(self, embedding: Embedding, stage: Stage) -> None:
        super().__init__(embedding)
        self._stage = stage
        for name, _ in list(self.named_children()):
            if name != "tokens" or stage.tied is None:
                setattr(self, name, None)

    def forward(self, tokens: Tensor, positions: Tensor, spans: Tensor | None) -> Tensor:
        return self._stage.receive_activations(tokens)


class _AbsentBlock(nn.Module):
    def forward(self, x: Tensor, rotation: Any, mask: Any, cache: Cache | None) -> Tensor:
        if cache is not None:  # which must still count the tokens
            nothing = x.new_empty(len(x), 0, x.shape[1], 0)
            cache.extend(nothing, nothing)
        return x


class _AbsentOutput(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self._width = width

    def forward(self, x: Tensor, labels: Tensor | None = None) -> Tensor:
        return x.new_zeros(*x.shape[:-1], self._width) if labels is None else x.new_zeros((), dtype=torch.float32)


class _Returning(torch.autograd.Function):
    """Returns a zero, whose backward pass gives its inputs the gradients that have meanwhile been put in a list."""

    @staticmethod
    def forward(ctx: Any, gradients: list[Tensor], *outgoing: Tensor) -> Tensor:
        ctx.gradients = gradients
        return outgoing[0].new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, unused: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.gradients
