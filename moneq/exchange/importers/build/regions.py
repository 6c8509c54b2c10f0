"""The regions of an imported file: first those of the run that the log goes into, then its own."""

from collections.abc import Iterator, Sequence

import numpy as np

from moneq.common.diagnostics import Code, Diagnostic
from moneq.common.text import some_of
from moneq.exchange.importers.log import Log
from moneq.store.read.arrays import Integers
from moneq.store.read.run import Run
from moneq.store.schema import RegionRow


class Regions:
    """`numbers` has the file's number for each of the log's regions, or -1 if the run has it."""

    def __init__(self, log: Log, run: Run | None) -> None:
        self._recorded = list(map(RegionRow._make, run.regions.tolist())) if run else []
        taken = {region.name for region in self._recorded}
        self._doubled = [name for name in dict.fromkeys(log.regions) if name in taken]
        new = [name for name in dict.fromkeys(log.regions) if name not in taken]
        numbers = {name: len(taken) + place for place, name in enumerate(new)}
        self.numbers = np.array([numbers.get(name, -1) for name in log.regions], int)

        left_open = {log.regions[position] for position in log.left_open}
        # Each with what no node adds to it.
        self.rows = [
            RegionRow(region.name, region.calls, region.time_s, left_open=region.left_open)
            for region in self._recorded
        ]
        self.rows += (RegionRow(name, left_open=name in left_open) for name in new)
        # Which still have joules that the run gave them, which have some from single calls, and
        # which lack some of those calls.
        self.is_kept, self.is_attributed, self.is_cut = np.zeros((3, len(self.rows)), bool)

    def keep(self, regions: Integers) -> list[RegionRow]:
        """Notes that these keep a node's joules from the run. Returns the flags that stay too."""
        self.is_kept[regions] = True
        kept = (self._recorded[number] for number in np.unique(regions).tolist())
        return [RegionRow(region.name, too_short=True) for region in kept if region.too_short]

    def with_recorded_errors(self, rows: Sequence[RegionRow]) -> list[RegionRow]:
        """Adds the run's own uncertainty and fit to the final rows, as far as those still hold."""
        final = list(rows)
        for number, recorded in enumerate(self._recorded):
            row = rows[number]
            if not self.is_attributed[number]:
                final[number] = recorded._replace(
                    energy_j=row.energy_j, self_j=row.self_j, too_short=row.too_short
                )
            elif self.is_kept[number]:
                bound_j = row.uncertainty_j + recorded.uncertainty_j
                final[number] = row._replace(uncertainty_j=bound_j)
        return final

    def diagnostics(self) -> Iterator[Diagnostic]:
        if cut := [self.rows[number].name for number in np.flatnonzero(self.is_cut)]:
            text = (
                f"the run kept only its first calls of {some_of(cut)}, because of MONEQ_TAG_LIMIT "
                "or MONEQ_TIMELINE_LIMIT. The time of the others is charged at the mean power "
                "after that, which is approximate. Raise the limit, and run again."
            )
            yield Diagnostic(Code.CALLS_APPROXIMATE, text)
        if self._doubled:
            text = f"the run's own calls stand for the log's of {some_of(self._doubled)}."
            yield Diagnostic(Code.LOG, text)
