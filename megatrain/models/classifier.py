"""A transformer that gives each sequence a class, from its last token."""

from torch import Tensor, nn

from megatrain.config.settings import ModelSettings
from megatrain.models.layers import Linear
from megatrain.models.transformer import Backbone, Transformer


class Classifier(Backbone):
    def __init__(self, settings: ModelSettings, labels: list[str]) -> None:
        super().__init__(settings)
        self.labels = labels
        self.score = Linear(settings.hidden_size, len(labels), bias=False)

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor | None = None,
        documents: Tensor | None = None,
        ends: Tensor | None = None,
    ) -> Tensor:
        """Logits for each row of tokens or, if several sequences share a row, for each flat index in `ends`."""
        x = self.hidden(tokens, positions, documents)
        return self.score(self.norm(x[:, -1] if ends is None else x.flatten(0, 1)[ends]))


def built_in_model(settings: ModelSettings, labels: list[str] | None) -> nn.Module:
    return Classifier(settings, labels) if labels else Transformer(settings)
