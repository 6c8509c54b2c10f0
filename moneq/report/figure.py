"""The picture of `moneq report --figure`, as wide as the text of a paper."""

from __future__ import annotations

import math
import textwrap
import warnings
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from moneq.analysis.overview.envelope import Floats
from moneq.analysis.overview.outliers import Spread, spread
from moneq.analysis.overview.overview import Overview, Tracker, overview
from moneq.common.extras import needed_for
from moneq.report.plots import (
    ALARM,
    FAINT,
    INK,
    Mark,
    Plot,
    clipped,
    estimated,
    kind_colour,
    marks,
    node_labels,
    plots,
    scale,
)
from moneq.store.read.run import Run
from moneq.store.summary import by_energy, headline

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_Panel = tuple[float, Callable[["Axes"], None]]  # Its height in inches, and what draws it.

_WIDTH_IN, _DPI, _BINS = 7.0, 300, 1000
_MOST_BARS, _MOST_ROWS, _MOST_LABELS = 10, 200, 12
_STYLE: dict[str, Any] = {
    "font.size": 7,
    "axes.titlelocation": "left",
    "axes.titlesize": 8,
    "axes.titleweight": "bold",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.fontsize": 6,
    "text.parse_math": False,  # A name with two dollars is no formula.
    "svg.fonttype": "none",
    "pdf.fonttype": 42,  # Publishers refuse Type 3.
}


def save_figure(run: Run, path: str, track: Tracker = iter) -> None:
    """The suffix gives the format."""
    with needed_for("a figure"):
        from matplotlib import style
        from matplotlib.figure import Figure
    panels = _panels(run, overview(run, track, _BINS))
    heights = [height for height, _ in panels]
    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # It shows as a box.
        figure = Figure((_WIDTH_IN, 0.4 + sum(heights) + 0.45 * len(panels)), layout="constrained")
        figure.suptitle(textwrap.fill(headline(run), 100), fontsize=9)
        if panels:
            grid = figure.add_gridspec(len(panels), height_ratios=heights)
            for row, (_, draw) in enumerate(panels):
                draw(figure.add_subplot(grid[row]))
        figure.savefig(path, dpi=_DPI)


def _panels(run: Run, view: Overview) -> list[_Panel]:
    marked, drawn = marks(run, view), plots(run, view)
    panels: list[_Panel] = [(0.13 * len(marked), partial(_lanes, view, marked))] if marked else []
    for plot in [plot for plot in drawn if plot.is_power] or drawn:
        panels.append((1.3 if len(plot.curves) > 1 else 0.8, partial(_plot, view, plot, marked)))
    if found := spread(run):
        panels.append((1.2, partial(_heat_map, run, view, found)))
    if run.energy_j > 0 and len(run.regions):
        height = 0.14 * (min(len(run.regions), _MOST_BARS) + 1)
        panels.append((height, partial(_regions, run, marked)))
    if run.energy_j > 0 and len(run.by_kind_j) > 1:
        panels.append((0.14 * len(run.by_kind_j), partial(_kinds, run)))
    return panels


def _over_time(view: Overview, axes: Axes, title: str) -> None:
    axes.set(title=title, xlim=view.edges_s[[0, -1]])
    axes.xaxis.set_major_formatter("{x:.10g} s")


def _lanes(view: Overview, marked: list[Mark], axes: Axes) -> None:
    for lane, mark in enumerate(marked):
        tops = np.where(mark.share > 0, 0.8 * mark.share - lane, np.nan)
        floors = np.full(len(tops), -1.0 * lane)
        _band(view, axes, floors, tops, mark.colour, mark.colour)
    axes.set_yticks(0.4 - np.arange(len(marked)), [clipped(mark.label, 20) for mark in marked])
    _over_time(view, axes, "Regions")


def _band(view: Overview, axes: Axes, low: Floats, high: Floats, fill: str, edge: str) -> None:
    """Its outline keeps a spike of one bin in sight."""
    times_s = view.edges_s.repeat(2)[1:-1]
    axes.fill_between(times_s, low.repeat(2), high.repeat(2), fc=fill, ec=edge, linewidth=0.3)


