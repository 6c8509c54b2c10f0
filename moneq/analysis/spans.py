"""A rank's calls as stretches of time: those inside each region, and those that are its own."""

from typing import NamedTuple

import numpy as np

from moneq.store.read.arrays import Floats, Integers
from moneq.store.read.run import Table

UNTAGGED = -1


class Spans(NamedTuple):
    owner: Integers
    start_s: Floats
    end_s: Floats

    def seconds(self, owners: int) -> Floats:
        return np.bincount(self.owner, self.end_s - self.start_s, owners).astype(float)


def inside(calls: Table) -> Spans:
    """By region. One that is inside itself, or open on two threads, counts once."""
    region = np.tile(calls["region"], 2)
    time_s = np.concatenate([calls["start_s"], calls["end_s"]])
    order = np.lexsort((time_s, region))  # It is stable, so starts go before ends.
    is_start = order < len(calls)
    depth = np.cumsum(np.where(is_start, 1, -1))
    starts, ends = order[is_start & (depth == 1)], order[depth == 0]
    return Spans(region[starts], time_s[starts], time_s[ends])


def latest(calls: Table, breaks_s: list[float]) -> Spans:
    """All the time, by the region that was opened last or as UNTAGGED. No span crosses a break."""
    calls = calls[np.lexsort((-calls["end_s"], calls["start_s"]))]
    edges_s = np.unique(np.concatenate([calls["start_s"], calls["end_s"], breaks_s]))
    first, after = edges_s.searchsorted(calls["start_s"]), edges_s.searchsorted(calls["end_s"])
    # Each call marks two blocks of 2**level spans that cover it. Blocks pass marks to their halves.
    levels = np.frexp(after - first)[1] - 1
    newest = np.full(len(edges_s) - 1, UNTAGGED)
    for level in range(levels.max(initial=-1), -1, -1):
        size, own = 2**level, np.flatnonzero(levels == level)
        newest[size:] = np.maximum(newest[size:], newest[:-size])
        np.maximum.at(newest, first[own], own)
        np.maximum.at(newest, after[own] - size, own)
    return Spans(np.append(calls["region"], UNTAGGED)[newest], edges_s[:-1], edges_s[1:])
