"""Cuts a run's timelines into windows, so that counters and power cover the same time."""

import math
from collections.abc import Sequence

import numpy as np

from moneq.analysis.model.dataset import refusal
from moneq.analysis.node_groups import node_groups
from moneq.analysis.parts import Parts, without_overlap
from moneq.common.hardware import PART_KINDS
from moneq.store.read.arrays import Floats, Integers
from moneq.store.read.run import Run
from moneq.store.read.series import Series, by_node

COUNTERS = "counters"  # The back end.

_PERIODS = 4  # Of the slowest power sensor in a window, so that its edges matter little.
_MIN_COVERED = 0.9  # Streams start and end a moment apart.


def window_rows(path: str, run: Run, kind: str, names: Sequence[str], max_rows: int) -> Floats:
    """Returns a row for each window: one node's watts, then the means of the named counters."""
    parts = {node: group.parts for group in node_groups(run) for node in group.nodes.tolist()}
    random, blocks = np.random.default_rng(0), []

    def some(rows: Floats, count: int) -> Floats:
        return rows[np.sort(random.permutation(len(rows))[:count])]

    for node in by_node(run):
        counters = {s.sensor.name: s for s in node.series if s.sensor.backend == COUNTERS}
        meters = _meters(node.series, parts.get(node.number, {}), kind)
        if not meters:
            remedy = f"Give --power one of {', '.join(['total', *run.by_kind_j])}."
            raise refusal(f"{path} has no {kind} power on {node.name}. {remedy}")
        if not set(names) <= set(counters):
            blocks.append(np.full((1, 1 + len(names)), np.nan))
            continue
        time_s = counters[names[0]].timeline.time_s
        edges = _edges(counters[names[0]], [meter for meter, _ in meters])
        if len(edges) < 2:
            continue
        watts = sum(sign * _watts(meter, time_s[edges]) for meter, sign in meters)
        rows = np.column_stack([watts, *(_means(counters[name], edges) for name in names)])
        blocks.append(some(rows, math.ceil(max_rows / len(run.nodes))))
    if not blocks:
        raise refusal(f"{path} is too short to have a row. Give longer runs.")
    return some(np.concatenate(blocks), max_rows)


def _meters(series: list[Series], parts: Parts, kind: str) -> list[tuple[Series, int]]:
    """Returns the sensors whose sum is that kind of power, each with its sign."""
    counted = [one for one in series if one.counted]
    wholes = [one for one in counted if one.sensor.kind not in PART_KINDS]
    if kind == "total" or not wholes:
        return [(one, 1) for one in counted if kind in ("total", one.sensor.kind)]
    # As in the run's own sums, the parts of the meter that is counted come first.
    backend, by_name = wholes[0].sensor.backend, {one.name: one for one in series}
    families = {
        part: min(parts[part], key=lambda family: parts[part][family][0].backend != backend)
        for part in PART_KINDS
        if part in parts and kind in (part, "other")
    }
    families = without_overlap(parts, families)
    inside = [by_name[s.full_name] for part in families for s in parts[part][families[part]]]
    if kind == "other":  # What the parts leave unexplained.
        return [(one, 1) for one in counted] + [(one, -1) for one in inside]
    return [(one, 1) for one in inside]


def _period_s(series: Series) -> float:
    steps = np.diff(series.timeline.time_s)
    return max(float(series.sensor.refresh_s), float(np.median(steps)) if len(steps) else 0.0)


def _edges(counter: Series, meters: list[Series]) -> Integers:
    """Returns the counter's rows at which windows meet. A much shorter last one is left out."""
    time_s, step_s = counter.timeline.time_s, _period_s(counter)
    if len(time_s) < 2:
        return np.zeros(0, np.intp)
    width_s = step_s * max(math.ceil(_PERIODS * max(map(_period_s, meters)) / step_s - 0.1), 1)
    wanted_s = np.arange(time_s[0], time_s[-1] + width_s / 4, width_s)
    if len(wanted_s) < 2:
        return np.array([0, len(time_s) - 1])
    return np.unique(np.interp(wanted_s, time_s, np.arange(len(time_s))).round().astype(np.intp))


def _means(counter: Series, edges: Integers) -> Floats:
    """Returns the counter's mean rate in each window, or NaN for one with a gap."""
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
    is_known = (covered_s > _MIN_COVERED * np.diff(edges_s)) & (np.diff(lost) < 1e-9)
    return np.diff(joules) / np.where(is_known, covered_s, np.nan)
