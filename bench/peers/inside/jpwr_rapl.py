"""A RAPL method for jpwr, which has none. It is as cheap and as exact as its interface allows."""

import os
from itertools import pairwise

from .rapl import POWERCAP, RANGE_UJ, UNIT_UJ

Columns = dict[str, list[float]]


class RaplMethod:
    def init(self, columns: Columns) -> None:
        paths = POWERCAP.glob("intel-rapl:*/energy_uj")
        self._files = {path.parent.name: os.open(path, os.O_RDONLY) for path in paths}
        columns.update({zone: [] for zone in self._files})

    def measure(self, columns: Columns) -> None:
        for zone, file in self._files.items():
            columns[zone].append(int(os.pread(file, 32, 0)))

    def finalize(self, columns: Columns) -> dict[str, object]:
        """Counts become watts over jpwr's own timestamps, so that its sum undoes this exactly."""
        spans_s = [end - start for start, end in pairwise(columns["timestamps"])]
        for zone in self._files:
            steps_uj = [(b - a) % (RANGE_UJ + UNIT_UJ) for a, b in pairwise(columns[zone])]
            columns[zone][1:] = [uj / 1e6 / s for uj, s in zip(steps_uj, spans_s, strict=True)]
        return {}
