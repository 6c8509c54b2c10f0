"""How evenly the ranks spent their time in each region."""

import numpy as np

from moneq.store.read.arrays import Table
from moneq.store.schema import RegionRow

_NO_RANK = np.iinfo(np.int32).max
_NONE_YET = np.array(
    (0, 0.0, np.inf, -np.inf, _NO_RANK),
    [("ranks", "i8"), ("sum_s", "f8"), ("min_s", "f8"), ("max_s", "f8"), ("slowest", "i4")],
)


class RankTimes:
    def __init__(self) -> None:
        self._regions = _NONE_YET.repeat(0)

    def add(self, rows: Table) -> None:
        """Adds rows of `rank_regions`."""
        if not len(rows):
            return
        regions, time_s = rows["region"].astype(np.intp), np.ascontiguousarray(rows["time_s"])
        if (new := int(regions.max()) + 1 - len(self._regions)) > 0:
            self._regions = np.concatenate([self._regions, _NONE_YET.repeat(new)])
        sums, before_s = self._regions, self._regions["max_s"].copy()
        with np.errstate(all="ignore"):
            sums["ranks"] += np.bincount(regions, minlength=len(sums))
            sums["sum_s"] += np.bincount(regions, time_s, len(sums))
        np.fmin.at(sums["min_s"], regions, time_s)
        np.fmax.at(sums["max_s"], regions, time_s)
        # Of equally slow ranks the lowest is named, in whatever order they come.
        sums["slowest"][sums["max_s"] > before_s] = _NO_RANK
        is_slowest = time_s == sums["max_s"][regions]
        np.minimum.at(sums["slowest"], regions[is_slowest], rows["rank"][is_slowest])

    def filled_in(self, regions: list[RegionRow]) -> list[RegionRow]:
        """Returns the regions with their least and mean time and their slowest rank."""
        rows = list(regions)
        for number, (ranks, sum_s, min_s, max_s, slowest) in enumerate(self._regions.tolist()):
            if slowest != _NO_RANK:
                mean_s = min(max(sum_s / ranks, min_s), max_s)  # Rounding must not put it outside.
                rows[number] = rows[number]._replace(
                    min_time_s=min_s, mean_time_s=mean_s, slowest_rank=slowest
                )
        return rows
