"""What a reader must work out for a file of format version 1.

It has no call tree and no energy by rank, and neither is made up for it.
"""

import math
import re
from collections.abc import Iterable

import numpy as np

from moneq.accounting.attribution import Split
from moneq.common.diagnostics import Code, Diagnostic
from moneq.store.read.arrays import Table
from moneq.store.read.rank_times import RankTimes
from moneq.store.schema import Attributes

# It keeps only a warning's text. These are phrases of the versions that wrote it.
_PHRASES = {
    Code.TAG_MISUSE: "a tag was ignored:",
    Code.LATE_RANK: "lacks a rank that came late|called Initialize too late",
    Code.NO_FINALIZE: "the program was killed|the program ended without Finalize",
    Code.UNFINISHED: "ends at its last checkpoint|this is the latest checkpoint",
    Code.RANKS_ABSENT: "processes called Initialize|processes are in this file",
    Code.AGENT_LOST: "so the node's energy ends after|agent and its spool were lost",
    Code.NODE_LOST: "so the node is left out",
    Code.NODES_LACKING: r"the file lacks \d+ of",
    Code.DOWNSAMPLED: "the timelines were thinned",
    Code.ESTIMATED: r"no power was measured\.",
    Code.EXTRAPOLATED: "outside the range of its fit",
    Code.NODE_SHARED: "the node was shared:",
    Code.DEVICE_SHARED: "is shared: the job may use only|only part of a node card",
    Code.COUNTED_TWICE: "took one machine for several nodes|MPI has not joined them",
    Code.HOSTS_UNMEASURED: "only one of its hosts is measured",
    Code.PARTLY_METERED: "have a whole-node meter in use",
    Code.PARTS_EXCEED_WHOLE: "The split by kind is scaled to fit",
    Code.BACKEND_LOST: "so its sensors stopped",
    Code.SENSOR_GAP: "so the total lacks|the log covers only part of the run",
    Code.SENSOR_FROZEN: "never moved, so it adds|Its last value is counted|which the total lacks",
    Code.SENSOR_REPLACED: "Counted in its place:",
    Code.SENSORS_DISAGREE: "The counter is counted",
    Code.TOO_SHORT: "too short for the sensors:",
    Code.LEFT_OPEN: "still open at the end",
    Code.NOT_COUNTED: "is not counted|are counted and not this meter",
    Code.CALLS_APPROXIMATE: "kept only its first calls|processes that tagged as one rank",
    Code.LOG: "the log has|the log gives no energy|stand for the log's|which (?:is|are) bridged",
    Code.SETUP: r"is not valid[.:]|is not a setting| Instead, |no power sensor can be read",
}


def diagnostic(text: str) -> Diagnostic:
    """Returns the diagnostic that a row of the table `warnings` was written from."""
    # The earliest phrase decides, since a region's name that follows it may be any text.
    starts = {code: m.start() for code, own in _PHRASES.items() if (m := re.search(own, text))}
    return Diagnostic(min(starts, key=starts.__getitem__, default=Code.UNKNOWN), text)


def attributes(stored: Attributes, nodes: Table) -> Attributes:
    """Returns the attributes. All that was measured was the job's, and ranks that tag shared it."""
    return stored._replace(
        measured_j=stored.energy_j,
        others_j=math.nan if math.isnan(stored.energy_j) else 0.0,
        split=Split.TAGGING_RANKS.value if (nodes["tagging_ranks"] > 1).any() else "",
    )


def fill_in_shares(nodes: Table, node_sensors: Table) -> None:
    nodes["measured_j"] = nodes["energy_j"]
    for rows in (nodes, node_sensors):
        rows["others_j"] = np.where(np.isnan(rows["energy_j"]), np.nan, 0.0)


def fill_in_times(regions: Table, rank_regions: Iterable[Table]) -> None:
    """Sets each region's least and mean time and its slowest rank."""
    times = RankTimes()
    for rows in rank_regions:
        times.add(rows)
    for column, values in times.columns(len(regions)).items():
        regions[column] = values
