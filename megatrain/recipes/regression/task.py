"""The regression's network, its loss and its data."""

import hashlib
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import nn
from torch.utils.data import TensorDataset

from megatrain.contracts import Batch, Metric, Phase, Task, Term
from megatrain.data.tables.cells import read_numbers
from megatrain.recipes.parts import RecipeParts, shuffled_splits
from megatrain.recipes.regression.config import RegressionSettings


class Regressor(nn.Sequential):
    """An MLP on standardised columns. They are standardised in fp64, so that no column loses its digits."""

    def __init__(self, settings: RegressionSettings, facts: Mapping[str, Any]) -> None:
        widths = [len(facts["columns"]) - 1, *[settings.hidden_size] * settings.hidden_layers, 1]
        super().__init__(*[module for pair in pairwise(widths) for module in (nn.Linear(*pair), nn.SiLU())][:-1])
        self.mean, self.deviation = np.array(facts["mean"]), np.array(facts["deviation"])

    def predict(self, rows: ArrayLike) -> np.ndarray:
        """Predict the target for rows of features, both in the table's own units."""
        standard = torch.from_numpy((np.asarray(rows) - self.mean[:-1]) / self.deviation[:-1]).float()
        answers = self(standard.to(next(self.parameters()).device)).detach()[..., 0].cpu().double().numpy()
        return answers * self.deviation[-1] + self.mean[-1]


class Regression(Task):
    def __init__(self, columns: Sequence[str], is_linear: bool) -> None:
        self._columns, self._is_linear = columns, is_linear

    def phases(self, model: nn.Module) -> Sequence[Phase]:
        return [Phase("model", model, None, self.losses)]

    def losses(self, model: nn.Module, batch: Batch) -> Mapping[str, Term]:
        """Return the squared error as a share of the target's variance, so that one learning rate suits any units."""
        assert isinstance(model, Regressor)
        features, targets = batch
        errors = model(features)[:, 0].float() - targets
        unit = float(model.deviation[-1])
        return {
            "error": errors.square().mean(),
            "mse": Metric(errors.square().sum() * unit**2, len(errors)),
            "mae": Metric(errors.abs().sum() * unit, len(errors)),
        }

    def samples(self, model: nn.Module, context: Any) -> Mapping[str, str]:
        """Return a linear model's coefficients, computed from its predictions around the mean."""
        assert isinstance(model, Regressor)
        if not self._is_linear:
            return {}
        mean, deviation = model.mean[:-1], model.deviation[:-1]
        answers = model.predict(np.vstack([mean, mean + np.diag(deviation)]))
        slopes = (answers[1:] - answers[0]) / deviation
        lines = zip([*self._columns[:-1], "(intercept)"], [*slopes, answers[0] - slopes @ mean], strict=True)
        return {"coefficients": "\n".join(f"{number:14.7g}  {name}" for name, number in lines)}


def prepare(settings: RegressionSettings, path: str, split: str) -> RecipeParts:
    columns, numbers = read_numbers(path, settings.header, settings.feature_columns, settings.label_column)
    splits = shuffled_splits(len(numbers), split, path)
    mean = numbers[splits[0]].mean(0)
    deviation = numbers[splits[0]].std(0)
    deviation[deviation == 0] = 1
    rows = torch.from_numpy((numbers - mean) / deviation).float()
    facts = {"columns": columns, "mean": mean.tolist(), "deviation": deviation.tolist()}
    return RecipeParts(
        model=partial(restore, settings, facts),
        task=Regression(columns, is_linear=not settings.hidden_layers),
        examples=TensorDataset(rows[:, :-1], rows[:, -1]),
        splits=splits,
        fingerprint=hashlib.sha256(numbers.tobytes() + split.encode()).hexdigest(),
        facts=facts,
        notices=(f"{path}: {len(rows):,} rows; predicting {columns[-1]} from {', '.join(columns[:-1]):.200}",),
    )


restore = Regressor