def _plot(view: Overview, plot: Plot, marked: list[Mark], axes: Axes) -> None:
    for mark in marked:
        spans = [(start_s, end_s - start_s) for start_s, end_s in mark.spans_s]
        across = axes.get_xaxis_transform()
        axes.broken_barh(spans, (0, 1), transform=across, color=mark.colour, alpha=0.1, lw=0)
    times_s, lines = view.edges_s.repeat(2)[1:-1], []
    for _, colour, (low, mean, high) in plot.curves:
        _band(view, axes, low, high, f"{colour}24", f"{colour}88")
        lines += axes.plot(times_s, mean.repeat(2), color=colour, linewidth=0.8)
    labels = [curve.label for curve in plot.curves]
    axes.legend(lines, labels, loc="upper left", bbox_to_anchor=(1, 1), borderaxespad=0.2)
    if plot.is_power:
        lowest, highest = axes.get_ylim()
        axes.set_ylim(min(axes.dataLim.ymin, 0), highest + max(lowest, 0) / 20)
    axes.set_ylabel(plot.unit)
    _over_time(view, axes, plot.title)


def _heat_map(run: Run, view: Overview, found: Spread, axes: Axes) -> None:
    rows = found.representatives(_MOST_ROWS)
    extent = (view.edges_s[0], view.edges_s[-1], len(rows) - 0.5, -0.5)
    image = axes.imshow(view.node_w[rows], aspect="auto", extent=extent, interpolation="nearest")
    axes.figure.colorbar(image, axes.inset_axes((1.05, 0, 0.02, 1)), label="W")
    if len(odd := np.flatnonzero(found.is_outlier[rows])):
        beside = axes.get_yaxis_transform()
        axes.plot([1.015] * len(odd), odd, "<", c=ALARM, ms=3, transform=beside, clip_on=False)
    ticks = range(0, len(rows), math.ceil(len(rows) / _MOST_LABELS))
    axes.set_yticks(ticks, node_labels(run, [rows[row] for row in ticks], 16))
    some = f", the {len(rows)} oddest among their neighbours" * (len(rows) < len(run.nodes))
    outliers = ". Arrows mark outliers" * bool(len(odd))
    _over_time(view, axes, f"Power by node{estimated(run)}{some}{outliers}")


def _regions(run: Run, marked: list[Mark], axes: Axes) -> None:
    order, colours = by_energy(run)[:_MOST_BARS], {mark.region: mark.colour for mark in marked}
    shown = run.regions[order]
    names = [clipped(r["name"], 20) + " (too short)" * bool(r["too_short"]) for r in shown]
    energies_j, own_j = ([*shown[column], run.untagged_j] for column in ("energy_j", "self_j"))
    fills = [*(colours.get(region, FAINT) for region in order), FAINT]
    factor = _bars(axes, [*names, "(untagged)"], energies_j, own_j, fills)
    rows = np.flatnonzero(np.isfinite(shown["uncertainty_j"]))
    ends, errors = (shown[column][rows] * factor for column in ("energy_j", "uncertainty_j"))
    axes.errorbar(ends, rows, xerr=errors, fmt="none", color=INK, linewidth=0.8, capsize=1.5)
    some = f", the costliest of {len(run.regions):,}" * (len(order) < len(run.regions))
    axes.set_title(f"Energy by region{estimated(run)}{some}")


def _kinds(run: Run, axes: Axes) -> None:
    kinds, energies_j = list(run.by_kind_j), list(run.by_kind_j.values())
    _bars(axes, kinds, energies_j, energies_j, list(map(kind_colour, kinds)))
    axes.set_title(f"Energy by kind{estimated(run)}")


def _bars(
    axes: Axes, names: list[str], energies_j: list[float], own_j: list[float], colours: list[str]
) -> float:
    """What is not a bar's own is pale. Returns the axis's units per joule."""
    factor, unit = scale("J", np.array(energies_j))
    for joules, alpha in ((energies_j, 0.35), (own_j, 1)):
        axes.barh(range(len(names)), np.array(joules) * factor, color=colours, alpha=alpha)
    axes.set_yticks(range(len(names)), names)
    axes.set(xlabel=f"Energy ({unit})", ylim=(len(names) - 0.5, -0.5))
    return factor
