"""Gives a finished file its name. It replaces only a poorer file of the same run."""

import os

import numpy as np

from moneq.common import files
from moneq.common.errors import Error
from moneq.store.read.run import Run

_Worth = tuple[float, bool, int]
_NOTHING: _Worth = (-1.0, False, 0)


def place(draft: Run, output: str) -> tuple[Run, str, bool]:
    """Returns the run's best file, its path, and whether that is the draft."""
    for path in files.numbered_names(output):
        if files.move_if_free(draft.path, path):
            break
        try:
            earlier = Run(path)
            if earlier.run_id != draft.run_id:
                continue
            old, new = _worth(earlier), _worth(draft)
        except Error:
            continue
        if _covers(old, new):
            os.unlink(draft.path)
            return earlier, path, False
        if _covers(new, old):
            os.replace(draft.path, os.path.realpath(path))
            break
    return draft, path, True


def _covers(one: dict[int, _Worth], other: dict[int, _Worth]) -> bool:
    return all(one.get(rank, _NOTHING) >= worth for rank, worth in other.items())


def _worth(run: Run) -> dict[int, _Worth]:
    """How much it has of each node. That is known by its lowest rank, as rows may differ."""
    rows = np.bincount(run.streams["node"], run.streams["rows"], len(run.nodes))
    lowest = {node: rank for rank, node in sorted(run.rank_nodes.tolist(), reverse=True)}
    return {
        lowest[number]: (duration_s, is_complete, int(rows[number]))
        for number, (duration_s, is_complete) in enumerate(
            run.nodes[["duration_s", "complete"]].tolist()
        )
        if number in lowest and duration_s >= 0
    }
