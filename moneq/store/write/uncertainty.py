"""Adds up the nodes' errors, and gives each region its uncertainty and its fitted power."""

import math

import numpy as np
from numpy.typing import NDArray

from moneq.accounting.job_totals import Region

_SUMS = ("bias_j", "systematic_j", "variance_j2", "prior_j", "is_fitted")
_ONE_SIDED, _TWO_SIDED = 1.645, 1.96  # Standard deviations that hold 95%.
# A fit is given if the samples narrowed what was known this much, and it is no wider than that.
_MOST_OF_PRIOR, _WIDEST = 0.4, 0.5


class Errors:
    def __init__(self) -> None:
        self._sums = np.zeros((len(_SUMS) + 1, 0))

    def add(self, rows: NDArray[np.void]) -> None:
        regions = max(self._sums.shape[1], rows["region"].max(initial=-1) + 1)
        self._sums = np.pad(self._sums, ((0, 0), (0, regions - self._sums.shape[1])))
        with np.errstate(all="ignore"):
            for sums, weights in zip(self._sums, [None, *(rows[n] for n in _SUMS)], strict=True):
                sums += np.bincount(rows["region"], weights, regions)

    def columns(self, region: Region) -> dict[str, float]:
        """The region's own, in the table `regions`."""
        uncertainty_j = power_w = margin_w = math.nan
        if region.number < self._sums.shape[1] and self._sums[0, region.number]:
            bias_j, systematic_j, variance_j2, prior_j, fits = self._sums[
                1:, region.number
            ].tolist()
            spread_j = math.hypot(systematic_j, math.sqrt(abs(variance_j2)))
            uncertainty_j = _bound(abs(bias_j), spread_j)
            fitted_j, margin_j = region.energy_j - bias_j, _TWO_SIDED * spread_j
            is_told = systematic_j < _MOST_OF_PRIOR * prior_j
            is_narrow = margin_j < _WIDEST * max(fitted_j, region.energy_j) and fitted_j > -margin_j
            if fits and is_told and is_narrow and region.time_s > 0:
                power_w, margin_w = fitted_j / region.time_s, margin_j / region.time_s
        return {
            "uncertainty_j": uncertainty_j,
            "fitted_power_w": max(power_w, 0.0),
            "fitted_low_w": max(power_w - margin_w, 0.0),
            "fitted_high_w": power_w + margin_w,
        }


def _bound(bias: float, spread: float) -> float:
    """What the size of a normal error stays under, 95% of the time."""
    if not spread > 0:
        return bias + spread
    return bias + spread * (_ONE_SIDED + (_TWO_SIDED - _ONE_SIDED) * math.exp(-4 * bias / spread))
