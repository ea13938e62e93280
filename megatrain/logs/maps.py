"""Draws the ranks and the layers against time, so that one which stands out shows as a line."""

from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullFormatter

from megatrain.logs.layers import LayerHistory
from megatrain.logs.rank_history import RankHistory
from megatrain.logs.slowness import lateness_of
from megatrain.utils.wording import printable

_MOST_ROWS = 64  # so that one row can be seen on a phone
_MOST_LABELS, _LONGEST_LABEL = 8, 16
_LEAST_PERCENT, _LEAST_CHANGE = 10, 0.3  # that the colours span, so that noise stays pale
_OF_GPUS = {"clock_mhz": "GPU clock, MHz", "temperature_c": "GPU temperature, °C", "power_w": "GPU power, W"}
_OF_LAYERS = {
    "grad_norm": "Each layer's gradient norm",
    "weight_norm": "Each layer's weight norm",
    "update_norm": "Each layer's update norm",
    "activation_rms": "Size of each block's output",
    "max_attention_logit": "Largest attention logit",
}


def rank_maps(ranks: RankHistory) -> Iterator[tuple[str, Figure]]:
    """Yield each map with its title. A row of several ranks shows the worst of them."""
    edges = [ranks.steady[0].since, *(frame.iteration for frame in ranks.steady)]
    percents = np.nan_to_num(100 * lateness_of(ranks) / [frame.iteration_ms for frame in ranks.steady], posinf=0)
    scale = Normalize(0, max(_LEAST_PERCENT, min(100, percents.max())))
    yield "Each rank's delay, % of an iteration", _map(edges, percents, scale)
    for name, title in _OF_GPUS.items():
        if np.isfinite(values := ranks.of(f"gpu.{name}")).any():
            usual = np.nanmedian(values)
            if name == "temperature_c":
                yield title, _map(edges, values, Normalize(usual, max(np.nanmax(values), usual * (1 + _LEAST_CHANGE))))
            else:
                scale = Normalize(min(np.nanmin(values), usual * (1 - _LEAST_CHANGE)), usual)
                yield title, _map(edges, values, scale, is_low_bad=True)


def layer_maps(layers: LayerHistory) -> Iterator[tuple[str, Figure]]:
    edges = [max(0, 2 * layers.iterations[0] - layers.iterations[:2][-1] - (len(layers) == 1)), *layers.iterations]
    for stat, title in _OF_LAYERS.items():
        values = layers.of(stat)
        values[~np.isfinite(values) | (values <= 0)] = np.nan
        if len(rows := np.flatnonzero(np.isfinite(values).any(1))):
            scale = LogNorm(np.nanmin(values), max(np.nanmax(values), 10 * np.nanmin(values)))
            yield title, _map(edges, values[rows], scale, names=[layers.names[row] for row in rows])


def _map(
    edges: Sequence[int], values: np.ndarray, scale: Normalize, is_low_bad: bool = False, names: Sequence[str] = ()
) -> Figure:
    firsts = np.arange(0, len(values), -(-len(values) // _MOST_ROWS))
    worst = (np.fmin if is_low_bad else np.fmax).reduceat(values, firsts)
    figure = Figure((4.6, 2.5))
    left = 0.28 if names else 0.14
    axes = figure.add_axes((left, 0.17, 0.84 - left, 0.76), xlabel="iteration")
    colours = "viridis" if names else "Oranges_r" if is_low_bad else "Oranges"
    rows = np.append(firsts, len(values)) - 0.5
    mesh = axes.pcolormesh(edges, rows, worst, cmap=colours, norm=scale, rasterized=True)
    bar = figure.colorbar(mesh, cax=figure.add_axes((0.86, 0.17, 0.025, 0.76)), format="%g")
    axes.xaxis.set(major_locator=MaxNLocator(4, integer=True), major_formatter=EngFormatter(sep=""))
    if names:
        shown = np.unique(np.linspace(0, len(names) - 1, _MOST_LABELS).round().astype(int))
        axes.set_yticks(shown, [printable(names[row])[-_LONGEST_LABEL:] for row in shown])
        bar.ax.yaxis.set(major_locator=LogLocator(numticks=5), minor_formatter=NullFormatter())
    else:
        axes.yaxis.set(major_locator=MaxNLocator(5, integer=True), label_text="rank")
    axes.invert_yaxis()
    return figure
