"""Finds how the nodes' measured mean powers differ, and which nodes stand out."""

from typing import NamedTuple

import numpy as np

from moneq.store.read.arrays import Flags, Floats
from moneq.store.read.run import Run

# An outlier is past both. Without the second, nodes that are all but equal would have some.
OUTLIER_DEVIATIONS, OUTLIER_SHARE = 3.5, 0.05
_DEVIATIONS_PER_MAD = 1.4826  # For a normal distribution.


class PowerSpread(NamedTuple):
    power_w: Floats  # For each node. Unlike energy, it is fair to one whose record ends early.
    median_w: float
    is_outlier: Flags

    def representatives(self, most: int) -> list[int]:
        """Returns the oddest of each of `most` groups of neighbours. Their mean would hide it."""
        distance_w = np.nan_to_num(abs(self.power_w - self.median_w), nan=-1)
        groups = np.array_split(np.arange(len(distance_w)), min(most, len(distance_w)))
        return [int(group[distance_w[group].argmax()]) for group in groups]


def spread(run: Run) -> PowerSpread | None:
    """Returns the spread of the nodes' powers, if there are several and some have a power."""
    duration_s = run.nodes["duration_s"]
    power_w = run.nodes["measured_j"] / np.where(duration_s > 0, duration_s, np.nan)
    if len(power_w) < 2 or not (power_w > 0).any():
        return None
    median_w = float(np.nanmedian(power_w))
    distance_w = abs(power_w - median_w)
    deviation_w = _DEVIATIONS_PER_MAD * float(np.nanmedian(distance_w))
    bound_w = max(OUTLIER_DEVIATIONS * deviation_w, OUTLIER_SHARE * median_w)
    return PowerSpread(power_w, median_w, distance_w > bound_w)
