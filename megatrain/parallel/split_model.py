"""One rank's part of the built-in model: what the splits do before the first block and after the last.

It is called as the whole model is, and returns the same.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor

from megatrain.models.attention import Cache
from megatrain.models.backbone import Backbone, Block, Scope
from megatrain.models.layers import Replacement
from megatrain.models.token_losses import TokenLosses
from megatrain.models.transformer import Classifier, Labels, Transformer
from megatrain.parallel.context import all_positions, joined_loss, own_labels, own_picks, padded
from megatrain.parallel.mesh import Mesh, own_noise
from megatrain.parallel.pipeline import Stage
from megatrain.parallel.sequence import all_tokens, own_shape, own_tokens
from megatrain.parallel.tensor import has_dropout


class SplitModel(Replacement, Backbone):
    def __init__(self, model: Backbone, mesh: Mesh, stage: Stage | None) -> None:
        super().__init__(model)
        self._mesh = mesh
        self._stage = stage
        self._is_random = model.settings.has_dropout or model.substitutes.is_random
        blocks = [block for block in model.blocks if isinstance(block, Block)]
        self._has_random_blocks = self._is_random or any(
            has_dropout(block.attention, block.feed_forward) for block in blocks
        )

    def hidden(
        self,
        tokens: Tensor,
        positions: Tensor | None,
        documents: Tensor | None,
        caches: Sequence[Cache] | None = None,
        spans: Tensor | None = None,
    ) -> Tensor:
        if self._mesh.context.size == 1 or caches:
            with self._own_dropout(tokens.device, is_divided=False):
                return super().hidden(tokens, positions, documents, caches, spans)
        x = self._own_hidden(tokens, positions, documents, spans)
        if not self._has_output:
            return _stand_in(x, tokens.shape)
        return all_positions(x, tokens.shape[1], self._mesh.context)

    def embed(self, tokens: Tensor, positions: Tensor, spans: Tensor | None) -> Tensor:
        mesh = self._mesh
        if self._stage and self._stage.number:
            shape = own_shape(tokens.shape, mesh.tensor) if mesh.is_sequence_parallel else tokens.shape
            return self._stage.room_for_activations(shape)
        x = self.embedding(tokens, positions, spans)
        return own_tokens(x, mesh.tensor, sums=False) if mesh.is_sequence_parallel else x

    def run_blocks(self, x: Tensor, scopes: Sequence[Scope], caches: Sequence[Cache] | None) -> Tensor:
        run = self._stage.run_blocks if self._stage else super().run_blocks
        if not self._mesh.is_sequence_parallel:
            return run(x, scopes, caches)
        ranks, shape = self._mesh.tensor, scopes[0].shape
        with (
            own_noise(f"tensor {ranks.rank}", x.device) if self.training and self._has_random_blocks else nullcontext()
        ):
            x = run(x, scopes, caches)
        return all_tokens(x, shape, ranks, sums_gradient=False) if self._has_output else _stand_in(x, shape)

    @property
    def _has_output(self) -> bool:
        return self._stage is None or self._stage.has_output

    def _shared(self, output: Tensor) -> Tensor:
        return self._stage.share_output(output) if self._stage else output

    def _own_hidden(
        self, tokens: Tensor, positions: Tensor | None, documents: Tensor | None, spans: Tensor | None
    ) -> Tensor:
        """Return the last block's output at this context rank's positions."""
        if positions is None:
            positions = torch.arange(tokens.shape[1], device=tokens.device)[None]
        if spans is None and self.settings.block_lm:
            spans = torch.zeros_like(tokens)
        documents = None if documents is None else padded(documents, self.share)
        spans = None if spans is None else padded(spans, self.share, value=1)
        with self._own_dropout(tokens.device, is_divided=True):
            return super().hidden(padded(tokens, self.share), padded(positions, self.share), documents, None, spans)

    def _own_dropout(self, device: torch.device, is_divided: bool) -> AbstractContextManager[Any]:
        """Draw other masks than the other stages do and, if the sample is divided, than the other context ranks."""
        noise = ExitStack()
        if self.training and self._is_random and is_divided:
            noise.enter_context(own_noise(f"sequence {self.share.part}", device))
        if self.training and self._is_random and self._stage:
            noise.enter_context(own_noise(f"stage {self._stage.number}", device))
        return noise


class SplitTransformer(SplitModel, Transformer):
    def forward(
        self,
        tokens: Tensor,
        labels: Labels = None,
        positions: Tensor | None = None,
        documents: Tensor | None = None,
        caches: Sequence[Cache] | None = None,
        spans: Tensor | None = None,
        picks: Tensor | None = None,
    ) -> Tensor:
        """Context ranks each score their share of the labels. For logits or another criterion, each has all rows."""
        ranks = self._mesh.context
        is_by_rows = isinstance(labels, Tensor) or (isinstance(labels, TokenLosses) and picks is not None)
        if ranks.size == 1 or caches or not is_by_rows or not self._has_output:
            return self._shared(super().forward(tokens, labels, positions, documents, caches, spans, picks))
        assert isinstance(labels, Tensor | TokenLosses)
        x = self._own_hidden(tokens, positions, documents, spans)
        if picks is not None:
            x = own_picks(x, picks, tokens.shape[1], ranks)
        ids = labels if isinstance(labels, Tensor) else labels.labels
        ids = own_labels(ids, tokens.shape, self.share, ranks, are_picked=picks is not None)
        own = self.head(self.norm(x), ids if isinstance(labels, Tensor) else TokenLosses(ids))
        return self._shared(joined_loss(own, labels, ranks))

    def predict(self, x: Tensor, labels: Labels) -> Tensor:
        return self._stage.absent_output(x, labels) if self._stage and not self._has_output else self.head(x, labels)


class SplitClassifier(SplitModel, Classifier):
    """One rank's part of a classifier. Every context rank scores all the sequences."""

    def forward(self, *inputs: Any, **keywords: Any) -> Tensor:
        return self._shared(super().forward(*inputs, **keywords))

    def predict(self, x: Tensor) -> Tensor:
        return self._stage.absent_output(x) if self._stage and not self._has_output else self.score(x)


def _stand_in(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Return zeros (B, S, W) in no memory, for a stage that has no output to gather."""
    return x.new_zeros(()).expand(*shape, x.shape[-1])
