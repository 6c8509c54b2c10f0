"""The call tree as reports show it, however much of it is left out."""

from types import SimpleNamespace

import numpy as np
import pytest
from seeds import seeds

from moneq.analysis.call_paths import tree_rows
from moneq.store.read.arrays import table


def random_paths(chance, count):
    """Each path is its own region. Many have no self, and so tie with their only child."""
    parents = [int(chance.integers(-1, row)) for row in range(count)]
    self_j = chance.exponential(10, count) * (chance.random(count) < 0.6)
    energy_j = self_j.copy()
    for row in reversed(range(count)):
        if parents[row] >= 0:
            energy_j[parents[row]] += energy_j[row]
    columns = {"parent": parents, "region": range(count), "time_s": chance.random(count)}
    return table("paths", count, energy_j=energy_j, self_j=self_j, **columns)


@seeds(200, quick=30)
def test_a_tree_of_any_size_keeps_the_costliest_paths_and_still_adds_up(seed):
    chance = np.random.default_rng(seed)
    paths, most = random_paths(chance, int(chance.integers(1, 80))), int(chance.integers(1, 60))
    rows = list(tree_rows(SimpleNamespace(paths=paths), most))
    shown = [row.region for row in rows if row.region is not None]
    assert len(shown) == min(most, len(paths))
    assert len(rows) <= 2 * most + 1
    assert sum(row.paths for row in rows) == len(paths)
    assert paths["energy_j"][shown].min() >= np.delete(paths["energy_j"], shown).max(initial=0)

    above, below_j = [], {-1: 0.0}
    for row in rows:
        parent = above[row.depth - 1] if row.depth else -1
        below_j[parent] += row.energy_j
        if row.region is not None:
            assert paths["parent"][row.region] == parent
            above, below_j[row.region] = [*above[: row.depth], row.region], row.self_j
    assert below_j.pop(-1) == pytest.approx(paths["self_j"].sum())
    assert list(below_j.values()) == pytest.approx(paths["energy_j"][list(below_j)])


def test_paths_with_no_energy_go_by_their_time():
    paths = table("paths", 3, parent=[-1, -1, 1], region=range(3), time_s=[1, 3, 2])
    rows = tree_rows(SimpleNamespace(paths=paths), 2)
    assert [(row.depth, row.region) for row in rows] == [(0, 1), (1, 2), (0, None)]
