"""Fits sensor(t) = gain x reference(t - lag) + offset, as far as the load allows."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from moneq.analysis.validate.lag import FEWEST_WINDOWS, find_lag
from moneq.analysis.validate.pair_curves import Curve, Floats, power_w, running, smoothed
from moneq.common.extras import needed_for

_CELLS_PER_STEP = 4
_MOST_STEPS = 2**15
_LONGEST_LAG_S, _LONGEST_LAG_STEPS = 60.0, 8  # Whichever is longer.
_LONGEST_AVERAGING_S = 10.0
_FEWEST_STEPS_A_PERIOD = 8  # Of a load that repeats. A faster one is blurred.
_WIDEST_GAIN_MARGIN = 0.1


class Estimate(NamedTuple):
    value: float
    margin: float


class Fit(NamedTuple):
    """None is what the data cannot tell."""

    sensor_w: float = math.nan  # The means over the time that both cover.
    reference_w: float = math.nan
    gain: Estimate | None = None
    offset_w: Estimate | None = None
    lag_s: Estimate | None = None
    load_period_s: float | None = None


def fit(sensor: Sequence[Curve], reference: Sequence[Curve]) -> Fit:
    """Each side is the sum of its curves."""
    curves = [*sensor, *reference]
    start_s, end_s = max(c.time_s[0] for c in curves), min(c.time_s[-1] for c in curves)
    if end_s <= start_s:
        return Fit()
    step_s = max((end_s - start_s) / _MOST_STEPS, *(curve.period_s for curve in curves))
    cells = math.ceil((end_s - start_s) / step_s * _CELLS_PER_STEP)
    edges_s, cell_s = np.linspace(start_s, end_s, cells + 1), float(end_s - start_s) / cells
    both = np.array([power_w(sensor, edges_s), power_w(reference, edges_s)])
    both = both[:, ~np.isnan(both).any(axis=0)]
    if not both.size:
        return Fit()
    found = Fit(*both.mean(axis=1).tolist())

    reach = min(round(max(_LONGEST_LAG_S, _LONGEST_LAG_STEPS * step_s) / cell_s), cells // 4)
    x, y = (power_w(side, edges_s, step_s) for side in (reference, sensor))
    lag = find_lag(x, y, _CELLS_PER_STEP, reach)
    if not lag:
        return found
    period = math.inf if lag.rival is None else abs(lag.rival - lag.cells)
    found = found._replace(load_period_s=None if lag.rival is None else period * cell_s)
    if period < _FEWEST_STEPS_A_PERIOD * _CELLS_PER_STEP:
        return found
    if lag.rival is None or abs(lag.rival) > 2 * abs(lag.cells):
        lag_s = Estimate(lag.cells * cell_s, max(lag.margin * cell_s, step_s / 2))
        found = found._replace(lag_s=lag_s)

    if _slowest(sensor).period_s >= _slowest(reference).period_s:
        x = _in_step(reference, _slowest(sensor), lag.cells * cell_s, edges_s, step_s)
    else:
        y = _in_step(sensor, _slowest(reference), -lag.cells * cell_s, edges_s, step_s)
    longest = min(max(round(_LONGEST_AVERAGING_S / cell_s), 2 * _CELLS_PER_STEP), cells // 4)
    width, is_x_sharper = _averaging(
        smoothed(x, 2 * lag.width), smoothed(y, 2 * lag.width), longest
    )
    if width > period / 5:  # Several spans of averaging then give one shape, each at its own gain.
        return found
    lines = _lines(*_equally_smooth(x, y, width, is_x_sharper))
    gain, offset_w = min(lines, key=lambda line: line[0].margin, default=(None, None))
    if gain and gain.margin <= _WIDEST_GAIN_MARGIN * gain.value:
        return found._replace(gain=gain, offset_w=offset_w)
    return found


def _slowest(curves: Sequence[Curve]) -> Curve:
    return max(curves, key=lambda curve: curve.period_s)


def _in_step(
    fast: Sequence[Curve], slow: Curve, delay_s: float, edges_s: Floats, step_s: float
) -> Floats:
    """The power of `fast`, delayed, and blurred by the rows of `slow` as that one's own is."""
    if not slow.has_means or slow.period_s < 2 * _slowest(fast).period_s:
        return power_w(fast, edges_s - delay_s, step_s)
    watts = power_w(fast, slow.time_s - delay_s, step_s)
    energy_j = running(np.nan_to_num(watts) * np.diff(slow.time_s))
    return power_w([slow._replace(energy_j=energy_j, is_lost=np.isnan(watts))], edges_s)


