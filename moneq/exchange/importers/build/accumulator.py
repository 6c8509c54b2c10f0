"""From a stream's readings to its timeline and sums, by the rules that the sampler has."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from moneq.accounting.sensor import Sensor
from moneq.store.read.arrays import Floats
from moneq.store.read.run import Table
from moneq.store.write.run_file import table

Piece = tuple[Floats, Floats]  # Times, and a row of values for each.

_MOST_WATTS = 1e6  # A counter that leaps ahead faster is not believed.


def clipped(pieces: Iterable[Piece], start_s: float, end_s: float) -> Iterator[Piece]:
    """With a row at each edge that the samples cross. Of rows with one time, the first stays."""
    last = np.empty((0, 0))
    for piece in pieces:
        rows = np.column_stack(piece)
        rows, known = (np.vstack([last, rows]), 1) if len(last) else (rows, 0)
        rows = rows[np.diff(rows[:, 0], prepend=-np.inf) > 0]
        last = rows[-1:]
        for edge_s in (start_s, end_s):
            after = rows[:, 0].searchsorted(edge_s)
            if 0 < after < len(rows) and rows[after, 0] > edge_s:
                early, late = rows[after - 1 : after + 1]
                edge = early + (late - early) * (edge_s - early[0]) / (late[0] - early[0])
                rows = np.insert(rows, after, [edge_s, *edge[1:]], axis=0)
        rows = rows[known:]
        if len(rows := rows[(rows[:, 0] >= start_s) & (rows[:, 0] <= end_s)]):
            yield rows[:, 0], rows[:, 1:]


class Advance(NamedTuple):
    timeline: tuple[NDArray[Any], ...]  # As in the file.
    joules: Floats  # So far. NaN in a gap.


class Account:
    """Each array has an entry for each sensor."""

    def __init__(self, sensors: Sequence[Sensor]) -> None:
        self._is_counter = np.array([sensor.unit == "J" for sensor in sensors])
        self._has_counters = bool(self._is_counter.any())
        self._is_energy = np.array([sensor.is_energy for sensor in sensors])
        unread, zeros = np.full(len(sensors), np.nan), np.zeros(len(sensors))
        self._latest = np.stack([unread, unread, zeros])  # A good reading, its time and its step.
        self._peak, self._rows = unread, 0
        self._joules = self._total = self._readings = self._resets = zeros
        self.covered_s = self.longest_s = zeros

    def add(self, time_s: Floats, values: Floats) -> Advance:
        # Meters log a failure as -1 or less, and a counter's as 0. Noise can dip just under 0 W.
        is_false = self._is_energy & (values <= -1)
        if self._has_counters:
            has_counted = np.fmax.accumulate(np.vstack([self._latest[0], values]))[:-1] > 0
            is_false |= self._is_counter & (values == 0) & has_counted
        values = np.where(is_false, np.nan, values)
        is_good = ~np.isnan(values)
        places = None if is_good.all() else _latest_good(is_good)

        def before(kind: int, now: Floats) -> Floats:
            """At each row's previous good reading."""
            rows = np.empty((len(values) + 1, values.shape[1]))
            rows[0], rows[1:] = self._latest[kind], now
            filled = rows if places is None else np.take_along_axis(rows, places, 0)
            self._latest[kind] = filled[-1]
            return filled[:-1]

        previous = before(0, values)
        span_s, step = time_s[:, None] - before(1, time_s[:, None]), values - previous
        amount, level = (values + previous) / 2 * span_s, values
        is_reset, is_known = np.zeros_like(is_good), ~np.isnan(step)
        if self._has_counters:
            # If it leaps back to where it was, the step down was a false reading.
            fall = np.fmin(before(2, step), 0)
            step = np.where(step + fall >= 0, step + fall, step)
            is_reset = self._is_counter & ((step < 0) | (step > _MOST_WATTS * np.fmax(span_s, 1)))
            is_known &= ~is_reset
            amount = np.where(self._is_counter, step, amount)
            level = np.where(self._is_counter, np.where(is_known, step / span_s, np.nan), values)
        joules = self._joules + np.cumsum(np.where(is_known, amount, 0), axis=0)

        known_s = np.where(is_known, span_s, 0)
        self.covered_s = self.covered_s + known_s.sum(0)
        self.longest_s = np.maximum(self.longest_s, known_s.max(0))
        self._joules, self._rows = joules[-1].copy(), self._rows + len(values)
        self._total = self._total + np.where(is_good, values, 0).sum(0)
        self._readings = self._readings + is_good.sum(0)
        self._resets = self._resets + is_reset.sum(0)
        self._peak = np.fmax(self._peak, np.fmax.reduce(level))
        joules[~is_good] = np.nan
        shown = np.where(self._is_counter, joules, values)
        return Advance((time_s, shown, level, ~is_good | is_reset), joules)

    def sums(self, duration_s: float) -> Table:
        """Rows of `node_sensors`. Readings other than power all weigh the same."""
        has_energy = self._is_energy & (self.covered_s > 0)
        with np.errstate(invalid="ignore"):
            level = np.where(self._is_counter, np.nan, self._total / self._readings)
            mean = np.where(has_energy, self._joules / self.covered_s, level)
        lost_s = duration_s - self.covered_s
        return table(
            "node_sensors",
            len(mean),
            energy_j=np.where(has_energy, self._joules, np.nan),
            mean=mean,
            peak=self._peak,
            samples=self._rows,
            gaps=self._rows - self._readings + self._resets,
            resets=self._resets,
            lost_s=np.where(lost_s > 1e-9 * duration_s, lost_s, 0),
        )


def _latest_good(is_good: NDArray[np.bool_]) -> NDArray[np.intp]:
    """For a row 0 that stands for all earlier ones, and then for each row: its latest good one."""
    places = np.vstack([np.zeros_like(is_good[0]), is_good]) * np.arange(len(is_good) + 1)[:, None]
    return np.asarray(np.maximum.accumulate(places))
