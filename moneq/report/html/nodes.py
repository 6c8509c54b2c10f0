"""The page's part on nodes: a heat map over time, their spread and the outliers."""

import math
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np

from moneq.analysis.overview.outliers import OUTLIER_DEVIATIONS, OUTLIER_SHARE, Spread, spread
from moneq.analysis.overview.overview import Overview
from moneq.common.text import quantity, share
from moneq.report.html.shell import Content, chart, note, packed, quoted, section, table, tag, tiles
from moneq.report.plots import ALARM, FAINT, INK, clipped, estimated, node_labels
from moneq.store.read.run import Run

_MOST_ROWS = 200  # Each then has two pixels.
_MOST_LABELS = 20
_MOST_LISTED = 50
_HISTOGRAM_FROM, _HISTOGRAM_BINS = 32, 61
_MEAN_AXIS = {"title": {"text": "Mean (W)", "standoff": 4}, "nticks": 3, "tickangle": 0}
_COLOUR_BAR = {"orientation": "h", "x": 0, "xanchor": "left", "xpad": 0, "y": 1, "ypad": 10}
_COLOUR_BAR |= {"len": 240, "lenmode": "pixels", "thickness": 8, "outlinewidth": 0}
_COLOUR_BAR |= {"nticks": 5, "ticksuffix": " W"}


def nodes(run: Run, view: Overview) -> Element | None:
    if not (found := spread(run)):
        return None
    power_w = found.power_w
    rows = found.representatives(_MOST_ROWS)
    figures = {
        "Lowest": quantity(float(np.nanmin(power_w)), "W"),
        "Median": quantity(found.median_w, "W"),
        "Highest": quantity(float(np.nanmax(power_w)), "W"),
        "Standard deviation": share(float(np.nanstd(power_w)), float(np.nanmean(power_w))),
        "Outliers": f"{found.is_outlier.sum():,} of {len(power_w):,}",
    }
    return section(
        "nodes",
        f"Power by node{estimated(run)}",
        tiles(figures),
        chart(_heat_map(run, view, found, rows)),
        note(
            f"Each row stands for up to {math.ceil(len(power_w) / len(rows))} neighbouring nodes, "
            "and shows the one furthest from the median." * (len(rows) < len(power_w)),
            f"An outlier's mean is over {OUTLIER_SHARE:.0%} and {OUTLIER_DEVIATIONS} robust "
            "standard deviations from the median. Its dot is red.",
        ),
        chart(_histogram(found)) if len(power_w) >= _HISTOGRAM_FROM else None,
        *_listing(run, found),
    )


def _heat_map(run: Run, view: Overview, found: Spread, rows: list[int]) -> dict[str, Any]:
    # With its number, plotly can take no name for a position or for another node's.
    labels = [quoted(f"{clipped(run.nodes['name'][node], 40)} #{node}") for node in rows]
    start_s, end_s = view.edges_s[[0, -1]].tolist()
    step_s = (end_s - start_s) / view.node_w.shape[1]
    heat = {
        "type": "heatmap",
        "z": packed(view.node_w[rows]),
        "x0": start_s + step_s / 2,
        "dx": step_s,
        "y": labels,
        "ygap": int(len(rows) <= _MOST_LABELS),
        "colorscale": "Viridis",
        "colorbar": _COLOUR_BAR,
        "hoverongaps": False,
        "hovertemplate": "%{y}<br>%{z:.4~r} W at %{x}<extra></extra>",
    }
    is_outlier = found.is_outlier[rows]
    dots = {
        "x": packed(found.power_w[rows]),
        "y": labels,
        "xaxis": "x2",
        "mode": "markers",
        "marker": {
            "color": np.where(is_outlier, ALARM, INK).tolist(),
            "size": np.where(is_outlier, 9, 6 if len(rows) <= _MOST_LABELS else 3).tolist(),
            "opacity": 1,
        },
        "hovertemplate": "%{y}<br>mean %{x:.4~r} W<extra></extra>",
    }
    ticks = range(0, len(rows), math.ceil(len(rows) / _MOST_LABELS))
    layout = {
        "height": 86 + min(20 * len(rows), 2 * _MOST_ROWS),
        "margin": {"l": 84, "r": 12, "t": 44, "b": 42},
        "xaxis": {"domain": [0, 0.78], "ticksuffix": " s", "ticks": "outside", "showgrid": False},
        "xaxis2": {"domain": [0.81, 1], "range": _range_w(found), **_MEAN_AXIS},
        "yaxis": {
            "type": "category",
            "range": [len(rows) - 0.5, -0.5],
            "tickvals": list(ticks),
            "ticktext": [*map(quoted, node_labels(run, [rows[row] for row in ticks], 11))],
            "showgrid": False,
            "automargin": True,
            "ticklabelstandoff": 4,
        },
        "shapes": [_median(found, "x2")],
    }
    return {"data": [heat, dots], "layout": layout}


