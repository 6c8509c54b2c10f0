"""The page's plots over time. `timelines.js` draws them."""

from typing import Any
from xml.etree.ElementTree import Element

import numpy as np

from moneq.analysis.overview.overview import Overview
from moneq.report.html.shell import chart, note, packed, quoted, section, tag
from moneq.report.plots import Mark, Plot, clipped, plots
from moneq.report.text.sensors import fine
from moneq.store.read.run import Run

_MARGIN = {"l": 84, "r": 12, "t": 4, "b": 22}
_LANE_PX = 17
_EXTREMES = "(%{customdata[0]:.4~r} to %{customdata[1]:.4~r})"
_FLAT = "The file has only first and last rows, as a checkpoint does. So the lines are flat."


def timelines(run: Run, view: Overview, marks: list[Mark]) -> Element:
    drawn = plots(run, view)
    return section(
        "timelines",
        "Over time",
        note(_FLAT * bool(drawn and run.streams["rows"].max() <= 2)),
        _lanes(view, marks) if marks else None,
        *(_plot(view, plot, marks) for plot in drawn),
        note(*_reading(run, view)) if drawn else note("The file has no samples to draw."),
        note(*_marking(run, view, marks)),
    )


def _reading(run: Run, view: Overview) -> list[str]:
    return [
        "A line is the mean of each pixel, and its band goes from the lowest to the highest.",
        "Both are over all nodes that have the sensor." * (len(run.nodes) > 1),
        f"Drag to zoom, down to {fine(view.edges_s[1] - view.edges_s[0], 's')}.",
        "Double-click to go back, and click a name to hide it.",
    ]


def _marking(run: Run, view: Overview, marks: list[Mark]) -> list[str]:
    logged, calls = view.logged_calls, sum(run.regions["calls"].tolist())
    return [
        "A lane's height is the share of the tagging ranks in that region." * bool(marks),
        f"Of {len(run.regions):,} regions, {len(marks)} of the costliest are marked."
        * (0 < len(marks) < len(run.regions)),
        f"The file has only {logged:,} of {calls:,} single calls, so the others are not marked."
        " Energies are not affected." * (logged < calls),
    ]


def _lanes(view: Overview, marks: list[Mark]) -> Element:
    curves = [
        {
            "name": quoted(mark.label),
            "colour": mark.colour,
            "floor": -lane,
            "mean": packed(np.where(mark.share > 0, mark.share, np.nan)),
        }
        for lane, mark in enumerate(marks)
    ]
    lanes = {
        "range": [0.9 - len(marks), 0.9],
        "tickvals": [0.4 - lane for lane in range(len(marks))],
        "ticktext": [quoted(clipped(mark.label, 11)) for mark in marks],
        "showgrid": False,
    }
    keys = [_key(mark.label, mark.colour) for mark in marks]
    return _figure(view, "Regions", keys, curves, _LANE_PX * len(marks), lanes, [])


def _plot(view: Overview, plot: Plot, marks: list[Mark]) -> Element:
    curves = [
        {
            "name": quoted(curve.label),
            "colour": curve.colour,
            "hover": f"%{{y:.4~r}} {plot.unit} {_EXTREMES}",
            **{name: packed(part) for name, part in curve.envelope._asdict().items()},
        }
        for curve in plot.curves
    ]
    axis = {"ticksuffix": f" {plot.unit}", "rangemode": "normal" if plot.unit == "°C" else "tozero"}
    keys = [_key(curve.label, curve.colour) for curve in plot.curves]
    height = 190 if plot.is_power and len(curves) > 1 else 120 if plot.is_power else 84
    shades = [_shade(mark) for mark in marks if mark.spans_s]
    return _figure(view, plot.title, keys, curves, height, axis, shades)


def _shade(mark: Mark) -> dict[str, Any]:
    return {
        "type": "path",
        "path": "".join(f"M{start:.9f},0H{end:.9f}V1H{start:.9f}Z" for start, end in mark.spans_s),
        "yref": "paper",
        "layer": "below",
        "fillcolor": mark.colour,
        "opacity": 0.1,
        "line": {"width": 0},
    }


def _key(label: str, colour: str) -> Element:
    swatch = tag("span.swatch", style=f"color:{colour}")
    return tag("button", swatch, label, **{"aria-pressed": "true"})


def _figure(
    view: Overview,
    title: str,
    keys: list[Element],
    curves: list[dict[str, Any]],
    height: int,
    axis: dict[str, Any],
    shades: list[dict[str, Any]],
) -> Element:
    layout = {
        "height": height + _MARGIN["t"] + _MARGIN["b"],
        "margin": _MARGIN,
        "hovermode": "x unified",
        "xaxis": {"ticksuffix": " s", "showline": True, "showgrid": False, "ticks": "outside"},
        "yaxis": axis | {"fixedrange": True, "ticklabelstandoff": 4},
        "shapes": shades,
    }
    figure = {"curves": curves, "layout": layout, "span": view.edges_s[[0, -1]].tolist()}
    return tag(
        "figure", tag("figcaption.legend", tag("h3", title), *keys), chart(figure, "timeline")
    )
