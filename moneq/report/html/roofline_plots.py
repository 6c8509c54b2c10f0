"""One precision's chart: samples under their roof, and below that how they are distributed."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from moneq.analysis.roofline.group_stats import EDGES
from moneq.analysis.roofline.peaks import TERA, Roof
from moneq.analysis.roofline.roofline import GroupSummary
from moneq.report.html.shell import packed, quoted
from moneq.report.json.encoding import JsonObject
from moneq.report.plots import FAINT, INK

_MARGIN = 0.3  # In decades.


class DrawnGroup(NamedTuple):
    label: str
    colour: str
    summary: GroupSummary


def roofline_figure(measure: str, drawn: Sequence[DrawnGroup]) -> JsonObject:
    """Returns plotly's `data` and `layout` for one precision."""
    roofs = list(dict.fromkeys(group.summary.key.roof for group in drawn if group.summary.key.roof))
    distributions = [group.summary.distributions[measure] for group in drawn]
    balances = [roof.balance(measure) for roof in roofs]
    used = np.flatnonzero(sum(picture.shares for picture in distributions))
    reach = np.log10([min(balances) / 10, max(balances) * 10, *EDGES[used], *EDGES[used + 1]])
    left, right = reach.min() - _MARGIN, reach.max() + _MARGIN
    tops = [
        *(roof.peak(measure) for roof in roofs),
        *(p.flops.max(initial=0) for p in distributions),
    ]
    top = math.log10(max(tops) / TERA)
    lowest = min(picture.flops.min(initial=math.inf) for picture in distributions) / TERA
    bottom = max(min(math.log10(lowest), top - 2), top - 7)
    data = [trace for group in drawn for trace in _samples(measure, group)]
    data += [_roof(roof, measure, 10**left, 10**right, len(roofs) > 1) for roof in roofs]
    dashes = {"color": FAINT, "width": 1, "dash": "dash"}
    layout = {
        "height": 420 if measure == "pseudo64" else 320,
        "margin": {"l": 58, "r": 10, "t": 8, "b": 40},
        "xaxis": _logarithmic("Intensity (FLOP/B)", left, right) | {"anchor": "y2"},
        "yaxis": _logarithmic("TFLOP/s", bottom - _MARGIN, top + _MARGIN) | {"domain": [0.36, 1]},
        "yaxis2": {
            "title": {"text": "Samples"},
            "domain": [0, 0.31],
            "tickformat": ".1~%",
            "rangemode": "tozero",
        },
        "shapes": [
            {"type": "line", "x0": x, "x1": x, "yref": "paper", "y0": 0, "y1": 1, "line": dashes}
            for x in balances
        ],
    }
    return {"data": data, "layout": layout}


def _logarithmic(title: str, low: float, high: float) -> JsonObject:
    return {"title": {"text": title}, "type": "log", "range": [low, high], "dtick": 1}


def _roof(roof: Roof, measure: str, left: float, right: float, is_named: bool) -> JsonObject:
    x = [left, roof.balance(measure), right]
    return {
        "name": roof.name,
        "x": x,
        "y": [min(value * roof.peak("dram"), roof.peak(measure)) / TERA for value in x],
        "mode": "lines+text",
        "text": ["", "", roof.name if is_named else ""],
        "textposition": "top left",
        "line": {"color": INK, "width": 2},
        "hovertemplate": "%{y:.3~r} TFLOP/s from %{x:.3~r} FLOP/B",
    }


def _samples(measure: str, group: DrawnGroup) -> Iterator[JsonObject]:
    picture, name = group.summary.distributions[measure], quoted(group.label)
    if not len(used := np.flatnonzero(picture.shares)):
        return
    yield {
        "name": name,
        "x": packed(picture.intensity),
        "y": packed(picture.flops / TERA),
        "mode": "markers",
        "marker": {"color": group.colour, "size": 5, "opacity": 0.55},
        "hovertemplate": "%{y:.3~r} TFLOP/s at %{x:.3~r} FLOP/B",
    }
    first, after = used[0], used[-1] + 1
    yield {
        "name": name,
        "x": packed(np.repeat(EDGES[first : after + 1], 2)),
        "y": packed([0, *np.repeat(picture.shares[first:after], 2), 0]),
        "yaxis": "y2",
        "mode": "lines",
        "fill": "tozeroy",
        "fillcolor": f"{group.colour}40",
        "line": {"color": group.colour, "width": 1.5},
        "hovertemplate": "%{y:.1%} of samples",
    }
    if math.isfinite(median := group.summary.median(measure)):
        yield {
            "name": name,
            "x": [median],
            "y": [0],
            "yaxis": "y2",
            "mode": "markers",
            "cliponaxis": False,
            "marker": {"color": group.colour, "size": 10, "symbol": "triangle-up"}
            | {"line": {"color": INK, "width": 1}},
            "hovertemplate": "median %{x:.3~r} FLOP/B",
        }
