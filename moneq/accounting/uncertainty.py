"""How sure a region's energy is: its 95% bound, and the power that a fit gives it."""

import math
from typing import NamedTuple

SAMPLES_PER_CALL = 2  # A shorter call gets its neighbours' power.

_ONE_SIDED, _TWO_SIDED = 1.645, 1.96  # Standard deviations that hold 95%.
# A fit is given if the samples narrowed what was known this much, and it is no wider than that.
_MAX_SHARE_OF_PRIOR, _MAX_RELATIVE_MARGIN = 0.4, 0.5


class RegionError(NamedTuple):
    """The joules that a region was given too much. Each field adds up over sensors and nodes."""

    bias_j: float = 0.0
    systematic_j: float = 0.0  # A standard deviation that all nodes share, so it never averages.
    variance_j2: float = 0.0
    prior_j: float = 0.0  # The standard deviation if nothing were known.
    unresolved_j: float = 0.0  # Energy that may belong elsewhere altogether.
    fits: float = 0.0  # The number of fits of its power that went into this.

    @property
    def spread_j(self) -> float:
        return math.hypot(self.systematic_j, math.sqrt(abs(self.variance_j2)))


class FittedPower(NamedTuple):
    """A region's mean power with its 95% interval. All are NaN if the samples cannot tell."""

    fitted_power_w: float = math.nan
    fitted_low_w: float = math.nan
    fitted_high_w: float = math.nan


def bound_j(error: RegionError) -> float:
    """Returns what the size of the error stays under, 95% of the time."""
    bias_j, spread_j = abs(error.bias_j), error.spread_j
    deviations = _TWO_SIDED
    if spread_j > 0:  # The further the bias is from zero, the less the other tail counts.
        deviations = _ONE_SIDED + (_TWO_SIDED - _ONE_SIDED) * math.exp(-4 * bias_j / spread_j)
    return bias_j + deviations * spread_j + error.unresolved_j


def fitted_power(error: RegionError, energy_j: float, time_s: float) -> FittedPower:
    """Returns a region's power without its bias, if the fit is good enough to show."""
    fitted_j, margin_j = energy_j - error.bias_j, _TWO_SIDED * error.spread_j
    is_informed = error.systematic_j < _MAX_SHARE_OF_PRIOR * error.prior_j
    is_narrow = margin_j < _MAX_RELATIVE_MARGIN * max(fitted_j, energy_j) and fitted_j > -margin_j
    if not (error.fits and is_informed and is_narrow and time_s > 0):
        return FittedPower()
    power_w, margin_w = fitted_j / time_s, margin_j / time_s
    return FittedPower(max(power_w, 0.0), max(power_w - margin_w, 0.0), power_w + margin_w)
