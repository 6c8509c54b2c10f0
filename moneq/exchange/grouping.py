"""Finds the rows of one node or rank in a long table."""

from collections.abc import Callable

import numpy as np

from moneq.store.read.arrays import Table


def grouped(rows: Table, column: str) -> Callable[[int], Table]:
    """Returns a function that gives the rows with one value in `column`."""
    rows = rows[np.argsort(rows[column], kind="stable")]
    keys = rows[column].astype(int)
    return lambda key: rows[slice(*keys.searchsorted([key, key + 1]))]
