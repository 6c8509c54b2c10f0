"""Datasets that are written a batch at a time, so that the writer holds little."""

from collections.abc import Sequence
from typing import Any

import h5py
import numpy as np
from numpy.typing import DTypeLike, NDArray

from moneq.store.schema import TABLES, TEXT

_BATCH_BYTES = 2**22
_BATCH_ROWS = 2**15
_CHUNK_BYTES = 2**18


def to_utf8(text: str) -> bytes:
    """A path or an argument that was not valid text keeps its bytes as escapes."""
    return text.encode(errors="backslashreplace")


class GrowingArray:
    def __init__(
        self, group: h5py.Group, name: str, dtype: DTypeLike, units: Sequence[str], width: int = 0
    ) -> None:
        self._group, self._name, self._units = group, name, units
        self._batch = [np.empty((0, width) if width else 0, dtype)]
        self._batch_bytes = 0
        self._dataset: h5py.Dataset | None = None
        self.rows = 0

    def append(self, rows: NDArray[Any]) -> None:
        self._batch.append(rows.astype(self._batch[0].dtype))
        self._batch_bytes += rows.nbytes
        self.rows += len(rows)
        if self._batch_bytes >= _BATCH_BYTES:
            self.flush()

    def flush(self) -> None:
        empty = self._batch[0]
        rows = np.concatenate(self._batch)
        self._batch, self._batch_bytes = [empty], 0
        if self._dataset is None:
            row_shape = empty.shape[1:]
            row_bytes = empty.itemsize * int(np.prod(row_shape))
            self._dataset = self._group.create_dataset(
                self._name,
                data=rows,
                dtype=empty.dtype,
                maxshape=(None, *row_shape),
                chunks=(max(min(len(rows), _CHUNK_BYTES // row_bytes), 1), *row_shape),
                fletcher32=True,
            )
            self._dataset.attrs["units"] = list(self._units)
        elif len(rows):
            self._dataset.resize(self.rows, axis=0)
            self._dataset[self.rows - len(rows) :] = rows


class Table:
    """One of the schema's tables. Those with text are short, and are written at the end."""

    def __init__(self, file: h5py.File, name: str) -> None:
        self._file, self._name, self._columns = file, name, TABLES[name]
        self._has_text = any(column.type == TEXT for column in self._columns)
        self._pending: list[tuple[Any, ...]] = []
        self._array: GrowingArray | None = None

    def add(self, **values: object) -> None:
        """Takes a value for each column, and ignores others."""
        self._pending.append(tuple([values[column.name] for column in self._columns]))
        if len(self._pending) >= _BATCH_ROWS and not self._has_text:
            self._convert_pending()

    def add_columns(self, length: int, **values: object) -> None:
        rows = np.empty(length, self._dtype())
        for name, value in values.items():
            rows[name] = value
        self._append(rows)

    def close(self) -> None:
        self._convert_pending()
        assert self._array is not None
        self._array.flush()

    def _convert_pending(self) -> None:
        if self._has_text:
            self._pending = [
                tuple(to_utf8(value) if isinstance(value, str) else value for value in row)
                for row in self._pending
            ]
        self._append(np.array(self._pending, self._dtype()))
        self._pending = []

    def _append(self, rows: NDArray[Any]) -> None:
        if self._array is None:
            units = [column.unit for column in self._columns]
            self._array = GrowingArray(self._file, self._name, rows.dtype, units)
        self._array.append(rows)

    def _dtype(self) -> np.dtype[Any]:
        def text_type(index: int) -> Any:
            return h5py.string_dtype("utf-8", max([1, *(len(row[index]) for row in self._pending)]))

        return np.dtype(
            [
                (column.name, text_type(index) if column.type == TEXT else column.type)
                for index, column in enumerate(self._columns)
            ]
        )
