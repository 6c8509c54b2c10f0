"""Charges a node's sensors to regions from single calls, by the rules in docs/numbers.md."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from moneq.accounting.uncertainty import SAMPLES_PER_CALL
from moneq.analysis import spans
from moneq.analysis.spans import Spans
from moneq.exchange.importers.build.energy_curve import Curve, Shares, edges_of
from moneq.store.read.arrays import Floats
from moneq.store.read.run import Table
from moneq.store.write.run_file import table


class Charge(NamedTuple):
    """Joules for each of a node's regions. The last three are as in `Shares`."""

    energy: Floats
    own: Floats
    blind: Floats
    bias: Floats
    noise: Floats


class Rank(NamedTuple):
    number: int
    calls: Table
    clocks: Table  # Its rows of a run's `rank_regions`, which count the calls that are not there.


class Charger:
    """Its arrays have a row for each rank that tags, and a column for each of `regions`."""

    def __init__(self, ranks: Sequence[Rank], start_s: float, end_s: float) -> None:
        self._ranks = [rank.number for rank in ranks]
        used = [rows["region"] for rank in ranks for rows in (rank.calls, rank.clocks)]
        self.regions = np.unique(np.concatenate([np.empty(0, int), *used]))
        count = len(self.regions)
        # A rank owns spans as each region, as each one's own, and untagged before and after its
        # last call.
        self._shape = len(ranks), 2 * count + 2
        self._calls, self._unlogged = np.zeros((2, len(ranks), count), int)
        stated_s, owned = (
            np.zeros((2, len(ranks), count)),
            [Spans(self.regions[:0], *np.empty((2, 0)))],
        )
        for row, (_, calls, clocks) in enumerate(ranks):
            calls = calls.copy()
            calls["region"] = self.regions.searchsorted(calls["region"])
            for edge in ("start_s", "end_s"):
                calls[edge] = calls[edge].clip(start_s, end_s)
            last_s = calls["end_s"].max(initial=start_s)
            inside, own = spans.inside(calls), spans.latest(calls, [start_s, last_s, end_s])
            untagged = 2 * count + (own.start_s >= last_s)
            owner = np.where(own.owner == spans.UNTAGGED, untagged, count + own.owner)
            for part in (inside, own._replace(owner=owner)):
                owned.append(part._replace(owner=part.owner + row * self._shape[1]))

            places = self.regions.searchsorted(clocks["region"])
            logged = np.bincount(calls["region"], minlength=count)
            self._calls[row] = np.maximum(np.bincount(places, clocks["calls"], count), logged)
            self._unlogged[row] = self._calls[row] - logged
            for stated, column in zip(stated_s, ("time_s", "self_s"), strict=True):
                np.maximum.at(stated[row], places, clocks[column])

        joined = Spans(*map(np.concatenate, zip(*owned, strict=True)))
        self._edges = edges_of(joined, self._shape[0] * self._shape[1])
        inside_s, own_s, self._free_s = self._parts(joined.seconds(self._edges.owners))
        lacking_s = np.maximum(stated_s - [inside_s, own_s], 0) * (self._unlogged > 0)
        fit = _ratio(self._free_s.sum(1), lacking_s[1].sum(1)).clip(max=1)[:, None]
        self._lacking_own_s = lacking_s[1] * fit
        self._lacking_inner_s = np.maximum(lacking_s[0] - self._lacking_own_s, 0)
        self._inside_s, self._own_s = inside_s + lacking_s[0], own_s + self._lacking_own_s

    @property
    def cut_regions(self) -> list[int]:
        return list(self.regions[self._unlogged.any(0)].tolist())

    def rank_regions(self) -> Table:
        row, column = np.nonzero(self._calls)
        return table(
            "rank_regions",
            len(row),
            rank=np.array(self._ranks, int)[row],
            region=self.regions[column],
            calls=self._calls[row, column],
            time_s=self._inside_s[row, column],
            self_s=self._own_s[row, column],
        )

    def too_short(self, interval_s: float) -> list[int]:
        shortest_s = self._calls.sum(0) * SAMPLES_PER_CALL * interval_s
        return list(self.regions[self._inside_s.sum(0) < shortest_s].tolist())

    def curve(self, interval_s: float, is_gauge: bool) -> Curve:
        return Curve(self._edges, interval_s, is_gauge)

    def charge(self, shares: Shares) -> Charge:
        energy, own, free = self._parts(shares.energy)
        total = (own.sum(1) + free.sum(1))[:, None]

        # Calls that the log lacks came after its last one, as far as there is room for them.
        lacking_s = self._lacking_own_s.sum(1)
        late_s = np.minimum(lacking_s, self._free_s[:, 1])
        taken_s = np.column_stack([lacking_s - late_s, late_s])
        watts = _ratio((taken_s * _ratio(free, self._free_s)).sum(1), lacking_s)[:, None]
        own = own + (guessed := self._lacking_own_s * watts)
        others_s = self._own_s.sum(1)[:, None] - self._own_s
        guessed += self._lacking_inner_s * _ratio(own.sum(1)[:, None] - own, others_s)
        energy = np.clip(energy + guessed, own, total)

        blind, bias, noise = (self._parts(share)[0] for share in shares[1:])
        # What is not seen can only have been mistaken for the rest of the run.
        blind = np.minimum(blind + guessed, total - energy)
        sharers = max(len(self._ranks), 1)
        return Charge(*(part.sum(0) / sharers for part in (energy, own, blind, bias, noise)))

    def _parts(self, by_owner: Floats) -> list[Floats]:
        count = len(self.regions)
        return np.hsplit(by_owner.reshape(self._shape), [count, 2 * count])


def _ratio(top: Floats, bottom: Floats) -> Floats:
    return np.asarray(np.divide(top, bottom, out=np.zeros_like(top), where=bottom > 1e-12))
