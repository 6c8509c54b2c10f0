"""The regions of an imported file: first those of the run that the log goes into, then its own."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from moneq.accounting.uncertainty import FittedPower
from moneq.common.diagnostics import Code, Diagnostic
from moneq.common.text import some_of
from moneq.exchange.importers.build.attribution import Attribution
from moneq.exchange.importers.log import Log
from moneq.store.read.arrays import Floats, Integers, Table
from moneq.store.read.run import Run
from moneq.store.schema import RegionRow
from moneq.store.write.job_totals import JobTotals

_DOUBTS = ("uncertainty_j", "apportioned_j", *FittedPower._fields)
_ROUNDING = 1e-9


class Regions:
    """`numbers` has the file's number for each of the log's regions, or -1 if the run has it."""

    def __init__(self, log: Log, run: Run | None, totals: JobTotals) -> None:
        self._totals = totals
        self._recorded = list(map(RegionRow._make, run.regions.tolist())) if run else []
        taken = {region.name for region in self._recorded}
        self._doubled = [name for name in log.regions if name in taken]
        # Each starts with what no node adds to it.
        rows = [
            RegionRow(r.name, r.calls, r.time_s, left_open=r.left_open, kind=r.kind)
            for r in self._recorded
        ]
        rows += (RegionRow(name) for name in log.regions if name not in taken)
        self._names = [row.name for row in rows]
        numbers = {row.name: totals.add_region(row) for row in rows}
        self.numbers = np.array([-1 if n in taken else numbers[n] for n in log.regions], int)
        # Which still have joules that the run gave them, which have some from single calls, and
        # which lack some of those calls.
        self.is_kept, self._is_attributed, self.is_cut = np.zeros((3, len(rows)), bool)
        self._kept_j, self.kept_self_j = np.zeros((2, len(rows)))

    def add(self, number: int, **columns: Any) -> None:
        """Adds a node's part in some columns of a region to the job's sums."""
        self._totals.add_region(RegionRow(self._names[number], **columns))

    def sums(self, rows: Table, column: str) -> Floats:
        """Returns the sum of a column for each region."""
        return np.bincount(rows["region"], rows[column], len(self._names)).astype(float)

    def keep(self, rows: Table) -> None:
        """Takes the rows of a run's `sensor_regions` that are still counted."""
        self.is_kept[rows["region"]] = True
        self._kept_j += self.sums(rows, "energy_j")
        self.kept_self_j += self.sums(rows, "self_j")
        for number in np.unique(rows["region"]).tolist():
            if self._recorded[number].too_short:
                self.add(number, too_short=True)

    def add_attributed(self, regions: Integers, attribution: Attribution) -> None:
        """Adds the doubts about a counted sensor that was attributed from single calls."""
        self._is_attributed[regions] = True
        self._totals.add_errors(regions, attribution.errors)
        doubts = regions, attribution.apportioned_j, attribution.is_too_short
        for number, joules, is_too_short in zip(*(own.tolist() for own in doubts), strict=True):
            self.add(number, apportioned_j=joules, too_short=is_too_short)

    def add_node(self, node_regions: Table, followed_j: Floats, rank_regions: Table) -> None:
        """Adds a node's rows. `followed_j` is what its ranks' leave of each of its own."""
        followed_j = np.where(followed_j < _ROUNDING * node_regions["energy_j"], 0, followed_j)
        sums = node_regions[["region", "energy_j", "self_j"]].tolist()
        for (number, energy_j, self_j), more_j in zip(sums, followed_j.tolist(), strict=True):
            self.add(number, energy_j=energy_j, self_j=self_j, followed_j=more_j)
        self._totals.add_rank_regions(rank_regions)
        of_log = rank_regions[rank_regions["region"] >= len(self._recorded)]
        for number, calls, time_s in of_log[["region", "calls", "time_s"]].tolist():
            self.add(number, calls=calls, time_s=time_s)

    def rows(self) -> list[RegionRow]:
        """Returns the job's sums, with the run's own uncertainty and fit where those still hold."""
        rows = self._totals.regions()
        for number, recorded in enumerate(self._recorded):
            row = rows[number]
            if not self._is_attributed[number]:
                rows[number] = row._replace(**{name: getattr(recorded, name) for name in _DOUBTS})
            elif self.is_kept[number]:
                part = self._kept_j[number] / recorded.energy_j if recorded.energy_j else 0.0
                rows[number] = row._replace(
                    uncertainty_j=row.uncertainty_j + recorded.uncertainty_j,
                    apportioned_j=row.apportioned_j + recorded.apportioned_j * part,
                )
        return rows

    def diagnostics(self) -> Iterator[Diagnostic]:
        if cut := [self._names[number] for number in np.flatnonzero(self.is_cut)]:
            text = (
                f"the run kept only its first calls of {some_of(cut)}, because of MONEQ_TAG_LIMIT "
                "or MONEQ_TIMELINE_LIMIT. The others are taken as evenly spread over the time "
                "after that, which is approximate. Raise the limit, and run again."
            )
            yield Diagnostic(Code.CALLS_APPROXIMATE, text)
        if self._doubled:
            text = f"the run's own calls stand for the log's of {some_of(self._doubled)}."
            yield Diagnostic(Code.LOG, text)
