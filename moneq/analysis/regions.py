"""Figures that follow from the columns of `Run.regions`. Each function gives one for each row."""

import numpy as np

from moneq.store.read.arrays import Flags, Floats, Table

# Less than this of a region's uncertainty, or of its energy, changes nothing that a report shows.
_MIN_SHARE_OF_UNCERTAINTY, _MIN_SHARE_OF_ENERGY = 0.1, 0.001


def mean_time_s(regions: Table) -> Floats:
    """Returns the mean over the ranks that entered, or the longest if the file has only that."""
    return np.where(np.isnan(regions["mean_time_s"]), regions["time_s"], regions["mean_time_s"])


def mean_power_w(regions: Table) -> Floats:
    """Returns what the ranks that enter a region draw together while they are inside."""
    time_s = mean_time_s(regions)
    return np.asarray(regions["energy_j"] / np.where(time_s > 0, time_s, np.nan))


def sampling_bound_j(regions: Table) -> Floats:
    """Returns the uncertainty, less what was split by convention where that is a real part."""
    apportioned_j = np.where(is_apportioned(regions), regions["apportioned_j"], 0)
    return np.asarray(regions["uncertainty_j"] - apportioned_j).clip(0)


def is_apportioned(regions: Table) -> Flags:
    """Returns whether a convention is a real part of the uncertainty."""
    least_j = np.fmax(
        _MIN_SHARE_OF_UNCERTAINTY * regions["uncertainty_j"],
        _MIN_SHARE_OF_ENERGY * regions["energy_j"],
    )
    return np.asarray(regions["apportioned_j"] > least_j)
