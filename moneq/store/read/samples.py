"""Reads the timelines of many nodes, in large slabs and bounded memory."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from moneq.store.read.run import Run, Timeline, power_of, read_rows

_SLAB_CELLS = 2**20


class Samples(NamedTuple):
    """One stream of one node. The arrays other than `time_s` have a column for each sensor."""

    node: int
    sensors: NDArray[np.intp]  # Rows of `Run.sensors`.
    units: list[str]
    time_s: NDArray[np.float64]
    value: NDArray[np.float64]
    peak: NDArray[np.float32]
    gaps: NDArray[np.uint32]

    def timeline(self, column: int) -> Timeline:
        unit, value, peak = self.units[column], self.value[:, column], self.peak[:, column]
        power_w = power_of(unit, self.time_s, value, peak)
        return Timeline(unit, self.time_s, value, power_w, peak, self.gaps[:, column])


def samples(run: Run, nodes: Collection[int] | None = None) -> Iterator[Samples]:
    """Yields the streams in the order of the file, which is by timeline and then by node."""
    streams = run.streams
    if nodes is not None:
        streams = streams[np.isin(streams["node"], list(nodes))]
    for timeline in np.unique(streams["timeline"]).tolist():
        sensors = np.flatnonzero(run.sensors["timeline"] == timeline)
        sensors = sensors[np.argsort(run.sensors["column"][sensors])]
        units = run.sensors["unit"][sensors].tolist()
        own = streams[streams["timeline"] == timeline]
        slab_rows = _SLAB_CELLS // max(len(sensors), 1)
        for slab in np.split(own, np.flatnonzero(np.diff(own["first_row"] // slab_rows)) + 1):
            start, end = slab["first_row"].min(), (slab["first_row"] + slab["rows"]).max()
            arrays = read_rows(run, timeline, slice(start, end), slice(None))
            for node, first, rows in slab[["node", "first_row", "rows"]].tolist():
                own_rows = slice(first - start, first - start + rows)
                yield Samples(node, sensors, units, *(array[own_rows] for array in arrays))
