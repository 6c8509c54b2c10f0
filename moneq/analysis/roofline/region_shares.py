"""Attributes each row of a timeline to regions, by the rule for a node's energy."""

from collections.abc import Iterator

import numpy as np

from moneq.accounting.attribution import sharing_ranks
from moneq.accounting.uncertainty import SAMPLES_PER_CALL
from moneq.analysis import spans
from moneq.analysis.roofline.samples import RowShares
from moneq.common.text import some_of
from moneq.store.read.arrays import Floats
from moneq.store.read.run import Run

_MIN_SHARE = 1e-6  # Less is the rounding of an edge that meets a row's.


class RowAttributor:
    """Attributes the rows of one node after another. `select` goes to the next node."""

    def __init__(self, run: Run) -> None:
        self._run, self._names = run, run.regions["name"]
        self._longest_row_s = 0.0
        self._ranks: dict[int, list[int]] = {}
        for rank, node in run.rank_nodes.tolist():
            self._ranks.setdefault(node, []).append(rank)
        self._order = np.argsort(run.calls["rank"], kind="stable")
        self._callers = run.calls["rank"][self._order].astype(int)

    def select(self, node: int) -> None:
        inside = [
            spans.inside(self._run.calls[rows])
            for rank in self._ranks.get(node, ())
            if len(rows := self._order[slice(*self._callers.searchsorted([rank, rank + 1]))])
        ]
        self._stacked = spans.stacked(inside) if inside else None
        self._sharing = sharing_ranks(max(self._run.nodes["tagging_ranks"][node], len(inside)))

    def shares(self, edges_s: Floats) -> RowShares | None:
        """Returns the regions' shares of the rows between `edges_s`, if the node has calls."""
        if not self._stacked:
            return None
        (region, start_s, end_s), ranks_inside = self._stacked
        share = ranks_inside / self._sharing
        lengths_s = np.diff(edges_s)
        self._longest_row_s = max(self._longest_row_s, float(np.median(lengths_s)))
        first = edges_s[1:].searchsorted(start_s, "right")
        sizes = (edges_s[:-1].searchsorted(end_s) - first).clip(0)
        # An entry for each row that each span overlaps.
        span = np.repeat(np.arange(len(sizes)), sizes)
        row = np.arange(len(span)) + (first - np.cumsum(sizes) + sizes)[span]
        time_s = np.minimum(end_s[span], edges_s[row + 1]) - np.maximum(start_s[span], edges_s[row])
        present, owner = np.unique(region, return_inverse=True)
        cells, indices = np.unique(owner[span] * len(lengths_s) + row, return_inverse=True)
        owner, row = np.divmod(cells, len(lengths_s))
        seconds = np.bincount(indices, time_s * share[span], len(cells))
        is_kept = seconds > _MIN_SHARE * lengths_s[row]
        owner, row, names = owner[is_kept], row[is_kept], self._names[present].tolist()
        return RowShares(names, owner, row, seconds[is_kept] / lengths_s[row])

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
