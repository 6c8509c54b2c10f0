"""Cuts a run's timelines into spans, so that counters and power cover the same time."""

import math
from collections.abc import Sequence

import numpy as np

from moneq.analysis.model.dataset import Floats, Places, refusal
from moneq.analysis.validate import alternative_totals
from moneq.common.hardware import PART_KINDS
from moneq.store.read.run import Run
from moneq.store.read.series import Series, by_node

BACKEND = "counters"

_PERIODS = 4  # Of the slowest power sensor in a span, so that its edges matter little.
_COVERED = 0.9  # Streams start and end a moment apart.


def spans(path: str, run: Run, kind: str, names: Sequence[str], most: int) -> Floats:
    """A row for each: one node's watts, and then the means of the named counters."""
    chance, parts = np.random.default_rng(0), []
    for node in by_node(run):
        counters = {s.sensor["name"]: s for s in node.series if s.sensor["backend"] == BACKEND}
        meters = _meters(node.series, kind)
        if not meters:
            kinds = ", ".join(["total", *run.by_kind_j])
            raise refusal(
                f"{path} has no {kind} power on {node.name}. Give --power one of {kinds}."
            )
        if not set(names) <= set(counters):
            parts.append(np.full((1, 1 + len(names)), np.nan))
            continue
        time_s = counters[names[0]].timeline.time_s
        edges = _edges(counters[names[0]], [meter for meter, _ in meters])
        if len(edges) < 2:
            continue
        watts = sum(sign * _watts(meter, time_s[edges]) for meter, sign in meters)
        rows = np.column_stack([watts, *(_means(counters[name], edges) for name in names)])
        parts.append(rows[np.sort(chance.permutation(len(rows))[: -(-most // len(run.nodes))])])
    if not parts:
        raise refusal(f"{path} is too short to have a row. Give longer runs.")
    rows = np.concatenate(parts)
    return rows[np.sort(chance.permutation(len(rows))[:most])]


def _meters(series: list[Series], kind: str) -> list[tuple[Series, int]]:
    """The sensors whose sum is that kind of power, each with its sign."""
    counted = [one for one in series if one.counted]
    own = [one for one in counted if kind in ("total", one.sensor["kind"])]
    wholes = [one for one in counted if one.sensor["kind"] not in PART_KINDS]
    if kind == "total" or not wholes:
        return [(one, 1) for one in own]
    if kind == "other":  # What the parts leave unexplained.
        parts = [(one, -1) for part in PART_KINDS for one, _ in _meters(series, part)]
        return [(one, 1) for one in counted] + parts
    sensors = [
        alternative_totals.Sensor._make(
            [
                n,
                *map(one.sensor.get, alternative_totals.DECLARED),
                one.counted,
                np.any(one.energy_j > 0),
            ]
        )
        for n, one in enumerate(series)
        if one.sensor["unit"] in ("J", "W")
    ]
    families = (
        alternative_totals.parts_of(alternative_totals.by_device(sensors)).get(kind, {}).values()
    )
    # As in the run's own sums, the parts of the meter that is counted come first.
    best = min(families, key=lambda f: f[0].backend != wholes[0].sensor["backend"], default=())
    return [(series[sensor.number], 1) for sensor in best]


def _period_s(series: Series) -> float:
    steps = np.diff(series.timeline.time_s)
    return max(float(series.sensor["refresh_s"]), float(np.median(steps)) if len(steps) else 0.0)


def _edges(counter: Series, meters: list[Series]) -> Places:
    """Rows of the counters' stream. A last span that is much shorter is left out."""
    time_s, step_s = counter.timeline.time_s, _period_s(counter)
    if len(time_s) < 2:
        return np.zeros(0, np.intp)
    width_s = step_s * max(math.ceil(_PERIODS * max(map(_period_s, meters)) / step_s - 0.1), 1)
    wanted_s = np.arange(time_s[0], time_s[-1] + width_s / 4, width_s)
    if len(wanted_s) < 2:
        return np.array([0, len(time_s) - 1])
    return np.unique(np.interp(wanted_s, time_s, np.arange(len(time_s))).round().astype(np.intp))


def _means(counter: Series, edges: Places) -> Floats:
    """NaN for a span with a gap."""
    time_s, rates = counter.timeline.time_s, counter.timeline.value
    events = (rates[1:] * np.diff(time_s))[: edges[-1]]
    return np.asarray(np.add.reduceat(events, edges[:-1]) / np.diff(time_s[edges]))


def _watts(meter: Series, edges_s: Floats) -> Floats:
    time_s = meter.timeline.time_s
    if len(time_s) < 2:
        return np.full(len(edges_s) - 1, np.nan)
    # A row after a gap has the joules of the gap too, and so not those of its own time.
    is_gap = np.isnan(meter.energy_j[1:])
    is_gap[1:] |= is_gap[:-1].copy()
    lost_s = np.cumsum(np.insert(is_gap * np.diff(time_s), 0, 0))
    inside_s = np.clip(edges_s, time_s[0], time_s[-1])
    joules, lost = (np.interp(inside_s, time_s, y) for y in (np.nancumsum(meter.energy_j), lost_s))
    covered_s = np.diff(inside_s)
    is_known = (covered_s > _COVERED * np.diff(edges_s)) & (np.diff(lost) < 1e-9)
    return np.diff(joules) / np.where(is_known, covered_s, np.nan)
