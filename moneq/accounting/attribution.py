"""Whose energy it is. A node's ranks that tag share it equally, and each passes its part on to
the regions that it is in.

The sampler and the importers both add up, over the ranks, the energy that flowed while a rank
was in a region. The rules here turn those sums into the regions' shares of the node.
"""

from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple


class Split(str, Enum):
    """A convention by which some of a run's energy was split. The file keeps these names."""

    OTHER_JOBS = "other-jobs"  # A shared node went by CPU time, the job's against the others'.
    OTHER_GPUS = "other-gpus"  # A GPU was others' while only their processes were on it.
    SUSPENDED = "suspended"  # Nothing was the job's while it was stopped.
    DEVICES = "devices"  # A device went to just those of a node's ranks that own it.
    CPU_TIME = "cpu-time"  # Several ranks shared a device by their CPU time.
    EQUAL = "equal"  # Several ranks shared a device equally.
    THREADS = "threads"  # A rank's threads and child processes shared its energy by CPU time.
    FOLLOWED = "followed"  # Ranks in no region followed the others into theirs.
    TAGGING_RANKS = "tagging-ranks"  # Only in format 1: a node went equally to ranks that tagged.


class RegionEnergy(NamedTuple):
    """A region's part of one sensor or total. For a counter of events, both are events."""

    energy_j: float  # With the regions that were opened inside it.
    self_j: float


def sharing_ranks(tagging_ranks: int) -> int:
    """Returns what a sum over a node's ranks is divided by, to become a share of the node."""
    return max(tagging_ranks, 1)


def region_shares(
    rank_sums: Sequence[RegionEnergy], tagging_ranks: int, total_j: float
) -> list[RegionEnergy]:
    """Returns each region's share of a sensor that read `total_j`."""
    ranks = sharing_ranks(tagging_ranks)
    # A tag that raced with a sample can leave a sum a hair outside what is possible.
    own_j = [max(sums.self_j, 0.0) / ranks for sums in rank_sums]
    scale = min(total_j / sum(own_j), 1.0) if sum(own_j) else 1.0
    return [
        RegionEnergy(min(max(sums.energy_j / ranks, self_j * scale), total_j), self_j * scale)
        for sums, self_j in zip(rank_sums, own_j, strict=True)
    ]


def untagged_j(total_j: float, tagged_j: float) -> float:
    """Returns what the regions' own energy leaves of a total. It is NaN if the total is."""
    return max(total_j - tagged_j, 0.0)
