"""Draws the ranks against time, so that one that is slow, hot or throttled shows as a line."""

from collections.abc import Iterator

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from megatrain.logs.rank_history import RankHistory
from megatrain.logs.slowness import lateness_of

_MOST_ROWS = 64  # so that one row can be seen on a phone
_LEAST_RANGE = 10  # in percent, so that noise stays pale
_GPU_TITLES = {
    "gpu.clock_mhz": "GPU clock, MHz",
    "gpu.temperature_c": "GPU temperature, °C",
    "gpu.power_w": "GPU power, W",
}


def rank_maps(ranks: RankHistory) -> Iterator[tuple[str, Figure]]:
    """Yield each map with its title. A row of several ranks shows the worst of them."""
    percents = np.nan_to_num(100 * lateness_of(ranks) / [frame.iteration_ms for frame in ranks.steady], posinf=0)
    limits = (0, max(_LEAST_RANGE, min(100, percents.max())))
    yield "Each rank's delay, % of an iteration", _map(ranks, percents, False, limits)
    for name, title in _GPU_TITLES.items():
        if name in ranks.names and np.isfinite(values := ranks.of(name)).any():
            is_low_bad, usual = name != "gpu.temperature_c", np.nanmedian(values)
            worst = min(np.nanmin(values), 0.7 * usual) if is_low_bad else max(np.nanmax(values), 1.3 * usual)
            yield title, _map(ranks, values, is_low_bad, (min(usual, worst), max(usual, worst)))


def _map(ranks: RankHistory, values: np.ndarray, is_low_bad: bool, limits: tuple[float, float]) -> Figure:
    firsts = np.arange(0, len(values), -(-len(values) // _MOST_ROWS))
    worst = (np.fmin if is_low_bad else np.fmax).reduceat(values, firsts)
    edges = [ranks.steady[0].since, *(frame.iteration for frame in ranks.steady)]
    figure = Figure((4.6, 2.5))
    axes = figure.add_axes((0.14, 0.17, 0.71, 0.76), xlabel="iteration", ylabel="rank")
    colours = "Oranges_r" if is_low_bad else "Oranges"
    rows = np.append(firsts, len(values)) - 0.5
    mesh = axes.pcolormesh(edges, rows, worst, cmap=colours, vmin=limits[0], vmax=limits[1], rasterized=True)
    figure.colorbar(mesh, cax=figure.add_axes((0.87, 0.17, 0.025, 0.76)))
    axes.xaxis.set(major_locator=MaxNLocator(5, integer=True), major_formatter=EngFormatter(sep=""))
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.invert_yaxis()
    return figure
