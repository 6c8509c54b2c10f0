"""Samples on their way into the file. Nodes with the same sensors share one set of datasets."""

from collections.abc import Sequence
from typing import Any

import h5py

from moneq.common.protocol import Bytes
from moneq.store.bundle import TABLES, Bundle, Document
from moneq.store.bundle_check import sensors_by_stream
from moneq.store.write.datasets import GrowingArray, Table, little_endian, to_attribute

_IDENTITY = ("backend", "name", "kind", "unit", "device", "part_of", "includes", "limits", "model")
# By their repr, since a sensor that never wraps has NaN there, which equals nothing.
_FIGURES = ("resolution", "wraps_at")


class _Timeline:
    def __init__(self, file: h5py.File, number: int, sensors: list[Document], first: int) -> None:
        self.number, self.rows = number, 0
        self.sensors = range(first, first + len(sensors))
        name, width = f"timelines/{number}", len(sensors)
        titles = [to_attribute(f"{sensor['backend']}/{sensor['name']}") for sensor in sensors]
        file.create_group(name).attrs["sensors"] = titles
        units = [to_attribute(sensor["unit"]) for sensor in sensors]
        rates = ["W" if unit == "J" else unit for unit in units]
        self._arrays = [
            GrowingArray(file, f"{name}/time_s", "<f8", ["s"]),
            GrowingArray(file, f"{name}/value", "<f8", units, width),
            GrowingArray(file, f"{name}/peak", "<f4", rates, width),
            GrowingArray(file, f"{name}/gaps", "<u4", [""] * width, width, is_sparse=True),
        ]
        self._batch: list[Sequence[Bytes]] = []

    def add(self, blocks: Sequence[Bytes], byte_order: str) -> None:
        if byte_order != "<":
            pairs = zip(blocks, self._arrays, strict=True)
            blocks = [little_endian(block, array.dtype, byte_order) for block, array in pairs]
        self._batch.append(blocks)
        self.rows += len(blocks[0]) // 8

    def flush(self, is_last: bool) -> None:
        batch, self._batch = self._batch, []
        *dense, gaps = self._arrays
        for position, array in enumerate(dense):
            array.write([blocks[position] for blocks in batch], is_last)
        # A node with no gap sends none.
        if any(len(blocks[3]) for blocks in batch):
            filled = [blocks[3] if len(blocks[3]) else bytes(len(blocks[2])) for blocks in batch]
            gaps.write(filled, is_last)
        else:
            gaps.grow(sum(len(blocks[0]) for blocks in batch) // 8, is_last)


class Timelines:
    def __init__(self, file: h5py.File, sensors: Table, streams: Table) -> None:
        file.create_group("timelines")
        self._file, self._sensors, self._streams = file, sensors, streams
        self._sensor_count = 0
        self._timelines: dict[tuple[Any, ...], _Timeline] = {}
        self._latest: tuple[bytes, list[_Timeline]] = b"", []
        self._pending: dict[_Timeline, None] = {}

    def add(self, number: int, bundle: Bundle) -> list[int]:
        """Returns the file's number for each of the node's sensors."""
        if bundle.sensors != self._latest[0]:
            found = map(self._timeline_of, sensors_by_stream(bundle.sensors))
            self._latest = bundle.sensors, list(found)
        node, start, sensors = bundle.document, len(TABLES), list[int]()
        for timeline, (samples, interval_s) in zip(self._latest[1], node["streams"], strict=True):
            first_row = timeline.rows
            timeline.add(bundle.arrays[start : start + 4], node["byte_order"])
            self._pending[timeline] = None
            self._streams.add(
                {
                    "node": number,
                    "timeline": timeline.number,
                    "first_row": first_row,
                    "rows": timeline.rows - first_row,
                    "samples_per_row": samples,
                    "interval_s": interval_s,
                }
            )
            sensors += timeline.sensors
            start += 4
        return sensors

    def flush(self, is_last: bool) -> None:
        for timeline in self._timelines.values() if is_last else self._pending:
            timeline.flush(is_last)
        self._pending = {}

    def _timeline_of(self, sensors: list[Document]) -> _Timeline:
        key = tuple(
            (*map(s.__getitem__, _IDENTITY), *(repr(s[name]) for name in _FIGURES)) for s in sensors
        )
        if key not in self._timelines:
            number = len(self._timelines)
            self._timelines[key] = _Timeline(self._file, number, sensors, self._sensor_count)
            for column, sensor in enumerate(sensors):
                self._sensors.add(sensor | {"timeline": number, "column": column})
            self._sensor_count += len(sensors)
        return self._timelines[key]
