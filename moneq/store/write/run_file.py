"""A run's file that is put together from tables and samples, and not from bundles."""

import math
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from moneq.common import files
from moneq.common.errors import Error, cause
from moneq.store import schema
from moneq.store.read.run import Run, Table, reopened
from moneq.store.write import datasets
from moneq.store.write.datasets import GrowingArray, to_attribute
from moneq.store.write.sink import Sink

_BATCH_BYTES = 2**22


def table(name: str, count: int, /, **values: Any) -> Table:
    """Rows as `Run` has them. A column that is not given is NaN, zero or empty."""
    rows = _blank_row(name).repeat(count)
    for column in values.keys() & (rows.dtype.names or ()):
        rows[column] = values[column]
    return rows


@cache
def _blank_row(name: str) -> Table:
    columns = schema.TABLES[name]
    blanks = tuple({schema.TEXT: "", "<f8": math.nan}.get(c.type, 0) for c in columns)
    return np.array([blanks], [(c.name, "O" if c.type == schema.TEXT else c.type) for c in columns])


class Draft:
    """It starts with the sensors and samples of `base`, under the same numbers."""

    def __init__(self, file: h5py.File, base: Run | None) -> None:
        self._file = file
        self._batches: dict[GrowingArray, list[bytes]] = {}
        self._batch_bytes = 0
        self._texts: dict[str, datasets.Table] = {}
        self._numbers: dict[str, GrowingArray] = {}
        for name, columns in schema.TABLES.items():
            if any(column.type == schema.TEXT for column in columns):
                self._texts[name] = datasets.Table(file, name)
            else:
                units = [column.unit for column in columns]
                self._numbers[name] = self._array(name, table(name, 0).dtype, units)
        self._timelines: dict[int, list[GrowingArray]] = {}
        self.timeline_rows: dict[int, int] = {}
        self._sensors = 0
        if not base:
            file.create_group("timelines")
            return
        with reopened(base) as source:
            source.copy("timelines", file)
        self.add("sensors", base.sensors)
        self.add("streams", base.streams)
        self._sensors = len(base.sensors)

    def add(self, name: str, rows: Table) -> None:
        if name in self._numbers:
            self._append(self._numbers[name], rows)
            return
        for row in rows.tolist():
            self._texts[name].add(dict(zip(rows.dtype.names or (), row, strict=True)))

    def add_timeline(self, sensors: Table) -> tuple[int, range]:
        """Returns its number, and those of its sensors."""
        number, width = len(self._file["timelines"]), len(sensors)
        sensors["timeline"], sensors["column"] = number, range(width)
        self.add("sensors", sensors)
        self._sensors += width
        name, units = f"timelines/{number}", sensors["unit"].tolist()
        titles = [to_attribute("/".join(names)) for names in sensors[["backend", "name"]].tolist()]
        self._file.create_group(name).attrs["sensors"] = titles
        self.timeline_rows[number] = 0
        self._timelines[number] = [
            self._array(f"{name}/time_s", "<f8", ["s"]),
            self._array(f"{name}/value", "<f8", units, width),
            self._array(f"{name}/peak", "<f4", ["W" if u == "J" else u for u in units], width),
            self._array(f"{name}/gaps", "<u4", [""] * width, width, True),
        ]
        return number, range(self._sensors - width, self._sensors)

    def add_samples(self, timeline: int, arrays: Sequence[NDArray[Any]]) -> None:
        """Its `time_s`, `value`, `peak` and `gaps`."""
        self.timeline_rows[timeline] += len(arrays[0])
        for array, rows in zip(self._timelines[timeline], arrays, strict=True):
            self._append(array, rows)

    def finish(self, facts: Mapping[str, Any]) -> None:
        self._flush(is_last=True)
        for rows in self._texts.values():
            rows.close()
        texts = {key: to_attribute(fact) for key, fact in facts.items() if isinstance(fact, str)}
        version = {"format": schema.FORMAT, "format_version": schema.FORMAT_VERSION}
        self._file.attrs.update({**facts, **texts, **version})

    def _array(self, *description: Any) -> GrowingArray:
        array = GrowingArray(self._file, *description)
        self._batches[array] = []
        return array

    def _append(self, array: GrowingArray, rows: NDArray[Any]) -> None:
        self._batches[array].append(data := rows.astype(array.dtype, copy=False).tobytes())
        self._batch_bytes += len(data)
        if self._batch_bytes >= _BATCH_BYTES:
            self._flush(is_last=False)

    def _flush(self, is_last: bool) -> None:
        for array, batch in self._batches.items():
            if batch or is_last:
                array.write(batch, is_last)
                batch.clear()
        self._batch_bytes = 0


@contextmanager
def workplace(output: str) -> Iterator[str]:
    """A folder beside the output, since that of temporary files is often in memory."""
    if output.endswith("/") or (os.path.exists(output) and not os.path.isfile(output)):
        raise Error(f"{output} is not a plain file. Give the name of a file to write.")
    try:
        beside = os.path.dirname(os.path.realpath(output))
        with tempfile.TemporaryDirectory(prefix=".moneq-", dir=beside) as folder:
            yield folder
    except OSError as error:
        raise Error(f"cannot write {output} ({cause(error)}). Name another place.") from None


@contextmanager
def drafting(path: str, base: Run | None) -> Iterator[Draft]:
    with Sink(path, "x+") as sink:
        file = h5py.File(sink, "w", libver=("v108", "v108"), rdcc_nbytes=0)
        try:
            yield Draft(file, base)
        except BaseException:
            with suppress(Exception):
                file.close()
            sink.check()
            raise
        file.close()
        sink.finish()


def publish(draft: str, output: str) -> str | None:
    """Returns the numbered name that an earlier file has moved to."""
    output, moved = os.path.realpath(output), None
    while not files.move_if_free(draft, output):
        with suppress(FileNotFoundError):  # Another import has just moved it.
            moved = files.move_to_free_name(output, output)
    return moved
