"""How far sampling and the sensors' steps may have put each region's energy on this node."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from operator import add
from typing import NamedTuple

from moneq import _sampler
from moneq.accounting.power_fit import Fit, Misplaced, Steps, against_the_rest
from moneq.accounting.totals import NodeTotal
from moneq.agent.sampling.spool import Spool

# A sensor may update more often than it declares, so its mean lag is not known exactly.
_MEAN_LAG, _LAG_SPREAD = 0.42, 0.25
# A fit against the rest is blind to the lag, and to how a short region's neighbours differ.
_LONE_FIT_SPREAD = 0.45
_MOST_UNEXPLAINED_TIME = 0.05
# A call whose edges were read is resolved if it spans this many of the sensor's updates.
_UPDATES_PER_CALL, _READ_EDGES_PER_CALL = 10, 1.5


class Usage(NamedTuple):
    """A region's sums over the node's ranks."""

    calls: int
    inside_s: float
    self_s: float


class RegionError(NamedTuple):
    """`Misplaced`, and two flags."""

    bias_j: float
    systematic_j: float
    variance_j2: float
    prior_j: float
    is_fitted: bool
    is_short: bool


def by_region(
    spool: Spool,
    total: NodeTotal,
    times: Sequence[Sequence[tuple[int, int, int, int, bool]]],
    charges_j: Mapping[int, Mapping[int, float]],
) -> dict[int, RegionError]:
    """By slot. `times` has each rank's clocks, and `charges_j` each counted sensor's charges."""
    usages: dict[int, Usage] = {}
    parents: dict[int, int] = {}
    for index, clocks in enumerate(times):
        parents = spool.clocks.parents(index) | parents
        for slot, calls, inside_ns, self_ns, _ in clocks:
            before = usages.get(slot, (0, 0.0, 0.0))
            usages[slot] = Usage(*map(add, before, (calls, inside_ns * 1e-9, self_ns * 1e-9)))
    children: dict[int, list[int]] = {}
    for child, parent in parents.items():
        children.setdefault(parent, []).append(child)

    streams = []
    for plan, stream in zip(spool.plans, spool.streams, strict=True):
        if usages and (own := [i for i in total.counted if spool.columns[i][1] is stream]):
            steps = Steps(max(plan.interval_s, plan.refresh_s), plan.refresh_s, plan.resolution_j)
            sums_j = {slot: sum(charges_j[i][slot] for i in own) for slot in usages}
            mean_w = sum(total.stats[i].mean for i in own if total.stats[i].covered_s)
            ranks = sum(map(bool, times))
            streams.append(_StreamErrors(stream, steps, usages, children, ranks, sums_j, mean_w))
    return {slot: _sum([stream.of(slot) for stream in streams]) for slot in usages if streams}


def _sum(errors: list[RegionError]) -> RegionError:
    bias_j, systematic_j, variance_j2, prior_j, fits, shorts = map(sum, zip(*errors, strict=True))
    return RegionError(bias_j, systematic_j, variance_j2, prior_j, bool(fits), bool(shorts))


class _StreamErrors:
    """For a stream with counted sensors. Regions go by their slots."""

    def __init__(
        self,
        stream: _sampler.Stream,
        steps: Steps,
        usages: Mapping[int, Usage],
        children: Mapping[int, Sequence[int]],
        ranks: int,
        charges_j: Mapping[int, float],
        mean_w: float,
    ) -> None:
        self._stream, self._steps, self._usages, self._ranks = stream, steps, usages, ranks
        self._children, self._charges_j, self._mean_w = children, charges_j, mean_w
        self._sums = stream.fitted()
        self._places = {s: place for place, s in enumerate(self._sums["regions"]) if s in usages}

    def of(self, slot: int) -> RegionError:
        usage, steps, ranks = self._usages[slot], self._steps, self._ranks
        blur = self._stream.blur(slot)
        is_short = usage.inside_s < usage.calls * _sampler.SAMPLES_PER_CALL * steps.step_s
        members = self._members(slot)
        try:
            if not self._power_w(slot):
                bias_j = systematic_j = variance_j2 = prior_j = 0.0
            elif members:
                bias_j, systematic_j, variance_j2, prior_j = self._jointly(slot, members)
            else:
                fit = Fit(against_the_rest(blur), ranks, steps, self._power_w(slot))
                bias_j, systematic_j, variance_j2, prior_j = fit.misplaced([0])
                coarseness = 1 if is_short else steps.refresh_s / steps.step_s
                systematic_j = math.hypot(systematic_j, _LONE_FIT_SPREAD * coarseness * bias_j)
        except (ArithmeticError, ValueError):  # Sums that a crash has left half written.
            bias_j = systematic_j = variance_j2 = prior_j = math.nan
        lag_j = blur["lag_w"] / ranks * steps.refresh_s * _MEAN_LAG
        read_s = blur["read_edges"] / ranks * steps.refresh_s / 4
        is_read = (
            blur["read_edges"] >= _READ_EDGES_PER_CALL * usage.calls
            and usage.inside_s >= _UPDATES_PER_CALL * usage.calls * steps.refresh_s
        )
        return RegionError(
            bias_j + lag_j,
            math.hypot(systematic_j, _LAG_SPREAD * lag_j),
            variance_j2 + blur["noise_j2"] / ranks**2,
            prior_j + read_s * self._power_w(slot) / 2,
            is_fitted=bool(members),
            is_short=is_short and not is_read,
        )

    def _power_w(self, slot: int) -> float:
        inside_s = max(self._usages[slot].inside_s / self._ranks, self._steps.step_s)
        return max(self._charges_j[slot] / inside_s, self._mean_w)

    @cached_property
    def _fit(self) -> Fit:
        return Fit(self._sums, self._ranks, self._steps, max(map(self._power_w, self._places)))

    def _jointly(self, slot: int, members: list[int]) -> Misplaced:
        fit, places = self._fit, [self._places[member] for member in members]
        # Ranks that stay in different regions mix in the fit, yet are charged as they should be.
        # And the fit lacks the first calls.
        mixed_s, seen_s = self._stream.blur(slot)["mixed_s"] / self._ranks, fit.mixed_s(places)
        scale = mixed_s / seen_s if seen_s > 0 else 0.0
        bias_j, systematic_j, variance_j2, prior_j = fit.misplaced(places)
        return Misplaced(
            bias_j * scale, systematic_j * scale, variance_j2 * scale**2, prior_j * scale
        )

    def _members(self, slot: int) -> list[int]:
        """The fitted regions whose own time makes up this one's, if there are such."""
        if slot not in self._places:
            return []
        family = [slot]
        for member in family:
            family += (c for c in self._children.get(member, ()) if c in self._places and c != slot)
        inside_s = self._usages[slot].inside_s
        for members in (family, [slot]):
            self_s = sum(self._usages[member].self_s for member in members)
            if abs(self_s - inside_s) <= _MOST_UNEXPLAINED_TIME * inside_s:
                return members
        return []
