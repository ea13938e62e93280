"""The flags and presets of `megatrain recipe regression`."""

from dataclasses import dataclass

from megatrain.config.options import option
from megatrain.recipes.contract import Recipe


@dataclass(frozen=True)
class RegressionSettings:
    """Regression"""

    label_column: str | None = option(
        None,
        "The column to predict. Default: target, label or y, else the last.",
        metavar="C",
        aliases=["target_column"],
    )
    feature_columns: tuple[str, ...] = option((), "Default: all others that are not named as ids.", metavar="C")
    header: bool | None = option(None, "Whether the table starts with column names. Default: if they are no numbers.")
    hidden_layers: int = option(1, "Hidden layers; 0 gives a linear model.", least=0, aliases=["num_layers"], paper=3)
    hidden_size: int = option(32, "Width of the hidden layers.", least=1, paper=256)


RECIPE = Recipe(
    summary="Fit a small network to a table, by mean squared error.",
    settings=RegressionSettings,
    small={
        "lr_decay_style": "linear",
        "eval_epoch": 10,
        "save_epoch": 10,
        "epochs": 100,
        "global_batch_size": 64,
        "lr": 0.02,
        "clip_grad": 0.0,
        "precision": "fp32",
    },
    paper={"lr": 0.002},
)
