"""From a stream's readings to its timeline and sums, by the rules that the sampler has."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from moneq.accounting.sensor import Sensor
from moneq.store.read.arrays import Flags, Floats, Integers, Table, table
from moneq.store.schema import TIMELINE_ARRAYS

_MAX_WATTS = 1e6  # A counter that leaps ahead faster is not believed.


class Readings(NamedTuple):
    """Some of a stream's samples."""

    time_s: Floats
    values: Floats  # A row for each time, and a column for each sensor.


def clipped(pieces: Iterable[Readings], start_s: float, end_s: float) -> Iterator[Readings]:
    """Yields the rows between two times, and one at each that the samples cross.

    Of rows with one time, the first stays.
    """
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
            yield Readings(rows[:, 0], rows[:, 1:])


class AddedRows(NamedTuple):
    timeline: list[bytes]  # As the file has them.
    joules: Floats  # So far. NaN in a gap.


class Accumulator:
    """Integrates a stream's readings. Each of its arrays has an entry for each sensor."""

    def __init__(self, sensors: Sequence[Sensor]) -> None:
        self._is_counter = np.array([sensor.unit == "J" for sensor in sensors])
        self._has_counters = bool(self._is_counter.any())
        self._is_energy = np.array([sensor.is_energy for sensor in sensors])
        unread, zeros = np.full(len(sensors), np.nan), np.zeros(len(sensors))
        self._latest = np.stack([unread, unread, zeros])  # A good reading, its time and its step.
        self._peak, self._rows = unread, 0
        self._joules = self._total = self._readings = self._resets = zeros
        self.covered_s = self.longest_gap_s = zeros

    def add(self, readings: Readings) -> AddedRows:
        time_s, values = readings
        # Meters log a failure as -1 or less, and a counter's as 0. Noise can dip just under 0 W.
        is_false = self._is_energy & (values <= -1)
        if self._has_counters:
            has_counted = np.fmax.accumulate(np.vstack([self._latest[0], values]))[:-1] > 0
            is_false |= self._is_counter & (values == 0) & has_counted
        values = np.where(is_false, np.nan, values)
        is_good = ~np.isnan(values)
        places = None if is_good.all() else _latest_good(is_good)

        def before(entry: int, now: Floats) -> Floats:
            """Returns what `now` was at each row's previous good reading."""
            rows = np.empty((len(values) + 1, values.shape[1]))
            rows[0], rows[1:] = self._latest[entry], now
            filled = rows if places is None else np.take_along_axis(rows, places, 0)
            self._latest[entry] = filled[-1]
            return filled[:-1]

        previous = before(0, values)
        span_s, step = time_s[:, None] - before(1, time_s[:, None]), values - previous
        amount, level = (values + previous) / 2 * span_s, values
        is_reset, is_known = np.zeros_like(is_good), ~np.isnan(step)
        if self._has_counters:
            # If it leaps back to where it was, the step down was a false reading.
            fall = np.fmin(before(2, step), 0)
            step = np.where(step + fall >= 0, step + fall, step)
            is_reset = self._is_counter & ((step < 0) | (step > _MAX_WATTS * np.fmax(span_s, 1)))
            is_known &= ~is_reset
            amount = np.where(self._is_counter, step, amount)
            level = np.where(self._is_counter, np.where(is_known, step / span_s, np.nan), values)
        joules = self._joules + np.cumsum(np.where(is_known, amount, 0), axis=0)

        known_s = np.where(is_known, span_s, 0)
        self.covered_s = self.covered_s + known_s.sum(0)
        self.longest_gap_s = np.maximum(self.longest_gap_s, known_s.max(0))
        self._joules, self._rows = joules[-1].copy(), self._rows + len(values)
        self._total = self._total + np.where(is_good, values, 0).sum(0)
        self._readings = self._readings + is_good.sum(0)
        self._resets = self._resets + is_reset.sum(0)
        self._peak = np.fmax(self._peak, np.fmax.reduce(level))
        joules[~is_good] = np.nan
        shown = np.where(self._is_counter, joules, values)
        arrays = time_s, shown, level, ~is_good | is_reset
        typed = zip(arrays, TIMELINE_ARRAYS.values(), strict=True)
        return AddedRows([np.asarray(array, dtype).tobytes() for array, dtype in typed], joules)

    def sums(self, duration_s: float) -> Table:
        """Returns rows of `node_sensors`. Readings other than power all weigh the same."""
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


def _latest_good(is_good: Flags) -> Integers:
    """Returns each row's latest good row, after a row 0 that stands for all earlier ones."""
    places = np.vstack([np.zeros_like(is_good[0]), is_good]) * np.arange(len(is_good) + 1)[:, None]
    return np.asarray(np.maximum.accumulate(places))
