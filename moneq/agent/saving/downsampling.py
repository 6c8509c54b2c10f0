"""Fits a node's timelines and single calls into its share of the job's limit."""

import math
from contextlib import suppress
from typing import NamedTuple

from moneq.agent.sampling.spool import Spool
from moneq.store import node_registry, schema, staging
from moneq.store.bundle import Document

THINNED = (
    "the timelines were thinned, to fit the job's limit. Sums are not affected. Raise "
    "MONEQ_TIMELINE_LIMIT to keep more."
)

_TIME_BYTES, _CELL_BYTES, _GAP_BYTES = 8, 12, 4


class Fit(NamedTuple):
    strides: list[int]  # For each stream, how many rows become one.
    calls: list[int]  # For each rank, how many are kept.
    is_whole: bool


def node_count(identity: Document) -> float:
    """Without MPI, as many as there would be if all had this node's ranks."""
    run = identity["run"]
    if run["nodes"] or run["ranks"]:
        return float(run["nodes"] or max(run["ranks"] / len(identity["ranks"]), 1))
    with suppress(OSError):
        return max(len(node_registry.signatures(staging.of(run))), 1)
    return 1


def share(identity: Document) -> int:
    return int(identity["run"]["settings"]["timeline_limit"] / node_count(identity))


def fit(spool: Spool, budget: int, ranks: int, has_gaps: list[bool]) -> Fit:
    """Samples and calls each get half, and what the other does not need.

    A stream's first and last row always stay.
    """
    rows = [stream.row_count for stream in spool.streams]
    widths = [
        _TIME_BYTES + len(plan.sources) * (_CELL_BYTES + _GAP_BYTES * gaps)
        for plan, gaps in zip(spool.plans, has_gaps, strict=True)
    ]
    calls = [spool.clocks.call_count(index) for index in range(ranks)]
    row_bytes = sum(count * width for count, width in zip(rows, widths, strict=True))
    call_bytes = sum(calls) * schema.row_layout("calls").size
    if row_bytes + call_bytes <= budget:
        return Fit([1] * len(rows), calls, True)

    for_rows = min(row_bytes, max(budget // 2, budget - call_bytes))
    for_calls = min(call_bytes, budget - for_rows)
    strides = [1] * len(rows)
    if for_rows < row_bytes:
        edge_bytes = 2 * sum(widths)
        kept_share = max(for_rows - edge_bytes, 0) / max(row_bytes - edge_bytes, 1)
        steps = [1 + int(max(count - 2, 0) * kept_share) for count in rows]
        strides = [max(math.ceil((n - 1) / kept), 1) for n, kept in zip(rows, steps, strict=True)]
    return Fit(strides, [count * for_calls // max(call_bytes, 1) for count in calls], False)
