"""Reads the log of single calls in slabs, since a large job's would not fit in memory."""

from collections.abc import Iterator

import numpy as np

from moneq.store.read.run import Run, Table, reopened


def read_calls(run: Run, start: int, end: int) -> Table:
    with reopened(run) as file:
        calls: Table = file["calls"][start:end]
        if np.any((calls["region"] < 0) | (calls["region"] >= len(run.regions))):
            raise ValueError("calls refers to a row that regions lacks")
        return calls


def call_slabs(run: Run, size: int) -> Iterator[Table]:
    start = 0
    while len(calls := read_calls(run, start, start + size)):
        yield calls
        start += size
