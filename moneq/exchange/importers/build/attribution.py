"""Attributes a node's sensors to regions from single calls, as the sampler does from timers."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from moneq.accounting.attribution import sharing_ranks
from moneq.accounting.uncertainty import SAMPLES_PER_CALL
from moneq.analysis import spans
from moneq.analysis.spans import Spans
from moneq.exchange.importers.build.energy_curve import EnergyCurve, SpanEdges
from moneq.store.read.arrays import Flags, Floats, Table, table


class Attribution(NamedTuple):
    """One sensor's part in each of a node's regions."""

    energy_j: Floats
    self_j: Floats
    errors: dict[str, Floats]  # By the fields of a RegionError.
    is_too_short: Flags


class RankCalls(NamedTuple):
    rank: int
    calls: Table
    times: Table  # Its rows of a run's `rank_regions`, which also count calls that are not kept.


class Attributor:
    """Gives out a sensor's joules. Its arrays go by the ranks that tag, and then by `regions`."""

    def __init__(self, ranks: Sequence[RankCalls], start_s: float, end_s: float) -> None:
        self.ranks = [rank.rank for rank in ranks]
        used = [rows["region"] for rank in ranks for rows in (rank.calls, rank.times)]
        self.regions = np.unique(np.concatenate([np.empty(0, int), *used]))
        count = len(self.regions)
        # A rank owns spans as each region, as each one's own, and untagged before and after its
        # last call.
        self._shape = len(ranks), 2 * count + 2
        self._calls, self._unlogged = np.zeros((2, len(ranks), count), int)
        stated_s = np.zeros((2, len(ranks), count))
        owned = [Spans(self.regions[:0], *np.empty((2, 0)))]
        for row, (_, calls, times) in enumerate(ranks):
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

            places = self.regions.searchsorted(times["region"])
            logged = np.bincount(calls["region"], minlength=count)
            self._calls[row] = np.maximum(np.bincount(places, times["calls"], count), logged)
            self._unlogged[row] = self._calls[row] - logged
            for stated, column in zip(stated_s, ("time_s", "self_s"), strict=True):
                np.maximum.at(stated[row], places, times[column])

        joined = Spans(*map(np.concatenate, zip(*owned, strict=True)))
        self._edges = SpanEdges(joined, self._shape[0] * self._shape[1])
        inside_s, own_s, self._free_s = self._parts(joined.seconds(self._edges.owners))
        lacking_s = np.maximum(stated_s - [inside_s, own_s], 0) * (self._unlogged > 0)
        fit = _ratio(self._free_s.sum(1), lacking_s[1].sum(1)).clip(max=1)[:, None]
        self._lacking_own_s = lacking_s[1] * fit
        self._lacking_inner_s = np.maximum(lacking_s[0] - self._lacking_own_s, 0)
        self._inside_s, self._own_s = inside_s + lacking_s[0], own_s + self._lacking_own_s
        self.cut_regions = self.regions[self._unlogged.any(0)]  # The run lacks some of their calls.

    def rank_regions(self) -> Table:
        row, column = np.nonzero(self._calls)
        return table(
            "rank_regions",
            len(row),
            rank=np.array(self.ranks, int)[row],
            region=self.regions[column],
            calls=self._calls[row, column],
            time_s=self._inside_s[row, column],
            self_s=self._own_s[row, column],
        )

    def curve(self, interval_s: float, is_gauge: bool) -> EnergyCurve:
        return EnergyCurve(self._edges, interval_s, is_gauge)

    def attribute(self, curve: EnergyCurve) -> Attribution:
        """Returns each region's part of a sensor, once `curve` has had all its samples."""
        by_owner = curve.finish()
        energy, own, free = self._parts(by_owner.energy_j)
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

        unresolved_j, bias_j, noise_j = (self._parts(part)[0] for part in by_owner[1:])
        # What is not seen can only have been mistaken for the rest of the run.
        unresolved_j = np.minimum(unresolved_j + guessed, total - energy)

        def share(by_rank: Floats) -> Floats:
            return np.asarray(by_rank.sum(0) / sharing_ranks(len(self.ranks)))

        errors = {
            "unresolved_j": share(unresolved_j),
            "bias_j": share(bias_j),
            "variance_j2": share(noise_j) ** 2,
        }
        shortest_s = self._calls.sum(0) * SAMPLES_PER_CALL * curve.interval_s
        return Attribution(share(energy), share(own), errors, self._inside_s.sum(0) < shortest_s)

    def _parts(self, by_owner: Floats) -> list[Floats]:
        """Splits the owners' values into those inside regions, regions' own, and untagged."""
        count = len(self.regions)
        return np.hsplit(by_owner.reshape(self._shape), [count, 2 * count])


def _ratio(top: Floats, bottom: Floats) -> Floats:
    return np.asarray(np.divide(top, bottom, out=np.zeros_like(top), where=bottom > 1e-12))