def _histogram(found: Spread) -> dict[str, Any]:
    is_known = ~np.isnan(found.power_w)
    edges_w = np.linspace(*_range_w(found), _HISTOGRAM_BINS + 1)
    bars = [
        {
            "type": "bar",
            "x": packed((edges_w[:-1] + edges_w[1:]) / 2),
            "y": np.histogram(found.power_w[is_own], edges_w)[0].tolist(),
            "marker": {"color": colour},
            "hovertemplate": "%{y} near %{x}<extra></extra>",
        }
        for is_own, colour in ((is_known & ~found.is_outlier, FAINT), (found.is_outlier, ALARM))
    ]
    layout = {
        "height": 150,
        "margin": {"l": 84, "r": 12, "t": 8, "b": 42},
        "barmode": "stack",
        "xaxis": {"title": {"text": "Mean power"}, "ticksuffix": " W", "hoverformat": ".4~r"},
        # Logarithmic, or one outlier would vanish beside thousands.
        "yaxis": {
            "title": {"text": "Nodes"},
            "type": "log",
            "dtick": 1,
            "range": [-0.4, math.log10(len(is_known))],
        },
        "shapes": [_median(found, "x")],
    }
    return {"data": bars, "layout": layout}


def _range_w(found: Spread) -> tuple[float, float]:
    """Never so narrow that nodes which are all but equal look far apart."""
    reach_w = max(abs(found.median_w) * OUTLIER_SHARE, 1e-3)
    ends_w = [*found.power_w, found.median_w - reach_w, found.median_w + reach_w]
    low_w, high_w = float(np.nanmin(ends_w)), float(np.nanmax(ends_w))
    margin_w = (high_w - low_w) / 20
    return low_w - margin_w, high_w + margin_w


def _median(found: Spread, axis: str) -> dict[str, Any]:
    place = {"xref": axis, "x0": found.median_w, "x1": found.median_w, "yref": "paper"}
    return place | {"type": "line", "y0": 0, "y1": 1, "line": {"width": 1, "dash": "dot"}}


def _listing(run: Run, found: Spread) -> list[Content]:
    is_doubtful = ~run.nodes["complete"] | run.nodes["estimated"]
    # Doubtful ones come after outliers, and before the cut.
    order = sorted(found.oddest_first(), key=lambda n: (~found.is_outlier[n], ~is_doubtful[n]))
    headers = (">Node", "Host", ">Energy", ">Mean", ">From the median", "Counts", "Note")
    rest = len(order) - _MOST_LISTED
    return [
        table(headers, [_row(run, found, number) for number in order[:_MOST_LISTED]]),
        note(f"`moneq report --json` has the other {rest:,}." * (rest > 0)),
    ]


def _row(run: Run, found: Spread, number: int) -> list[Content]:
    node, sums = run.nodes[number], run.node_sensors
    kinds = run.sensors["kind"][sums["sensor"][(sums["node"] == number) & sums["counted"]]]
    excess_w = found.power_w[number] - found.median_w
    flags = {
        "outlier": found.is_outlier[number],
        "estimated": node["estimated"],
        "incomplete": not node["complete"],
    }
    notes = [tag("span.flag", flag) for flag, is_set in flags.items() if is_set]
    return [
        str(number),
        tag("span.name", clipped(node["name"], 80)),
        quantity(node["energy_j"], "J"),
        quantity(found.power_w[number], "W"),
        "+" * bool(excess_w > 0) + share(excess_w, found.median_w),
        " + ".join(sorted(set(kinds))),
        tag("span", *notes) if notes else None,
    ]
