"""How much of each row of a timeline falls to each region, by the rule for a node's energy."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from moneq.accounting.uncertainty import SAMPLES_PER_CALL
from moneq.analysis import spans
from moneq.analysis.roofline.samples import Shares
from moneq.common.text import some_of
from moneq.store.read.arrays import Floats, Integers
from moneq.store.read.run import Run

_LEAST_SHARE = 1e-6  # Less is the rounding of an edge that meets a row's.


class Stretches(NamedTuple):
    """Times for which the same share of a node's tagging ranks is inside a region."""

    region: Integers
    start_s: Floats
    end_s: Floats
    share: Floats


class Regions:
    def __init__(self, run: Run) -> None:
        self._run, self._names = run, run.regions["name"]
        self._longest_row_s = 0.0
        self._ranks: dict[int, list[int]] = {}
        for rank, node in run.rank_nodes.tolist():
            self._ranks.setdefault(node, []).append(rank)
        self._order = np.argsort(run.calls["rank"], kind="stable")
        self._callers = run.calls["rank"][self._order].astype(int)

    def stretches(self, node: int) -> Stretches | None:
        inside = [
            spans.inside(self._run.calls[rows])
            for rank in self._ranks.get(node, ())
            if len(rows := self._order[slice(*self._callers.searchsorted([rank, rank + 1]))])
        ]
        if not inside:
            return None
        region, start_s, end_s = map(np.concatenate, zip(*inside, strict=True))
        region, time_s = np.tile(region, 2), np.append(start_s, end_s)
        order = np.lexsort((time_s, region))
        depth = np.cumsum(np.where(order < len(start_s), 1, -1))
        places = np.flatnonzero(depth)
        starts, ends = order[places], order[places + 1]
        sharers = max(self._run.nodes["tagging_ranks"][node], len(inside))
        return Stretches(region[starts], time_s[starts], time_s[ends], depth[places] / sharers)

    def shares(self, stretches: Stretches, edges_s: Floats) -> Shares:
        """Of the rows between `edges_s`."""
        region, start_s, end_s, share = stretches
        lengths_s = np.diff(edges_s)
        self._longest_row_s = max(self._longest_row_s, float(np.median(lengths_s)))
        first = edges_s[1:].searchsorted(start_s, "right")
        sizes = (edges_s[:-1].searchsorted(end_s) - first).clip(0)
        own = np.repeat(np.arange(len(sizes)), sizes)
        row = np.arange(len(own)) + (first - np.cumsum(sizes) + sizes)[own]
        inside_s = np.minimum(end_s[own], edges_s[row + 1]) - np.maximum(start_s[own], edges_s[row])
        present, owner = np.unique(region, return_inverse=True)
        cells, places = np.unique(owner[own] * len(lengths_s) + row, return_inverse=True)
        owner, row = np.divmod(cells, len(lengths_s))
        seconds = np.bincount(places, inside_s * share[own], len(cells))
        is_kept = seconds > _LEAST_SHARE * lengths_s[row]
        owner, row, names = owner[is_kept], row[is_kept], self._names[present].tolist()
        return Shares(names, owner, row, seconds[is_kept] / lengths_s[row])

    def warnings(self) -> Iterator[str]:
        calls, count = self._run.calls, len(self._names)
        logged = np.bincount(calls["region"], minlength=count)
        if cut := self._names[logged < self._run.regions["calls"]].tolist():
            yield (
                f"the log of single calls was cut short, so the figures of {some_of(cut)} are only "
                "of the calls that it kept, if any. Raise MONEQ_TAG_LIMIT or MONEQ_TIMELINE_LIMIT, "
                "and run again."
            )
        seconds = np.bincount(calls["region"], calls["end_s"] - calls["start_s"], count)
        if short := self._names[seconds < logged * SAMPLES_PER_CALL * self._longest_row_s].tolist():
            yield (
                f"too short for the samples: {some_of(short)}. Calls under two samples long get "
                "their neighbours' activity. Tag a longer part."
            )
