"""What a run's plots show and in which colours, whichever library draws them."""

import math
from typing import NamedTuple

import numpy as np

from moneq.analysis.overview.envelope import Envelope
from moneq.analysis.overview.overview import Overview
from moneq.analysis.overview.plot_lines import QUANTITIES
from moneq.common.text import plural
from moneq.report.wording import clipped, power_title
from moneq.store.read.arrays import Floats
from moneq.store.read.run import Run

INK, FAINT, ALARM = "#1f2933", "#9aa5b1", "#c81e1e"
_KIND_COLOURS = {
    "node": ("#3e4c59", "#7b8794"),
    "cpu": ("#0b69b7", "#3fb1e3", "#27358f", "#0e8f9c"),
    "memory": ("#178a4c", "#7cb518", "#0b5d3b"),
    "gpu": ("#e8710a", "#c2255c", "#c9a100", "#8c4a1c"),
    "other": ("#8561c5", "#b08bb5", "#5b3a91"),
}
PALETTE = ("#5b8fd6", "#e9a13b", "#59b08a", "#d9779f", "#9a85d6", "#b5b042", "#4fb8c9", "#b98a6b")
# For a device's further lines in one plot.
_SPARE_COLOURS = (
    "#7e57c2",
    "#00a389",
    "#6d4c41",
    "#f06292",
    "#607d8b",
    "#9e9d24",
    "#00bcd4",
    "#111111",
    "#ff8a65",
)
_MAX_SHADES = 400  # More would be a blur.


class PlotCurve(NamedTuple):
    label: str
    colour: str
    envelope: Envelope  # In its plot's unit.


class Plot(NamedTuple):
    title: str
    unit: str
    is_power: bool
    curves: list[PlotCurve]


class RegionLane(NamedTuple):
    """A region on the axis of time."""

    region: int
    label: str
    colour: str
    share: Floats
    spans_s: list[tuple[float, float]]  # Where it is the innermost that most of its ranks are in.


def kind_colour(kind: str, number: int = 0) -> str:
    colours = _KIND_COLOURS.get(kind, _KIND_COLOURS["other"])
    return colours[number % len(colours)]


def axis_scale(unit: str, values: Floats) -> tuple[float, str]:
    """Returns the factor and the unit with which an axis has short numbers."""
    if unit in ("1", "degC"):
        return (100.0, "%") if unit == "1" else (1.0, "°C")
    top = np.fmax.reduce(abs(values), axis=None, initial=0.0)
    least = 10.0 if unit in ("W", "J", "rpm") else 1.0  # 1500 W reads better than 1.5 kW.
    for factor, prefix in ((1e-12, "T"), (1e-9, "G"), (1e-6, "M"), (1e-3, "k")):
        if top * factor >= least:
            return factor, prefix + unit
    return 1.0, unit


def time_plots(run: Run, view: Overview) -> list[Plot]:
    """Returns the plots over time. A device's first line has the same colour in all of them."""
    plots, power = [], view.lines.get("W", [])
    if view.total_w and (len(run.nodes) > 1 or sum(line.is_counted for line, _ in power) > 1):
        label = f"{plural(len(run.nodes), 'node')} (the band is a bound)"
        total = PlotCurve(label, INK, view.total_w)
        plots.append(_plot(power_title("Total power", run), "W", [total]))
    devices: dict[str, dict[str, int]] = {}
    for unit, lines in view.lines.items():
        curves, spares = list[PlotCurve](), iter(_SPARE_COLOURS)
        for line, envelope in lines:
            alike = devices.setdefault(line.kind, {})
            colour = kind_colour(line.kind, alike.setdefault(line.device or line.title, len(alike)))
            if any(curve.colour == colour for curve in curves):
                colour = next(spares, FAINT)
            note = " (not counted)" if unit == "W" and not line.is_counted else ""
            curves.append(PlotCurve(clipped(line.title, 48) + note, colour, envelope))
        title = power_title("Power by device", run) if unit == "W" else QUANTITIES[unit]
        plots.append(_plot(title, unit, curves))
    return plots


def _plot(title: str, unit: str, curves: list[PlotCurve]) -> Plot:
    factor, shown = axis_scale(unit, np.array([curve.envelope.high for curve in curves]))
    scaled = [c._replace(envelope=Envelope(*(factor * p for p in c.envelope))) for c in curves]
    return Plot(title, shown, unit == "W", scaled)


def region_lanes(run: Run, view: Overview) -> list[RegionLane]:
    """Returns the costliest regions, with the spans of time in which each is shaded."""
    owners = np.full(len(view.edges_s) - 1, -1)
    for region, share in sorted(view.regions.items(), key=lambda item: -item[1].sum()):
        owners[share > 0.5] = region
    starts = np.flatnonzero(np.diff(owners, prepend=-2))
    edges_s = view.edges_s[[*starts, -1]].tolist()
    spans = list(zip(owners[starts].tolist(), edges_s, edges_s[1:], strict=False))
    if len(spans) > _MAX_SHADES:
        spans = []
    lanes = []
    for (region, share), colour in zip(view.regions.items(), PALETTE, strict=False):
        own = [(start_s, end_s) for owner, start_s, end_s in spans if owner == region]
        label = clipped(run.regions["name"][region], 48)
        lanes.append(RegionLane(region, label, colour, share, own))
    return lanes


def node_ticks(run: Run, rows: list[int], max_ticks: int, width: int) -> dict[int, str]:
    """Labels some rows of a heat map, with the nodes' numbers if names do not tell them apart."""
    ticks = range(0, len(rows), math.ceil(len(rows) / max_ticks))
    names = {row: clipped(run.nodes["name"][rows[row]], width) for row in ticks}
    if len(set(names.values())) == len(names):
        return names
    return {row: f"{name} #{rows[row]}" for row, name in names.items()}
