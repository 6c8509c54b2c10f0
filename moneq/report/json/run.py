"""The JSON of `moneq report --json`. Its keys are public."""

import json
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from moneq.report.json.encoding import JsonObject, finite_or_none, streamed_lines
from moneq.store.read.arrays import Table
from moneq.store.read.run import Run, counts_by_region
from moneq.store.summary import by_energy

_BATCH_NODES = 256
_RUN_KEYS = ("complete", "estimated", "missing", "command", "ranks", "duration_s")
_TOTAL_KEYS = ("energy_j", "untagged_j", "by_kind_j", "warnings")
_SENSOR_KEYS = ("backend", "name", "kind", "unit")
_SUM_KEYS = ("counted", "energy_j", "mean", "peak", "samples", "gaps", "resets", "missed_ticks")
_NODE_KEYS = ("name", "energy_j", "estimated", "duration_s", "cpu_time_s", "clock_offset_s")
_REGION_KEYS = ("name", "calls", "time_s", "energy_j", "self_j", "too_short", "left_open")
_BOUND_KEYS = ("uncertainty_j", "fitted_power_w", "fitted_low_w", "fitted_high_w")


def run_json(run: Run) -> JsonObject:
    """Returns the whole report as one JSON object."""
    return _summary(run) | {"nodes": list(_nodes(run))}


def run_json_lines(
    run: Run, track: Callable[[Iterator[JsonObject]], Iterable[JsonObject]]
) -> Iterable[str]:
    """Gives a large job one line for each node, which is quicker and needs little memory."""
    if len(run.nodes) <= _BATCH_NODES:
        return [json.dumps(run_json(run), indent=2)]
    return streamed_lines(_summary(run), {"nodes": track(_nodes(run))})


def _nodes(run: Run) -> Iterator[JsonObject]:
    sensors = _records(run.sensors, _SENSOR_KEYS)
    in_order = run.node_sensors[np.argsort(run.node_sensors["node"], kind="stable")]
    firsts = range(0, len(run.nodes), _BATCH_NODES)
    batches = np.split(in_order, np.searchsorted(in_order["node"], firsts[1:]))
    for first, batch in zip(firsts, batches, strict=False):
        rows = run.nodes[first : first + _BATCH_NODES]
        nodes = [{**node, "sensors": []} for node in _records(rows, _NODE_KEYS)]
        for sums in _records(batch, ("node", "sensor", *_SUM_KEYS)):
            node, sensor = nodes[sums.pop("node") - first], sensors[sums.pop("sensor")]
            is_integrated = sensor["unit"] == "W" and sums["energy_j"] is not None
            node["sensors"].append(sensor | sums | {"integrated": is_integrated})
        yield from nodes


def _summary(run: Run) -> JsonObject:
    order, counted = by_energy(run), counts_by_region(run)
    regions = zip(order, _records(run.regions[order], _REGION_KEYS + _BOUND_KEYS), strict=True)
    summary = {key: finite_or_none(getattr(run, key)) for key in _RUN_KEYS + _TOTAL_KEYS}
    return summary | {"regions": [row | {"counts": counted[number]} for number, row in regions]}


def _records(table: Table, keys: tuple[str, ...]) -> list[JsonObject]:
    rows = table[list(keys)].tolist()
    return [dict(zip(keys, map(finite_or_none, row), strict=True)) for row in rows]
