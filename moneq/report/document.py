"""The JSON of `moneq report --json`. Its keys are public."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moneq.store.run import Run
from moneq.store.wording import by_energy

_SENSOR_KEYS = ("backend", "name", "kind", "unit")
_SUM_KEYS = ("counted", "energy_j", "mean", "peak", "samples", "gaps", "resets", "missed_ticks")
_NODE_KEYS = ("name", "energy_j", "estimated", "duration_s", "cpu_time_s", "clock_offset_s")
_REGION_KEYS = ("name", "calls", "time_s", "energy_j", "self_j", "too_short", "left_open")


def document(run: Run) -> dict[str, Any]:
    nodes = [{**node, "sensors": []} for node in _records(run.nodes, _NODE_KEYS)]
    sensors = _records(run.sensors, _SENSOR_KEYS)
    for sums in _records(run.node_sensors, ("node", "sensor", *_SUM_KEYS)):
        node, sensor = sums.pop("node"), sums.pop("sensor")
        is_integrated = sensors[sensor]["unit"] == "W" and sums["energy_j"] is not None
        nodes[node]["sensors"].append(sensors[sensor] | sums | {"integrated": is_integrated})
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
        "regions": _records(run.regions[by_energy(run)], _REGION_KEYS),
        "nodes": nodes,
    }


def _known(value: Any) -> Any:
    """JSON has no NaN."""
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _records(table: NDArray[np.void], keys: tuple[str, ...]) -> list[dict[str, Any]]:
    return [dict(zip(keys, map(_known, row), strict=True)) for row in table[list(keys)].tolist()]
