"""Draws a run's losses and scores as learning_curve.png."""

import io
import json
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

_MOST_PANELS = 9
_STYLE = {"font.size": 9, "axes.spines.top": False, "axes.spines.right": False, "text.parse_math": False}

Curves = dict[str, dict[int, float]]


def draw_learning_curve(metrics: Path) -> bytes:
    """Return a PNG with a panel for each loss or score, which shows its training and validation curves."""
    training, validation = _curves(metrics)
    names = list(training | validation)[:_MOST_PANELS] or ["loss"]
    columns = min(3, len(names))
    rows = -(-len(names) // columns)
    with rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure((4 * columns, 2.8 * rows), layout="constrained")
        for place, name in enumerate(names, 1):
            axes = figure.add_subplot(rows, columns, place, title=name, xlabel="iteration")
            for label, curves, colour in [("training", training, "#0072b2"), ("validation", validation, "#d55e00")]:
                if points := curves.get(name):
                    marker = "." if len(points) < 30 else ""
                    axes.plot(list(points), list(points.values()), label=label, color=colour, marker=marker)
                    axes.legend(frameon=False)
            axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
            axes.grid(color="#e8e8e8")
        figure.savefig(picture := io.BytesIO(), format="png", dpi=100)
    return picture.getvalue()


def _curves(metrics: Path) -> tuple[Curves, Curves]:
    training: Curves = defaultdict(dict)
    validation: Curves = defaultdict(dict)
    with metrics.open("rb") as lines:
        for line in lines:
            with suppress(ValueError, KeyError, TypeError):  # a line that a kill has cut
                record = json.loads(line)
                event, iteration = record["event"], record["iteration"]
                if event in ("resume", "rollback"):
                    for points in [*training.values(), *validation.values()]:
                        for undone in [each for each in points if each > iteration]:
                            del points[undone]
                elif event in ("train", "epoch"):
                    terms = record.get("losses", {}) | record.get("metrics", {})
                    curves = training if event == "train" else validation
                    for name, value in (record.get("scores") or {"loss": record["loss"], **terms}).items():
                        curves[name][iteration] = float("nan" if value is None else value)
    return training, validation
