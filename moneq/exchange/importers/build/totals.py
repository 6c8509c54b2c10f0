"""Which sensors make a node's total, once a log's are beside the run's."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from moneq.accounting.sensor import Sensor
from moneq.common.hardware import NODE, PART_KINDS

_BEARABLE_SHARE = 0.01  # Of the run, that a meter may lack and still replace a measurement.
_TOLERATED_EXCESS, _TOLERATED_DIFFERENCE = 1.05, 0.1
_LONG_STEPS = 10


class Reading(NamedTuple):
    """An energy sensor that gave something."""

    number: int  # In the file.
    sensor: Sensor
    energy_j: float
    lost_s: float
    interval_s: float = math.nan
    longest_s: float = 0.0  # Between two good readings.
    gaps: int = 0
    resets: int = 0


class Count:
    """`recorded` are the run's sensors, of which it counted `before`."""

    def __init__(
        self,
        recorded: Sequence[Reading],
        before: Sequence[Reading],
        is_estimated: bool,
        imported: Sequence[Reading],
        duration_s: float,
    ) -> None:
        self._imported, self._duration_s = imported, duration_s
        self.warnings: list[str] = []
        usable = [r for r in imported if r.sensor.device and r.sensor.kind != "other"]
        usable = [r for r in usable if r.energy_j and not (before and r.sensor.is_estimate)]
        meters = [r for r in self._disjoint(usable) if r.sensor.kind == NODE]
        parts = self._disjoint([r for r in usable if r.sensor.kind != NODE])
        measured = [] if is_estimated else [r for r in before if r.energy_j]

        # The run knows best which devices of a kind are the job's, and what its modules hold.
        known = set() if is_estimated else {r.sensor.kind for r in recorded if r.energy_j}
        has_module = any(r.sensor.kind == "other" for r in measured)
        new = [r for r in parts if r.sensor.kind not in known and not has_module]
        self.by_kind_j: dict[str, float] = defaultdict(float)  # What is added to the run's.

        if any(r.sensor.kind == NODE for r in measured):
            self.counted = list(before)
            self._add(new, 1.0)
            self.by_kind_j["other"] -= _joules(new)
        elif meters and (not measured or meters[0].lost_s <= _BEARABLE_SHARE * duration_s):
            self.counted = meters
            self._add(before, -1.0)
            self._split(meters[0], measured + new)
        elif new:
            self.counted = measured + new
            self._add(before, -1.0)
            self._add(self.counted, 1.0)
        else:
            self.counted = list(before)

        self.added = [r for r in self.counted if r in imported]
        self.is_estimated = self.added[0].sensor.is_estimate if self.added else is_estimated
        self.is_metered = any(r.sensor.kind == NODE for r in self.counted)
        if not self.is_metered:
            devices = {r.sensor.device for r in recorded}
            self.warnings += [
                f"{r.sensor.name} is not counted, as it may be a device that the run measured."
                for r in parts
                if r not in new and r.sensor.device not in devices
            ] + [
                f"{r.sensor.name} lacks {r.lost_s:.3g} s of the run, so the run's own sensors are "
                "counted and not this meter. Check --offset and --timezone."
                for r in meters
            ]

    @property
    def energy_j(self) -> float:
        return _joules(self.counted) if self.counted else math.nan

    def missing(self, before: set[str]) -> set[str]:
        """`before` is what the whole run lacked, which this node may or may not have."""
        if self.is_estimated:
            return set()
        if not self.added:
            return set() if self.is_metered and NODE not in before else before
        kinds = {r.sensor.kind for r in self.counted}
        lacking = set() if self.is_metered else (before | {"cpu"} - kinds)
        lacking -= {r.sensor.kind for r in self.added}
        return lacking | {r.sensor.kind for r in self.added if self._is_mostly_lost(r)}

    def doubts(self, slack_steps: float) -> Iterator[str]:
        """A sensor may lack `slack_steps` of its intervals without a word."""
        yield from self.warnings
        for reading in self._imported:
            name, is_counted = reading.sensor.name, reading in self.added
            if reading.resets or reading.lost_s > slack_steps * reading.interval_s:
                why = "was reset, and " if reading.resets else ""
                what = "the total and the regions lack" if is_counted else "its regions lack"
                yield (
                    f"the log covers only part of the run: {name} {why}has nothing for "
                    f"{reading.lost_s:.3g} s, so {what} that energy."
                )
            if is_counted and reading.longest_s > _LONG_STEPS * reading.interval_s:
                yield f"{name} has no reading for {reading.longest_s:.3g} s, which is bridged."
            elif is_counted and reading.gaps > reading.resets:
                yield f"{name} has blank or failed readings, which are bridged."
            if not reading.energy_j and (reading.sensor.unit == "J" or not self.counted):
                yield f"{name} gives 0 J, so it is not counted."
            if is_counted and reading.sensor.unit == "J":
                yield from self._disagreement(reading)

    def _disagreement(self, counter: Reading) -> Iterator[str]:
        alike = (r for r in self._imported if r.sensor.device == counter.sensor.device)
        for power in [r for r in alike if r.sensor.unit == "W"][:1]:
            if not math.isclose(power.energy_j, counter.energy_j, rel_tol=_TOLERATED_DIFFERENCE):
                yield (
                    f"{counter.sensor.name} gives {counter.energy_j:.4g} J, but "
                    f"{power.sensor.name} integrates to {power.energy_j:.4g} J. The counter is "
                    "counted. Check --interval, or choose with --column."
                )

    def _add(self, readings: Sequence[Reading], factor: float) -> None:
        for reading in readings:
            self.by_kind_j[reading.sensor.kind] += factor * reading.energy_j

    def _split(self, meter: Reading, parts: Sequence[Reading]) -> None:
        parts_j = _joules(parts)
        self._add(parts, min(meter.energy_j / parts_j, 1.0) if parts else 0.0)
        self.by_kind_j["other"] += max(meter.energy_j - parts_j, 0.0)
        if parts_j > meter.energy_j * _TOLERATED_EXCESS:
            self.warnings.append(
                f"{meter.sensor.name} gives {meter.energy_j:.4g} J, which is less than the "
                f"{parts_j:.4g} J of its parts. The split by kind is scaled to fit. Check --unit "
                "and --offset."
            )

    def _is_mostly_lost(self, reading: Reading) -> bool:
        return reading.lost_s > self._duration_s / 2

    def _disjoint(self, readings: Sequence[Reading]) -> list[Reading]:
        """The widest that do not overlap. Of those on one device, the one that lacks least."""
        parents = {r.sensor.device: r.sensor.part_of for r in readings}

        def holders(reading: Reading) -> list[str]:
            devices = [reading.sensor.device]
            while (parent := parents.get(devices[-1]) or NODE) not in devices:
                devices.append(parent)
            return devices

        def preference(r: Reading) -> tuple[float, ...]:
            lost = r.lost_s // (_BEARABLE_SHARE * self._duration_s)
            return self._is_mostly_lost(r), len(holders(r)), lost, r.sensor.unit != "J"

        chosen: list[Reading] = []
        for one in sorted(readings, key=preference):
            if not any(
                one.sensor.device in holders(other) or other.sensor.device in holders(one)
                for other in chosen
            ):
                chosen.append(one)
        return chosen


def _joules(readings: Sequence[Reading]) -> float:
    return sum(reading.energy_j for reading in readings)


def settled(by_kind_j: dict[str, float], energy_j: float) -> dict[str, float]:
    """Without kinds that have dropped out, and scaled to the total where parts read more."""
    kept = {
        k: by_kind_j[k] for k in (*PART_KINDS, "other") if by_kind_j.get(k, 0) > 1e-12 * energy_j
    }
    return {kind: joules * (energy_j / sum(kept.values())) for kind, joules in kept.items()}
