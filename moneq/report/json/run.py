"""The JSON of `moneq report --json`. Its keys are public."""

import json
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moneq.store.read import counts
from moneq.store.read.run import Run
from moneq.store.summary import by_energy

_Record = dict[str, Any]

_BATCH_NODES = 256
_SENSOR_KEYS = ("backend", "name", "kind", "unit")
_SUM_KEYS = ("counted", "energy_j", "mean", "peak", "samples", "gaps", "resets", "missed_ticks")
_NODE_KEYS = ("name", "energy_j", "estimated", "duration_s", "cpu_time_s", "clock_offset_s")
_REGION_KEYS = (
    *("name", "calls", "time_s", "energy_j", "self_j", "too_short", "left_open", "uncertainty_j"),
    *("fitted_power_w", "fitted_low_w", "fitted_high_w"),
)


def document(run: Run) -> dict[str, Any]:
    return _summary(run) | {"nodes": list(_nodes(run))}


def json_lines(run: Run, track: Callable[[Iterator[_Record]], Iterable[_Record]]) -> Iterator[str]:
    """A large job gets one line for each node, which is quicker and needs little memory."""
    if len(run.nodes) <= _BATCH_NODES:
        yield json.dumps(document(run), indent=2)
        return
    yield json.dumps(_summary(run), indent=2).removesuffix("\n}") + ',\n  "nodes": ['
    for number, node in enumerate(track(_nodes(run)), 1):
        yield f"    {json.dumps(node)}{',' * (number < len(run.nodes))}"
    yield "  ]\n}"


def _nodes(run: Run) -> Iterator[_Record]:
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


def _summary(run: Run) -> _Record:
    order, counted = by_energy(run), counts.by_region(run)
    regions = zip(order, _records(run.regions[order], _REGION_KEYS), strict=True)
    return {
        "complete": run.complete,
        "estimated": run.estimated,
        "missing": run.missing,
        "command": run.command,
        "ranks": run.ranks,
        "duration_s": run.duration_s,
        "energy_j": _known(run.energy_j),
        "untagged_j": _known(run.untagged_j),
        "by_kind_j": run.by_kind_j,
        "warnings": run.warnings,
        "regions": [region | {"counts": counted[number]} for number, region in regions],
    }


def _known(value: Any) -> Any:
    """JSON has no NaN."""
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _records(table: NDArray[np.void], keys: tuple[str, ...]) -> list[dict[str, Any]]:
    return [dict(zip(keys, map(_known, row), strict=True)) for row in table[list(keys)].tolist()]
