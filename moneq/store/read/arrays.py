"""The numpy arrays that a run's tables and samples are held in."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moneq.store import schema

Floats = NDArray[np.float64]
Integers = NDArray[np.integer[Any]]
Flags = NDArray[np.bool_]
Table = NDArray[np.void]  # The rows of one of the schema's tables, with text as `str`.


def table(name: str, count: int, /, **columns: Any) -> Table:
    """Returns `count` rows of a table. A column that is not given has its default."""
    rows = _default_row(schema.TABLES[name]).repeat(count)
    for column, values in columns.items():
        rows[column] = values
    return rows


@cache
def _default_row(columns: tuple[schema.Column, ...]) -> Table:
    dtype = [(c.name, "O" if c.type == schema.TEXT else c.type) for c in columns]
    return np.array([tuple(column.default for column in columns)], dtype)
