"""The job's call tree, which grows with the number of different paths and not with the nodes."""

import numpy as np

from moneq.accounting.call_tree import TOP
from moneq.store.read.arrays import Floats, Integers, Table, table

_AT_THE_TOP = -1


class PathTotals:
    def __init__(self) -> None:
        # These are sorted by key. The rows have no parent or energy until the end.
        self._keys, self._parent_keys = np.empty(0, np.int64), np.empty(0, np.int64)
        self._rows = table("paths", 0)

    def add(self, rows: Table) -> None:
        """Adds rows that have the fields of `accounting.call_tree.PathSums`."""
        keys = np.ascontiguousarray(rows["key"])
        if (is_new := (places := self._find(keys)) < 0).any():
            self._insert(rows[is_new])
            places = self._find(keys)
        np.add.at(self._rows["calls"], places, rows["calls"])
        np.fmax.at(self._rows["time_s"], places, rows["time_s"])
        _add_known_at(self._rows["self_j"], places, rows["self_j"])

    def table(self) -> Table:
        """Returns the table `paths`: one level after another, each by parent and then by region."""
        parents = np.where(self._parent_keys == TOP, _AT_THE_TOP, self._find(self._parent_keys))
        rows, levels = self._rows.copy(), []
        numbers = np.full(len(rows), _AT_THE_TOP)  # In the result.
        done = 0
        while len(left := np.flatnonzero(numbers < 0)):
            level = left[(parents[left] < 0) | (numbers[parents[left]] >= 0)]
            if not len(level):  # Only damaged data has a loop. Its energy still counts.
                level, parents[left] = left, _AT_THE_TOP
            rows["parent"][level] = np.where(parents[level] < 0, -1, numbers[parents[level]])
            level = level[np.lexsort((rows["region"][level], rows["parent"][level]))]
            numbers[level] = done + np.arange(len(level))
            levels.append(level)
            done += len(level)
        rows["energy_j"] = rows["self_j"]
        for level in reversed(levels):
            inner = level[parents[level] >= 0]
            _add_known_at(rows["energy_j"], parents[inner], rows["energy_j"][inner])
        return rows[np.argsort(numbers)]

    def _find(self, keys: Integers) -> Integers:
        """Returns where each key is, or -1."""
        if not len(self._keys):
            return np.full(len(keys), -1)
        places = self._keys.searchsorted(keys).clip(max=len(self._keys) - 1)
        return np.where(self._keys[places] == keys, places, -1)

    def _insert(self, rows: Table) -> None:
        keys, first = np.unique(rows["key"], return_index=True)
        places, rows = self._keys.searchsorted(keys), rows[first]
        self._keys = np.insert(self._keys, places, keys)
        self._parent_keys = np.insert(self._parent_keys, places, rows["parent_key"])
        self._rows = np.insert(self._rows, places, table("paths", len(rows), region=rows["region"]))


def _add_known_at(sums: Floats, places: Integers, more: Floats) -> None:
    """Adds in place. NaN means "not measured", which is neither zero nor spoils a sum."""
    if (is_unknown := np.isnan(more)).any():
        places, more = places[~is_unknown], more[~is_unknown]
    has_more = np.bincount(places, minlength=len(sums)) > 0
    sums[has_more & np.isnan(sums)] = 0.0
    with np.errstate(all="ignore"):
        sums += np.bincount(places, more, len(sums))
