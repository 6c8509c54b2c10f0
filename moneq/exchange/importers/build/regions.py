"""The regions of an imported file: first those of the run that the log goes into, then its own."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from moneq.common.diagnostics import Code, Diagnostic
from moneq.common.text import some_of
from moneq.exchange.importers.log import Log
from moneq.store.read.arrays import Integers
from moneq.store.read.run import Run
from moneq.store.schema import RegionRow
from moneq.store.write.job_totals import JobTotals


class Regions:
    """`numbers` has the file's number for each of the log's regions, or -1 if the run has it."""

    def __init__(self, log: Log, run: Run | None, totals: JobTotals) -> None:
        self._totals = totals
        self._recorded = list(map(RegionRow._make, run.regions.tolist())) if run else []
        taken = {region.name for region in self._recorded}
        self._doubled = [name for name in log.regions if name in taken]
        # Each starts with what no node adds to it.
        rows = [RegionRow(r.name, r.calls, r.time_s, left_open=r.left_open) for r in self._recorded]
        rows += (RegionRow(n, left_open=n in log.left_open) for n in log.regions if n not in taken)
        self._names = [row.name for row in rows]
        numbers = {row.name: totals.add_region(row) for row in rows}
        self.numbers = np.array([-1 if n in taken else numbers[n] for n in log.regions], int)
        # Which still have joules that the run gave them, which have some from single calls, and
        # which lack some of those calls.
        self.is_kept, self.is_attributed, self.is_cut = np.zeros((3, len(rows)), bool)

    def add(self, number: int, **columns: Any) -> None:
        """Adds a node's part in some columns of a region to the job's sums."""
        self._totals.add_region(RegionRow(self._names[number], **columns))

    def keep(self, regions: Integers) -> None:
        """Notes that these keep a node's joules from the run, and stay too short if they were."""
        self.is_kept[regions] = True
        for number in np.unique(regions).tolist():
            if self._recorded[number].too_short:
                self.add(number, too_short=True)

    def rows(self) -> list[RegionRow]:
        """Returns the job's sums, with the run's own uncertainty and fit where those still hold."""
        rows = self._totals.regions()
        for number, recorded in enumerate(self._recorded):
            row = rows[number]
            if not self.is_attributed[number]:
                rows[number] = recorded._replace(
                    energy_j=row.energy_j, self_j=row.self_j, too_short=row.too_short
                )
            elif self.is_kept[number]:
                bound_j = row.uncertainty_j + recorded.uncertainty_j
                rows[number] = row._replace(uncertainty_j=bound_j)
        return rows

    def diagnostics(self) -> Iterator[Diagnostic]:
        if cut := [self._names[number] for number in np.flatnonzero(self.is_cut)]:
            text = (
                f"the run kept only its first calls of {some_of(cut)}, because of MONEQ_TAG_LIMIT "
                "or MONEQ_TIMELINE_LIMIT. The time of the others is charged at the mean power "
                "after that, which is approximate. Raise the limit, and run again."
            )
            yield Diagnostic(Code.CALLS_APPROXIMATE, text)
        if self._doubled:
            text = f"the run's own calls stand for the log's of {some_of(self._doubled)}."
            yield Diagnostic(Code.LOG, text)
