"""The regions of an imported file, whose sums grow as each node is charged."""

from collections.abc import Iterable, Sequence

import numpy as np

from moneq.common.text import some_of
from moneq.exchange.importers.build.attribution import Charge
from moneq.exchange.importers.log import Log
from moneq.store.read.arrays import Integers
from moneq.store.read.run import Run, Table
from moneq.store.summary import too_short
from moneq.store.write.run_file import table

_BOTH_SIDES, _ONE_SIDE = 1.96, 1.645  # Standard deviations that hold 95%.
_FITTED = ["fitted_power_w", "fitted_low_w", "fitted_high_w"]


class Ledger:
    """The run's regions come first. `numbers` has the file's for each of the log's, or -1."""

    def __init__(self, log: Log, run: Run | None) -> None:
        self._before = run.regions if run else table("regions", 0)
        taken = set(self._before["name"])
        names = [name for name in dict.fromkeys(log.regions) if name not in taken]
        places = {name: len(self._before) + place for place, name in enumerate(names)}
        self.numbers = np.array([places.get(name, -1) for name in log.regions], int)
        self._rows = np.concatenate([self._before, table("regions", len(names), name=names)])
        self._rows["left_open"][[n for n in self.numbers[list(log.left_open)] if n >= 0]] = True
        self._doubled = [name for name in dict.fromkeys(log.regions) if name in taken]

        count = len(self._rows)
        self._energies = np.zeros((2, count))
        self._blind, self._bias, self._variance = np.zeros((3, count))
        self._is_kept, self._is_charged, self._is_short, self._is_cut = np.zeros((4, count), bool)

    def add_energies(self, rows: Table) -> None:
        """Rows of `node_regions`."""
        self._energies[:, rows["region"]] += [rows["energy_j"], rows["self_j"]]

    def add_clocks(self, rows: Table) -> None:
        """Rows of `rank_regions` for the log's regions."""
        np.add.at(self._rows["calls"], rows["region"], rows["calls"])
        np.fmax.at(self._rows["time_s"], rows["region"], rows["time_s"])

    def keep(self, regions: Integers) -> None:
        """These still have joules that the run charged."""
        self._is_kept[regions] = True

    def add_errors(self, regions: Integers, charge: Charge, short: Sequence[int]) -> None:
        """Of a counted sensor."""
        self._is_charged[regions], self._is_short[short] = True, True
        self._blind[regions] += charge.blind
        self._bias[regions] += charge.bias
        self._variance[regions] += charge.noise**2

    def add_cut(self, regions: Sequence[int]) -> None:
        self._is_cut[regions] = True

    def regions(self) -> Table:
        rows, is_charged, is_kept = self._rows.copy(), self._is_charged, self._is_kept
        rows["energy_j"], rows["self_j"] = np.where(is_charged | is_kept, self._energies, np.nan)
        noise_j = np.sqrt(self._variance)
        bound_j = np.maximum(_BOTH_SIDES * noise_j, abs(self._bias) + _ONE_SIDE * noise_j)
        bound_j += self._blind
        bound_j += np.where(is_kept, rows["uncertainty_j"], 0)
        rows["uncertainty_j"][is_charged] = bound_j[is_charged]
        rows["too_short"] = rows["too_short"] & is_kept | self._is_short
        for column in _FITTED:
            rows[column][is_charged] = np.nan
        return rows

    def warnings(self) -> Iterable[str]:
        names, is_new = self._rows["name"], np.arange(len(self._rows)) >= len(self._before)
        if cut := names[self._is_cut].tolist():
            yield (
                f"the run kept only its first calls of {some_of(cut)}, because of MONEQ_TAG_LIMIT "
                "or MONEQ_TIMELINE_LIMIT. The time of the others is charged at the mean power "
                "after that, which is approximate. Raise the limit, and run again."
            )
        if self._doubled:
            yield f"the run's own calls stand for the log's of {some_of(self._doubled)}."
        if unclosed := names[self._rows["left_open"] & is_new].tolist():
            yield f"still open at the log's end, and closed there: {some_of(unclosed)}."
        yield from too_short(names[self.regions()["too_short"]].tolist(), "Sample more often")
