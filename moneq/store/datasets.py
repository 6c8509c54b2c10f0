"""Datasets that are written a batch at a time, so that the writer holds little."""

from collections.abc import Sequence
from typing import Any

import h5py
import numpy as np
from numpy.typing import DTypeLike, NDArray

from moneq import _bundle
from moneq._errors import Error
from moneq._wire import Bytes
from moneq.store.schema import TABLES, TEXT

_SMALLEST_CHUNK_BYTES, _LARGEST_CHUNK_BYTES = 2**12, 2**18


def to_utf8(text: str) -> bytes:
    """A path or an argument that was not valid text keeps its bytes as escapes."""
    return text.encode(errors="backslashreplace")


def to_attribute(text: str) -> str:
    return to_utf8(text).decode().replace("\0", "\\x00")


def little_endian(data: Bytes, dtype: np.dtype[Any], byte_order: str) -> Bytes:
    return data if byte_order == "<" else np.frombuffer(data, dtype).byteswap().tobytes()


class GrowingArray:
    """It holds no HDF5 object between writes, since a job may have thousands of these."""

    def __init__(
        self,
        file: h5py.File,
        name: str,
        dtype: DTypeLike,
        units: Sequence[str],
        width: int = 0,
        is_sparse: bool = False,
    ) -> None:
        self._file, self._name, self._units, self._is_sparse = file, name, units, is_sparse
        self.dtype = np.dtype(dtype)
        self._row_shape = (width,) if width else ()
        self.row_bytes = self.dtype.itemsize * (width or 1)
        self._written: int | None = None

    def write(self, data: Bytes | NDArray[Any], is_last: bool) -> None:
        rows = np.frombuffer(data, self.dtype).reshape(-1, *self._row_shape)
        if dataset := self.grow(len(rows), is_last):
            dataset[len(dataset) - len(rows) :] = rows

    def grow(self, rows: int, is_last: bool) -> h5py.Dataset | None:
        """By rows of zeros, which take no room. Returns the dataset if it has new rows."""
        if self._written is None and (rows or is_last):
            fewest = 1 if is_last else _SMALLEST_CHUNK_BYTES // self.row_bytes
            chunk_rows = max(min(max(rows, fewest), _LARGEST_CHUNK_BYTES // self.row_bytes), 1)
            dataset = self._file.create_dataset(
                self._name,
                (rows, *self._row_shape),
                self.dtype,
                maxshape=(None, *self._row_shape),
                chunks=(chunk_rows, *self._row_shape),
                fletcher32=True,
                compression=1 if self._is_sparse else None,
            )
            dataset.attrs["units"] = list(self._units)
            self._written = rows
        elif rows and self._written is not None:
            self._written += rows
            dataset = self._file[self._name]
            dataset.resize(self._written, axis=0)
        return dataset if rows else None


def _array(file: h5py.File, name: str, text_widths: Sequence[int] = ()) -> GrowingArray:
    columns = TABLES[name]
    dtype = [
        (c.name, h5py.string_dtype("utf-8", text_widths[i]) if c.type == TEXT else c.type)
        for i, c in enumerate(columns)
    ]
    return GrowingArray(file, name, dtype, [column.unit for column in columns])


class Table:
    """One of the schema's short tables. It is written at the end, when its widths are known."""

    def __init__(self, file: h5py.File, name: str) -> None:
        self._file, self._name = file, name
        self._columns = [column.name for column in TABLES[name]]
        self._rows: list[tuple[Any, ...]] = []

    def add(self, values: dict[str, Any]) -> None:
        """Takes a value for each column, and ignores others."""
        self._rows.append(tuple(map(values.__getitem__, self._columns)))

    def close(self) -> None:
        texts = [i for i, column in enumerate(TABLES[self._name]) if column.type == TEXT]
        columns = [[row[i] for row in self._rows] for i in range(len(self._columns))]
        widths = [1] * len(columns)
        for i in texts:
            columns[i] = list(map(to_utf8, columns[i]))
            widths[i] = max([1, *map(len, columns[i])])
        array = _array(self._file, self._name, widths)
        rows = np.empty(len(self._rows), array.dtype)
        for name, values in zip(self._columns, columns, strict=True):
            rows[name] = values
        array.write(rows, is_last=True)


class Numbering:
    """For a batch of nodes: the file's number for each of their own sensors, or regions."""

    def __init__(self) -> None:
        self._numbers: list[int] = []
        self._counts: list[int] = []

    def add(self, numbers: Sequence[int]) -> None:
        self._numbers += numbers
        self._counts.append(len(numbers))

    def translate(self, own: NDArray[Any], places: NDArray[Any], first_node: int) -> NDArray[Any]:
        """`places` has the place in the batch of each one's node."""
        counts = np.array(self._counts, int)
        if len(wrong := places[(own < 0) | (own >= counts[places])]):
            raise Error(f"on node {first_node + wrong[0]}, {_bundle.DAMAGED}")
        translated: NDArray[Any] = np.array(self._numbers, int)[
            (np.cumsum(counts) - counts)[places] + own
        ]
        return translated


class PackedTable:
    """One whose rows the nodes have packed. Many nodes' are renumbered at once."""

    def __init__(self, file: h5py.File, name: str) -> None:
        self._array = _array(file, name)
        self._batch: list[Bytes] = []

    def add(self, rows: Bytes, byte_order: str) -> None:
        """Once for each node."""
        self._batch.append(little_endian(rows, self._array.dtype, byte_order))

    def flush(self, first_node: int, numberings: dict[str, Numbering], is_last: bool) -> None:
        counts = np.array(list(map(len, self._batch)), int) // self._array.row_bytes
        places = np.repeat(np.arange(len(counts)), counts)
        rows = np.frombuffer(bytearray().join(self._batch), self._array.dtype)
        self._batch = []
        for column in rows.dtype.names or ():
            if column == "node":
                rows[column] = first_node + places
            elif column in numberings:
                rows[column] = numberings[column].translate(rows[column], places, first_node)
        self._array.write(rows, is_last)
