"""Works out how a GPU's sensors behave, from the raw readings of gpu_experiments.py."""

import math
from typing import NamedTuple

import numpy as np
from scipy import stats

_LAGS_S = np.arange(-0.05, 0.6, 0.002)
_WINDOWS_S = np.geomspace(0.005, 2, 64)
_MIN_UPDATES = 10


class RateResult(NamedTuple):
    """What the counter gave while it was read at one rate."""

    series: str
    reads_per_s: float
    counter_w: float
    around_w: float  # The power just before and just after, so that no read of it fell inside.
    integrated_w: float  # NaN if power was not read along with the counter.

    @property
    def ratio(self):
        return self.counter_w / self.around_w


class Response(NamedTuple):
    """Every `period_s`, a signal takes in the `window_s` that ended `lag_s` before."""

    period_s: float = math.nan
    lag_s: float = math.nan
    window_s: float = math.nan
    correlation: float = math.nan  # Of the readings with that description. Near 1 if it holds.


def rate_result(readings, series, around_w):
    own = readings[readings.series == series]
    counter, power = own[own.signal == "counter"], own[own.signal != "counter"]
    seconds = np.ptp(counter.time_s.to_numpy())
    joules = counter.value.iloc[-1] - counter.value.iloc[0]
    integrated_w = math.nan
    if len(power):
        times_s, watts = power.time_s.to_numpy(), power.value.to_numpy()
        integrated_w = np.average((watts[1:] + watts[:-1]) / 2, weights=np.diff(times_s))
    return RateResult(
        series, (len(counter) - 1) / seconds, joules / seconds, around_w, integrated_w
    )


def loss_per_read_s(results):
    """Returns the time whose energy the counter drops at each read, as a slope over the rates."""
    rates, ratios = zip(*((result.reads_per_s, result.ratio) for result in results), strict=True)
    slope, unread_ratio = np.polyfit(rates, ratios, 1)
    return -slope / unread_ratio


def response(readings, busy, is_counter):
    """Fits one signal's readings to a load that was on in the intervals `busy`."""
    times_s, values = readings.time_s.to_numpy(), readings.value.to_numpy()
    changes = np.flatnonzero(np.diff(values)) + 1
    # An update is dated by the reads on either side, so it is left out if one of them came late.
    is_dated = np.diff(times_s)[changes - 1] < 3 * np.median(np.diff(times_s))
    if is_dated.sum() < _MIN_UPDATES:
        return Response()
    updates_s, values = (times_s[changes - 1] + times_s[changes]) / 2, values[changes]
    is_step_dated = is_dated[1:] & is_dated[:-1]
    steps_s = np.diff(updates_s)[is_step_dated]
    period_s = steps_s[steps_s < 1.5 * np.median(steps_s)].mean()

    if is_counter:
        ends_s, watts = updates_s[1:][is_step_dated], np.diff(values)[is_step_dated] / steps_s
        windows_s = [steps_s]
    else:
        ends_s, watts, windows_s = updates_s[is_dated], values[is_dated], _WINDOWS_S
    edges_s = np.ravel(busy)
    busy_so_far_s = np.cumsum([(0, end - start) for start, end in busy])
    fits = []
    for window_s in windows_s:
        # A square wave repeats, so a lag or a window longer than its half would fit as well.
        lags_s = _LAGS_S[_LAGS_S + np.median(window_s) < np.median(np.diff(edges_s))]
        if not len(lags_s):
            break
        lagged_s = ends_s - lags_s[:, np.newaxis]
        until_end = np.interp(lagged_s, edges_s, busy_so_far_s)
        until_start = np.interp(lagged_s - window_s, edges_s, busy_so_far_s)
        correlations = _correlations((until_end - until_start) / window_s, watts)
        best = correlations.argmax()
        fits.append(Response(period_s, lags_s[best], np.median(window_s), correlations[best]))
    return max(fits, key=lambda fit: fit.correlation, default=Response(period_s))


def _correlations(rows, values):
    """Returns the correlation of each row with the values, or 0 where either is constant."""
    rows, values = rows - rows.mean(axis=1, keepdims=True), values - values.mean()
    return rows @ values / np.maximum(np.linalg.norm(rows, axis=1) * np.linalg.norm(values), 1e-9)


def slowdown(bare_s, measured_s):
    """Returns the mean slowdown over pairs of runs, and half the width of its 95% interval."""
    shares = np.divide(measured_s, bare_s) - 1
    return shares.mean(), stats.t.ppf(0.975, len(shares) - 1) * stats.sem(shares)
