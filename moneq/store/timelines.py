"""Samples on their way into the file. Nodes with the same sensors share one set of datasets."""

from typing import Any, NamedTuple

import h5py
import numpy as np

from moneq.store.datasets import GrowingArray, Table

_IDENTITY = ("backend", "name", "kind", "unit", "device", "part_of", "limits", "resolution")


class Placed(NamedTuple):
    timeline: int
    first_sensor: int  # The row of `sensors` that describes column 0.
    first_row: int
    rows: int


class _Timeline:
    def __init__(self, group: h5py.Group, units: list[str], number: int, first_sensor: int) -> None:
        self.number, self.first_sensor = number, first_sensor
        width, rates = len(units), ["W" if unit == "J" else unit for unit in units]
        self.time_s = GrowingArray(group, "time_s", "<f8", ["s"])
        self.cells = {
            "value": GrowingArray(group, "value", "<f8", units, width),
            "peak": GrowingArray(group, "peak", "<f4", rates, width),
            "gaps": GrowingArray(group, "gaps", "<u4", [""] * width, width),
        }


class Timelines:
    def __init__(self, file: h5py.File, sensors: Table) -> None:
        self._group = file.create_group("timelines")
        self._sensors = sensors
        self._sensor_count = 0
        self._timelines: dict[tuple[Any, ...], _Timeline] = {}

    def add(
        self, sensors: list[dict[str, Any]], data: memoryview, byte_order: str, origin_ns: int
    ) -> Placed:
        timeline = self._timeline_of(sensors)
        # The layout of the sampler's rows, in moneq/_sampler_parts/timeline.pxi.
        cell = [("value", "f8"), ("peak", "f4"), ("gaps", "u4")]
        row = np.dtype([("time_ns", "i8"), ("cells", cell, (len(sensors),))])
        rows = np.frombuffer(data, row.newbyteorder("<" if byte_order == "<" else ">"))
        placed = Placed(timeline.number, timeline.first_sensor, timeline.time_s.rows, len(rows))
        timeline.time_s.append((rows["time_ns"] - origin_ns) * 1e-9)
        for name, array in timeline.cells.items():
            array.append(rows["cells"][name])
        return placed

    def close(self) -> None:
        for timeline in self._timelines.values():
            for array in (timeline.time_s, *timeline.cells.values()):
                array.flush()

    def _timeline_of(self, sensors: list[dict[str, Any]]) -> _Timeline:
        # repr, since a sensor that never wraps has NaN there, which equals nothing.
        key = tuple((*map(s.__getitem__, _IDENTITY), repr(s["wraps_at"])) for s in sensors)
        if key not in self._timelines:
            number = len(self._timelines)
            group = self._group.create_group(str(number))
            group.attrs["sensors"] = [f"{s['backend']}/{s['name']}" for s in sensors]
            units = [sensor["unit"] for sensor in sensors]
            self._timelines[key] = _Timeline(group, units, number, self._sensor_count)
            for column, sensor in enumerate(sensors):
                self._sensors.add(**sensor, timeline=number, column=column)
            self._sensor_count += len(sensors)
        return self._timelines[key]
