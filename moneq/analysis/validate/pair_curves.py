"""Timelines of any period on one even grid. There, NaN is power that is not known."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from moneq.store.read.run import Timeline

Floats = NDArray[np.float64]

# A longer row bridges failed reads or missed ticks, and does not show what happened within it.
_LONGEST_ROW_PERIODS = 3.5


class Curve(NamedTuple):
    """A sensor's energy so far, which rises evenly from each time to the next."""

    time_s: Floats
    energy_j: Floats
    is_lost: NDArray[np.bool_]  # For each of the spans between.
    period_s: float
    has_means: bool  # Its rows are means over their time, and not single readings.


def curve_of(
    timeline: Timeline, samples_per_row: int, period_s: float, was_reset: bool
) -> Curve | None:
    """None if it has too few readings."""
    good = np.isfinite(timeline.value) & (np.diff(timeline.time_s, prepend=-np.inf) > 0)
    time_s, value = timeline.time_s[good], timeline.value[good]
    if len(time_s) < 2:
        return None
    spans_s = np.diff(time_s)
    period_s = float(np.fmax(period_s, np.median(spans_s)))
    if timeline.unit == "J":
        # A merged row does not say whether its gap was a failed read or a reset.
        is_lost = np.isnan(timeline.peak) | (timeline.gaps > 0) & was_reset
        return Curve(time_s, value, is_lost[good][1:], period_s, True)
    # A reading stands for the time around it. Dating it from the row before would fake a lag.
    ends_s = time_s[:-1] + spans_s / (2 * max(samples_per_row, 1))
    edges_s = np.concatenate([time_s[:1], ends_s, time_s[-1:]])
    is_long = spans_s > _LONGEST_ROW_PERIODS * period_s
    is_lost = np.append(is_long, False) | np.append(False, is_long)
    return Curve(edges_s, running(value * np.diff(edges_s)), is_lost, period_s, samples_per_row > 1)


def power_w(curves: Sequence[Curve], edges_s: Floats, step_s: float | None = None) -> Floats:
    """The mean of their sum between the edges. Long rows are gaps too, at a detail of `step_s`."""
    joules = np.zeros(len(edges_s) - 1)
    for time_s, energy_j, is_lost, *_ in curves:
        spans_s = np.diff(time_s)
        if step_s:
            is_lost = is_lost | (spans_s > _LONGEST_ROW_PERIODS * step_s)
        joules += np.diff(np.interp(edges_s, time_s, energy_j, np.nan, np.nan))
        if is_lost.any():
            joules[np.diff(np.interp(edges_s, time_s, running(spans_s * is_lost))) > 0] = np.nan
    return joules / np.diff(edges_s)


def smoothed(values: Floats, width: int) -> Floats:
    """The mean of the `width` cells around each, or of one more if that is even."""
    reach, is_unknown = width // 2, np.isnan(values)
    width, means = 2 * reach + 1, np.full(len(values), np.nan)
    if width <= len(values):
        sums, unknown = running(np.where(is_unknown, 0.0, values)), running(is_unknown)
        known = unknown[width:] == unknown[:-width]
        inner = slice(reach, len(values) - reach)
        means[inner] = np.where(known, (sums[width:] - sums[:-width]) / width, np.nan)
    return means


def running(values: Floats | NDArray[np.bool_]) -> Floats:
    return np.concatenate([[0.0], np.cumsum(values)])
