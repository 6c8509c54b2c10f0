"""Groups a run's nodes by the power sensors that they have, so that each layout is judged once."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from moneq.analysis.validate.alternative_totals import DECLARED, Sensor, Sensors
from moneq.analysis.validate.pair_curves import Floats
from moneq.analysis.validate.pairing import Layout
from moneq.store.read.run import Run, Table


class Group(NamedTuple):
    """Nodes with the same sensors."""

    layout: Layout
    nodes: NDArray[np.intp]
    columns: dict[int, int]  # By sensor.
    sums: Table  # Rows of `Run.node_sensors`, as nodes x sensors.

    def of(self, sensors: Sensors, field: str) -> Floats:
        return self.sums[field][:, [self.columns[sensor.number] for sensor in sensors]]


def groups_of(run: Run) -> Iterator[Group]:
    sums = run.node_sensors[~np.isnan(run.node_sensors["energy_j"])]
    sums = sums[np.argsort(sums["node"], kind="stable")]
    states = np.column_stack([sums["sensor"], sums["counted"], sums["energy_j"] > 0])
    nodes, firsts, counts = np.unique(sums["node"], return_index=True, return_counts=True)
    alike: dict[bytes, list[int]] = {}
    for place, (first, count) in enumerate(zip(firsts.tolist(), counts.tolist(), strict=True)):
        alike.setdefault(states[first : first + count].tobytes(), []).append(place)
    declared = run.sensors[DECLARED].tolist()
    for places in alike.values():
        rows = firsts[places][:, None] + np.arange(counts[places[0]])
        sensors = [
            Sensor._make((number, *declared[number], bool(is_counted), bool(is_alive)))
            for number, is_counted, is_alive in states[rows[0]].tolist()
        ]
        columns = {sensor.number: column for column, sensor in enumerate(sensors)}
        yield Group(Layout(sensors), nodes[places], columns, sums[rows])