def _averaging(x: Floats, y: Floats, longest: int) -> tuple[int, bool]:
    """Over how many cells one trace averages the other, or 0, and whether x is that other."""
    widths = np.unique(np.geomspace(3, max(longest, 3), 24).astype(int) | 1).tolist()
    misfit, width, is_x_sharper = min(
        *((_misfit(smoothed(x, width), y), width, True) for width in widths),
        *((_misfit(x, smoothed(y, width)), width, False) for width in widths),
    )
    # Averaging also removes noise, and then it helps as much to average both.
    alike = min(_misfit(x, y), _misfit(smoothed(x, width), smoothed(y, width)))
    return width * (misfit + 1e-5 < 0.9 * alike), is_x_sharper


def _equally_smooth(x: Floats, y: Floats, width: int, is_x_sharper: bool) -> tuple[Floats, ...]:
    """A sensor that averages would seem to have a low gain, so the other is averaged likewise.

    Also gives the shapes that a slightly wrong lag or span of averaging would leave.
    """
    if not width:
        return x, y, np.gradient(x + y)
    sharper = x if is_x_sharper else y
    averaged = smoothed(sharper, width)
    x, y = (averaged, y) if is_x_sharper else (x, averaged)
    return x, y, np.gradient(x + y), smoothed(sharper, round(1.2 * width) + 2) - averaged


def _misfit(x: Floats, y: Floats) -> float:
    known = ~np.isnan(x + y)
    if known.sum() < FEWEST_WINDOWS * _CELLS_PER_STEP:
        return 1.0
    x, y = x[known] - x[known].mean(), y[known] - y[known].mean()
    return float(1 - (x @ y) ** 2 / ((x @ x) * (y @ y) or 1.0))


def _lines(*traces: Floats) -> Iterator[tuple[Estimate, Estimate]]:
    """The gain and offset in ever wider windows, which have less noise and fewer points."""
    with needed_for("moneq validate"):
        from scipy.special import stdtrit

    means, width = np.array(traces), _CELLS_PER_STEP
    while (windows := means.shape[1] // width) >= FEWEST_WINDOWS:
        means = means[:, : windows * width].reshape(len(means), windows, width).mean(axis=2)
        known, width = means[:, ~np.isnan(means).any(axis=0)], 2
        if known.shape[1] < FEWEST_WINDOWS:
            return
        shapes = np.array([np.ones(known.shape[1]), *known[2:]]).T
        levels = np.linalg.lstsq(shapes, known[:2].T, rcond=None)[0]
        x, y = known[:2] - (shapes @ levels).T
        if x @ y <= 0:
            continue
        # Noise in x flattens the line of y on x, and noise in y steepens that of x on y. The
        # truth lies between, wherever the noise is.
        lowest, highest = (x @ y) / (x @ x), (y @ y) / (x @ y)
        gain = math.sqrt(lowest * highest)
        rest, freedom = y - gain * x, len(x) - len(traces)
        memory = min(max((rest[1:] @ rest[:-1]) / (rest @ rest or 1.0), 0.0), 0.95)
        variance = rest @ rest / freedom * (1 + memory) / (1 - memory)
        # At 99%, since the caller picks the narrowest of several.
        scatter = float(stdtrit(freedom, 0.995)) * math.sqrt(variance)
        margin = float(scatter / math.sqrt(x @ x) + (highest - lowest) / 2)
        level_x, level_y = levels[0].tolist()
        offset_margin = margin * abs(level_x) + scatter / math.sqrt(len(x))
        yield Estimate(gain, margin), Estimate(level_y - gain * level_x, offset_margin)
