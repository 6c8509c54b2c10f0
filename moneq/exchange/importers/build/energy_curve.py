"""Reads a sensor's joules off at the edges of spans, and bounds what sampling makes of them."""

from typing import NamedTuple

import numpy as np

from moneq.accounting.uncertainty import SAMPLES_PER_CALL
from moneq.analysis.spans import Spans
from moneq.store.read.arrays import Floats, Integers

_SLAB_EDGES = 2**18


class SpanEdges:
    """The starts and ends of spans, in order of time, each with its span's owner and length."""

    def __init__(self, spans: Spans, owners: int) -> None:
        time_s, count = np.concatenate([spans.start_s, spans.end_s]), len(spans.owner)
        order = np.argsort(time_s, kind="stable")
        span = order % max(count, 1)
        self.time_s, self.owner, self.owners = time_s[order], spans.owner[span], owners
        self.sign = np.where(order < count, -1, 1).astype(np.int8)  # -1 at a start, 1 at an end.
        self.length_s = (spans.end_s - spans.start_s)[span]


class SpanEnergies(NamedTuple):
    """Joules for each owner of spans."""

    energy_j: Floats
    unresolved_j: Floats  # Of spans that are too short for the sensor.
    bias_j: Floats  # What it lacks if the power steps at the edges.
    noise_j: Floats  # One standard deviation.


class EnergyCurve:
    """Takes a sensor's joules so far, a piece at a time. Power is constant between samples.

    After `finish`, `joules` has them at each of `times_s`.
    """

    def __init__(
        self, edges: SpanEdges, times_s: Floats, interval_s: float, is_gauge: bool
    ) -> None:
        self._times_s, self.joules, self._times_done = times_s, np.zeros(len(times_s)), 0
        self._edges, self.interval_s, self._is_gauge = edges, interval_s, is_gauge
        self._done = 0
        self._time_s, self._joules = np.empty(0), np.empty(0)
        self._sums = np.zeros((4, edges.owners))
        self._squares = np.zeros((2, 2))  # The sum and count of quiet changes, and of all.

    def add(self, time_s: Floats, joules: Floats) -> None:
        is_good = ~np.isnan(joules)
        self._time_s = np.concatenate([self._time_s[-3:], time_s[is_good]])
        self._joules = np.concatenate([self._joules[-3:], joules[is_good]])
        if len(self._time_s) > 2:  # An edge needs the interval after its own.
            self._read(self._time_s[-2])

    def finish(self) -> SpanEnergies:
        self._time_s, self._joules = self._time_s[-3:], self._joules[-3:]
        if len(self._time_s) > 1:
            self._read(np.inf)
        energy, unresolved, bias, exposure = self._sums
        squares, count = self._squares[0 if self._squares[0, 1] else 1]
        # Neighbouring means differ by twice their variance, or by half where they share a reading.
        variance = squares / max(count, 1) * (2 if self._is_gauge else 0.5)
        return SpanEnergies(energy, unresolved, bias, np.sqrt(variance * exposure))

    def _read(self, before_s: float) -> None:
        new = slice(self._times_done, self._times_s.searchsorted(before_s))
        self.joules[new] = np.interp(self._times_s[new], self._time_s, self._joules)
        self._times_done, upto = int(new.stop), int(self._edges.time_s.searchsorted(before_s))
        power_w = np.diff(self._joules) / np.diff(self._time_s)
        has_edge = np.zeros(len(power_w), bool)
        for first in range(self._done, upto, _SLAB_EDGES):
            has_edge[self._add_edges(slice(first, min(first + _SLAB_EDGES, upto)), power_w)] = True
        self._done = upto
        squares = np.diff(power_w) ** 2
        quiet = squares[~(has_edge[1:] | has_edge[:-1])]
        self._squares += [(quiet.sum(), len(quiet)), (squares.sum(), len(squares))]

    def _add_edges(self, slab: slice, power_w: Floats) -> Integers:
        """Returns the intervals in which long spans start or end."""
        edges, samples_s = self._edges, self._time_s
        time_s, sign, length_s = edges.time_s[slab], edges.sign[slab], edges.length_s[slab]
        joules = sign * np.interp(time_s, samples_s, self._joules)

        # The part of its interval that is inside the span is likely to be like the next one inside.
        at = np.clip(samples_s.searchsorted(time_s, "right") - 1, 0, len(power_w) - 1)
        inner = np.clip(at - sign.astype(int), 0, len(power_w) - 1)
        is_long = length_s >= SAMPLES_PER_CALL * self.interval_s
        is_seen = is_long & (time_s >= samples_s[0]) & (time_s <= samples_s[-1])
        part_s = np.where(sign > 0, time_s - samples_s[at], samples_s[at + 1] - time_s) * is_seen
        # A counter is unsure only at the edges. A gauge misses what happens between any readings.
        exposure = part_s * (samples_s[at + 1] - samples_s[at] + part_s)
        if self._is_gauge:
            exposure = is_long * length_s / 2 * self.interval_s
        terms = joules, joules * ~is_long, (power_w[inner] - power_w[at]) * part_s, exposure
        self._sums += [np.bincount(edges.owner[slab], term, edges.owners) for term in terms]
        return np.compress(is_seen, at)
