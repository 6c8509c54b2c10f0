"""Fits each pair of sensors on some of the nodes that have it."""

from collections.abc import Callable, Iterable

import numpy as np

from moneq.analysis.validate.node_groups import Group
from moneq.analysis.validate.pair_curves import Curve, curve_of
from moneq.analysis.validate.pair_fit import Fit, fit
from moneq.analysis.validate.pairing import Pair
from moneq.store.read.run import Run
from moneq.store.read.samples import samples

# A fit reads and searches whole timelines, so a large job has it on only some of its nodes.
_FEWEST_FITTED, _MOST_FITTED, _FITTED_ROWS = 3, 16, 2**18


def fit_nodes(
    run: Run, holders: dict[object, list[Group]], track: Callable[[list[int]], Iterable[int]]
) -> dict[object, dict[int, Fit]]:
    """By a pair's key, as `holders` is, and then by node."""
    chosen = {key: _chosen(run, groups) for key, groups in holders.items()}
    group_of = {
        node: group
        for groups in holders.values()
        for group in groups
        for node in group.nodes.tolist()
    }
    fits: dict[object, dict[int, Fit]] = {key: {} for key in holders}
    for node in track(sorted(set().union(*chosen.values()))):
        curves = _curves(run, node)
        for pair in group_of[node].layout.pairs:
            if node in chosen[pair.key]:
                fits[pair.key][node] = _fit(pair, curves)
    return fits


def _chosen(run: Run, groups: list[Group]) -> set[int]:
    """Evenly over the job."""
    nodes = np.sort(np.concatenate([group.nodes for group in groups]))
    rows = max(int(run.streams["rows"].max()), 1)
    count = min(max(_FITTED_ROWS // rows, _FEWEST_FITTED), _MOST_FITTED)
    return set(nodes[np.linspace(0, len(nodes) - 1, count).round().astype(int)].tolist())


def _curves(run: Run, node: int) -> dict[int, Curve]:
    """By sensor."""
    sums = run.node_sensors[run.node_sensors["node"] == node]
    resets = dict(sums[["sensor", "resets"]][~np.isnan(sums["energy_j"])].tolist())
    streams = {s["timeline"]: s for s in run.streams[run.streams["node"] == node]}
    curves = {}
    for own in samples(run, [node]):
        for column, number in enumerate(own.sensors.tolist()):
            if number in resets:
                stream = streams[run.sensors["timeline"][number]]
                merged = int(stream["samples_per_row"])
                period_s = np.fmax(stream["interval_s"] * merged, run.sensors["refresh_s"][number])
                if curve := curve_of(own.timeline(column), merged, period_s, resets[number] > 0):
                    curves[number] = curve
    return curves


def _fit(pair: Pair, curves: dict[int, Curve]) -> Fit:
    if any(sensor.number not in curves for sensor in pair.sensor + pair.reference):
        return Fit()
    return fit(*([curves[s.number] for s in side] for side in (pair.sensor, pair.reference)))
