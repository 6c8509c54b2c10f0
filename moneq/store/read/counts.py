"""The events of the job's counters, by region."""

import numpy as np

from moneq.store.read.run import Run


def by_region(run: Run) -> list[dict[str, float]]:
    """Returns each counter's events, summed over the nodes, for each row of `run.regions`."""
    counts: list[dict[str, float]] = [{} for _ in run.regions]
    if "Hz" not in run.sensors["unit"]:
        return counts  # Without opening the file again.
    rows = run.counter_regions
    names = run.sensors["name"][rows["sensor"]]
    for name in dict.fromkeys(names):
        own = rows[names == name]
        sums = np.bincount(own["region"], own["count"])
        for region in np.unique(own["region"]).tolist():
            counts[region][name] = float(sums[region])
    return counts
