"""Puts a run's call paths in the order of an indented tree, and cuts that down to a size."""

import heapq
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from moneq.store.read.arrays import Table
from moneq.store.read.run import Run

_TOP = -1


class TreeRow(NamedTuple):
    """One call path, or the paths under one parent that were left out."""

    depth: int
    region: int | None  # None for the paths that were left out.
    paths: int  # How many the row stands for, with those below them.
    calls: int
    time_s: float
    energy_j: float
    self_j: float


def is_nested(run: Run) -> bool:
    """Returns whether the tree has any row that the table of regions lacks."""
    return bool((run.paths["parent"] != _TOP).any())


def tree_rows(run: Run, most: int | None = None) -> Iterator[TreeRow]:
    """Yields each of the `most` costliest paths before its children, the costliest child first.

    A last child stands for its siblings that are left out, so the rows' `self_j` still add up.
    """
    paths = run.paths
    by_cost = np.lexsort((-paths["time_s"], -np.nan_to_num(paths["energy_j"])))
    children: dict[int, list[int]] = {}
    for row, parent in zip(by_cost.tolist(), paths["parent"][by_cost].tolist(), strict=True):
        children.setdefault(parent, []).append(row)
    shown = _costliest(children, np.argsort(by_cost).tolist(), len(paths) if most is None else most)
    figures, sizes = paths[["calls", "time_s", "energy_j", "self_j"]], _subtree_sizes(paths)

    def below(parent: int, depth: int) -> Iterator[TreeRow]:
        own = children.get(parent, [])
        for row in filter(shown.__contains__, own):
            yield TreeRow(depth, int(paths["region"][row]), 1, *figures[row].item())
            yield from below(row, depth + 1)
        if rest := [row for row in own if row not in shown]:
            energy_j, count = float(paths["energy_j"][rest].sum()), sum(sizes[row] for row in rest)
            yield TreeRow(depth, None, count, 0, math.nan, energy_j, energy_j)

    return below(_TOP, 0)


def _costliest(children: dict[int, list[int]], places: list[int], most: int) -> set[int]:
    """Returns the paths that are first by `places`, and never one without its parent."""
    chosen: set[int] = set()
    candidates = [(places[row], row) for row in children.get(_TOP, ())]  # Sorted, and so a heap.
    while candidates and len(chosen) < most:
        _, row = heapq.heappop(candidates)
        chosen.add(row)
        for child in children.get(row, ()):
            heapq.heappush(candidates, (places[child], child))
    return chosen


def _subtree_sizes(paths: Table) -> list[int]:
    sizes = [1] * len(paths)
    for row, parent in reversed(list(enumerate(paths["parent"].tolist()))):
        if parent != _TOP:
            sizes[parent] += sizes[row]
    return sizes
