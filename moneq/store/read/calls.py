"""Reads the log of single calls in slabs, since a large job's would not fit in memory."""

from collections.abc import Iterator

from moneq.store.read.arrays import Table
from moneq.store.read.hdf5 import read_table
from moneq.store.read.run import Run, reopened


def read_calls(run: Run, start: int, end: int) -> Table:
    with reopened(run) as file:
        return read_table(file, "calls", slice(start, end))


def call_slabs(run: Run, size: int) -> Iterator[Table]:
    start = 0
    while len(calls := read_calls(run, start, start + size)):
        yield calls
        start += size
