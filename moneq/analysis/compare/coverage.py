"""What a run's total covers, and whether two totals may be set against each other."""

from collections import Counter
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from moneq.common.errors import Error
from moneq.common.text import plural, printable, some_of
from moneq.store.read.run import Run

Named = tuple[str, Run]  # With its path as the user gave it.

_BEARABLE_LOSS = 0.05


class _Cover(NamedTuple):
    """Of one sensor."""

    what: str
    is_estimate: bool = False
    basis: str = ""  # What tells two estimates apart, if `what` does not.


_WHOLE = _Cover("the whole node")


class _Coverage(NamedTuple):
    nodes: Counter[frozenset[_Cover]]  # How many nodes' totals cover the same.
    missing: list[str]

    def __str__(self) -> str:
        worded = [
            (" + ".join(sorted(cover.what for cover in own)) or "nothing", count)
            for own, count in self.nodes.items()
        ]
        covers = [
            f"{what} on {plural(count, 'node')}" if len(worded) > 1 else what
            for what, count in sorted(worded)
        ]
        return " and ".join(covers) + f" (missing {', '.join(self.missing)})" * bool(self.missing)

    def share(self, *covers: frozenset[_Cover]) -> Fraction:
        return Fraction(sum(self.nodes[own] for own in covers), self.nodes.total())

    @property
    def estimates(self) -> set[frozenset[_Cover]]:
        return {own for own in self.nodes if any(cover.is_estimate for cover in own)}

    @property
    def extent(self) -> tuple[object, ...]:
        """Jobs may differ in size, and in how many of their nodes have GPUs."""
        shares = self.share(frozenset([_WHOLE])), self.share(frozenset())
        return set(self.nodes), self.missing, *shares


def shared_coverage(runs: Sequence[Named], opening: str = "cannot compare") -> str:
    """What all these totals cover, in words. If they differ, `opening` starts the `Error`."""
    for name, run in runs:
        if fault := _fault(run):
            raise Error(printable(f"{opening}: {name} {fault}"))
    (first, expected), *others = [(name, _coverage(run)) for name, run in runs]
    for name, found in others:
        if remedy := _mismatch(expected, found):
            cause = f"the total of {first} is {expected}, and that of {name} is {found}."
            raise Error(printable(f"{opening}: {cause} {remedy}"))
    return str(expected)


def caveats(runs: Sequence[Named]) -> Iterator[str]:
    """What does not rule a comparison out, but may explain a change."""
    routes = {_backends(run): name for name, run in runs}
    if len(routes) > 1:
        listed = "; ".join(f"{route} in {name}" for route, name in routes.items())
        yield f"the totals come from different back ends ({listed}), which may read differently."
    if lacking := [name for name, run in runs if _lost_share(run)]:
        worst = max(_lost_share(run) for _, run in runs)
        yield f"gaps cost {some_of(lacking, quote='')} up to {worst:.2%} of the energy."
    if shared := [name for name, run in runs if run.nodes["shared"].any()]:
        yield f"other programs' energy is in {some_of(shared, quote='')}, as nodes were shared."


def _fault(run: Run) -> str:
    if not run.complete:
        return (
            "is incomplete, so its total lacks part of the job. Repeat that run, or leave it out. "
            "`moneq report` says what it lacks."
        )
    if not (run.energy_j > 0 and run.duration_s > 0):
        return "recorded no energy. Run `moneq sensors` where it ran, and repeat it."
    if (lost := _lost_share(run)) > _BEARABLE_LOSS:
        return (
            f"lacks about {lost:.0%} of its energy, as a sensor was unread or reset. Repeat that "
            "run, or leave it out."
        )
    return ""


def _mismatch(one: _Coverage, other: _Coverage) -> str:
    if one.share(*one.estimates) != other.share(*other.estimates):
        return (
            "An estimate cannot be set against a measurement. Repeat the estimated runs where "
            "`moneq sensors` finds a power sensor."
        )
    if one.estimates != other.estimates:
        return (
            "They assume different watts. Repeat the runs with one MONEQ_ESTIMATE_WATTS or "
            "MONEQ_MODEL."
        )
    if one.extent != other.extent:
        return (
            "They cover different parts. Repeat the runs with the same sensors, which "
            "MONEQ_BACKENDS chooses."
        )
    return ""


def _backends(run: Run) -> str:
    counted = np.unique(run.node_sensors["sensor"][run.node_sensors["counted"]])
    return ", ".join(sorted(set(run.sensors["backend"][counted])))


def _lost_share(run: Run) -> float:
    """Going by the mean power of each sensor while it could be read."""
    counted = run.node_sensors[run.node_sensors["counted"]]
    lost_j = float(np.nansum(counted["lost_s"] * counted["mean"]))
    return lost_j / (run.energy_j + lost_j)


def _coverage(run: Run) -> _Coverage:
    counted = run.node_sensors[run.node_sensors["counted"]]
    covers = [[_measure(sensor), _estimate(sensor)] for sensor in run.sensors]
    is_estimated = run.nodes["estimated"].tolist()
    by_node: list[set[_Cover]] = [set() for _ in range(len(run.nodes))]
    for node, sensor in counted[["node", "sensor"]].tolist():
        by_node[node].add(covers[sensor][is_estimated[node]])
    return _Coverage(Counter(map(frozenset, by_node)), run.missing)


def _measure(sensor: np.void) -> _Cover:
    if sensor["device"].startswith("module-"):
        return _Cover("modules")
    return _WHOLE if sensor["kind"] == "node" else _Cover(sensor["kind"])


def _estimate(sensor: np.void) -> _Cover:
    if (sensor["backend"], sensor["name"]) == ("estimate", "job-cpu-estimate"):
        watts = sensor["resolution"] * 1e9  # Its step is the energy of one CPU nanosecond.
        return _Cover(f"an estimate at {watts:.6g} W per hardware thread", True)
    # The limits name the model and its error, or the watts that an exported run assumed.
    what = "an estimate by a model" if sensor["backend"] == "estimate" else "an imported estimate"
    return _Cover(what, True, sensor["limits"])
