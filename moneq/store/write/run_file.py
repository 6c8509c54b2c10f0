"""Writes a run's HDF5 file, a batch of rows at a time. Recorded and imported runs both use it."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import h5py

from moneq.common.diagnostics import Diagnostic
from moneq.common.protocol import Bytes
from moneq.store import schema
from moneq.store.bundle import StreamRate
from moneq.store.read.arrays import Table
from moneq.store.read.run import Run, reopened
from moneq.store.schema import Attributes, KindRow, NodeRow, RegionRow, SensorRow, StreamRow
from moneq.store.write.datasets import GrowingArray, table_array, to_attribute, write_table
from moneq.store.write.sink import Sink

BATCH_BYTES = 2**23


class TimelineWriter:
    """The samples of one set of sensors. Nodes that have the same ones follow each other in it."""

    def __init__(
        self, file: h5py.File, number: int, sensors: Sequence[SensorRow], first_sensor: int
    ) -> None:
        self.number, self.rows, self.stream_start = number, 0, 0
        self.sensor_numbers = range(first_sensor, first_sensor + len(sensors))
        group = f"timelines/{number}"
        names = [to_attribute(f"{sensor.backend}/{sensor.name}") for sensor in sensors]
        file.create_group(group).attrs["sensors"] = names

        def array(name: str, units: list[str], width: int) -> GrowingArray:
            dtype = schema.TIMELINE_ARRAYS[name]
            return GrowingArray(file, f"{group}/{name}", dtype, units, width, name == "gaps")

        units = [to_attribute(sensor.unit) for sensor in sensors]
        self._dense = [
            array("time_s", ["s"], 0),
            array("value", units, len(units)),
            array("peak", ["W" if unit == "J" else unit for unit in units], len(units)),
        ]
        self._gaps = array("gaps", [""] * len(units), len(units))
        self._batch: list[Sequence[Bytes]] = []

    def add(self, blocks: Sequence[Bytes]) -> None:
        self._batch.append(blocks)
        self.rows += self._rows_in(blocks)

    def flush(self, is_last: bool) -> None:
        batch, self._batch = self._batch, []
        for position, array in enumerate(self._dense):
            array.write([blocks[position] for blocks in batch], is_last)
        if any(len(blocks[-1]) for blocks in batch):
            size = self._gaps.row_bytes
            self._gaps.write([b[-1] or bytes(self._rows_in(b) * size) for b in batch], is_last)
        else:
            self._gaps.grow(sum(map(self._rows_in, batch)), is_last)

    def _rows_in(self, blocks: Sequence[Bytes]) -> int:
        return len(blocks[0]) // self._dense[0].row_bytes


class RunFileWriter:
    """Call `finish` or `abandon` in the end, and `flush` whenever `pending_bytes` is large."""

    def __init__(self, path: str) -> None:
        self._sink = Sink(path, "x+")
        # Version 1.8 has checksums for its own records, and every cluster can read it.
        self._file = h5py.File(self._sink, "w", libver=("v108", "v108"), rdcc_nbytes=0)
        self._long_tables = {name: table_array(self._file, name) for name in schema.LONG_TABLES}
        self._batches: dict[str, list[Bytes]] = {name: [] for name in schema.LONG_TABLES}
        self._timelines: dict[object, TimelineWriter] = {}
        self._unflushed: dict[TimelineWriter, None] = {}
        self.pending_bytes = 0
        # These are short, and are written at the end, when the widths of their text are known.
        self._sensors: list[SensorRow] = []
        self._streams: list[StreamRow] = []

    def copy_samples(self, run: Run) -> None:
        """Starts the file with the sensors and timelines of `run`, under the same numbers."""
        with reopened(run) as source:
            source.copy("timelines", self._file)
        self._sensors += map(SensorRow._make, run.sensors.tolist())
        self._streams += map(StreamRow._make, run.streams.tolist())

    def add_rows(self, table: str, rows: Table) -> None:
        """Adds to one of the schema's long tables."""
        data = rows.astype(self._long_tables[table].dtype, order="C", copy=False).view("u1").data
        self._batches[table].append(data)
        self.pending_bytes += len(data)

    def timeline(self, sensors: Sequence[SensorRow]) -> TimelineWriter:
        """Returns the timeline of these sensors, which is new if no node has had them yet."""
        # How often a sensor updates may differ by node. A repr lets NaN equal NaN.
        key = repr([sensor._replace(refresh_s=0) for sensor in sensors])
        if key not in self._timelines:
            number = len(self._file.require_group("timelines"))
            self._timelines[key] = TimelineWriter(self._file, number, sensors, len(self._sensors))
            self._sensors += (s._replace(timeline=number, column=i) for i, s in enumerate(sensors))
        return self._timelines[key]

    def add_samples(self, timeline: TimelineWriter, blocks: Sequence[Bytes]) -> None:
        """Adds rows, as a block for each of `schema.TIMELINE_ARRAYS`. That of gaps may be empty."""
        timeline.add(blocks)
        self._unflushed[timeline] = None
        self.pending_bytes += sum(map(len, blocks))

    def end_stream(self, timeline: TimelineWriter, node: int, rate: StreamRate) -> None:
        """Gives a node the rows that were added since the timeline's last stream ended."""
        start, timeline.stream_start = timeline.stream_start, timeline.rows
        self._streams.append(StreamRow(node, timeline.number, start, timeline.rows - start, *rate))

    def flush(self, is_last: bool = False) -> None:
        for name, batch in self._batches.items():
            array = self._long_tables[name]
            if array.has_rows or any(batch) or name not in schema.OPTIONAL_TABLES:
                array.write(batch, is_last)
            batch.clear()
        for timeline in self._timelines.values() if is_last else self._unflushed:
            timeline.flush(is_last)
        self._unflushed, self.pending_bytes = {}, 0
        self._sink.write_back()

    def finish(
        self,
        attributes: Attributes,
        nodes: Sequence[NodeRow],
        regions: Sequence[RegionRow],
        by_kind_j: Mapping[str, float],
        diagnostics: Iterable[Diagnostic],
        **others: Sequence[Sequence[Any]],
    ) -> None:
        """Writes the job's sums, and returns when the file is on the disk.

        `others` has rows for the schema's other short tables, such as `paths` and `sources`.
        """
        self.flush(is_last=True)
        file = self._file
        file.require_group("timelines")
        warnings = [schema.WarningRow(d.message(), d.code, d.severity) for d in diagnostics]
        tables: dict[str, Sequence[Sequence[Any]]] = {
            "warnings": warnings,
            "kinds": list(map(KindRow._make, by_kind_j.items())),
            "regions": regions,
            "nodes": nodes,
            "sensors": self._sensors,
            "streams": self._streams,
        }
        for name, rows in (tables | others).items():
            if rows or name not in schema.OPTIONAL_TABLES:
                write_table(file, name, rows)
        values: dict[str, Any] = {"format": schema.FORMAT, "format_version": schema.FORMAT_VERSION}
        for name, value in (values | attributes._asdict()).items():
            file.attrs[name] = to_attribute(value) if isinstance(value, str) else value
        file.close()
        self._sink.finish()

    def abandon(self) -> OSError | None:
        """Closes the file. Returns the write that failed, which HDF5 was not told of, if any."""
        with suppress(Exception):
            self._file.close()
        with suppress(OSError):
            self._sink.close()
        return self._sink.error
