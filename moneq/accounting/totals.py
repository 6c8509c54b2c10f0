"""The rules for a node's total: what is counted, how it splits by kind, and what it leaves out.

They know no hardware. All that they go by is what back ends declare, and what was read.
"""

import re
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from moneq.accounting.health import Fault, Meter, fault, worth
from moneq.backends.contract import Sensor
from moneq.common.hardware import NODE, PART_KINDS


class _Claim(NamedTuple):
    """A sensor's claim to stand for some hardware."""

    backend: str
    sensor: Sensor
    group: str = ""  # If the back end's groups know nothing of each other.

    @property
    def meter(self) -> tuple[str, str]:
        return self.backend, self.group


class Total:
    """`counted` and `parts` are positions in `meters`, which are in order of preference."""

    def __init__(self, meters: Sequence[Meter]) -> None:
        self.meters = meters
        self._claims = [
            _Claim(m.backend.name, m.sensor, m.sensor.group * m.backend.groups_are_meters)
            for m in meters
        ]
        self._parents = {m.sensor.device: m.sensor.part_of for m in meters if m.sensor.part_of}
        self.faults = {i: fault(m, meters) for i, m in enumerate(meters) if m.sensor.is_countable}

        estimates = [i for i in self.faults if meters[i].backend.is_estimate]
        present = [i for i, f in self.faults.items() if i not in estimates and f != Fault.ABSENT]
        self._ours = ours = [i for i in present if not meters[i].sensor.is_foreign]
        self.is_measured = any(not self.faults[i] or meters[i].integral for i in ours)
        # A total is never part estimate and part measurement.
        self.is_estimated = bool(estimates) and not self.is_measured
        self.counted = estimates[:1] if self.is_estimated else self._disjoint(ours)

        # A sensor of a whole node or module is split by what other sensors see inside it.
        self.wholes = [i for i in self.counted if meters[i].sensor.kind not in PART_KINDS]
        inside = [
            i
            for i in present
            if meters[i].sensor.kind in PART_KINDS and meters[i].integral
            if any(self._covers(self._claims[whole], self._claims[i]) for whole in self.wholes)
        ]
        # A meter's own parts are measured as it is, so they leave the truest remainder.
        own = {self._claims[whole].meter for whole in self.wholes}
        self.parts = self._disjoint(
            inside, favoured=[i for i in inside if self._claims[i].meter in own]
        )

    def joules(self, positions: Iterable[int]) -> float:
        return sum(self.meters[i].integral for i in positions)

    def by_kind_j(self) -> dict[str, float]:
        whole_j, parts_j = self.joules(self.wholes), self.joules(self.parts)
        # Parts that read more than the whole are scaled to fit it.
        shares = dict.fromkeys(self.parts, min(whole_j / parts_j, 1.0) if parts_j else 1.0)
        shares |= {i: 1.0 for i in self.counted if i not in self.wholes}
        kinds: dict[str, float] = {}
        for i in sorted(shares, key=lambda i: PART_KINDS.index(self.meters[i].sensor.kind)):
            kind = self.meters[i].sensor.kind
            kinds[kind] = kinds.get(kind, 0.0) + self.meters[i].integral * shares[i]
        return kinds | ({"other": max(whole_j - parts_j, 0.0)} if self.wholes else {})

    def lacks(self, backend: str, sensor: Sensor) -> bool:
        claim = _Claim(backend, sensor)
        return not any(self._covers(self._claims[i], claim) for i in self.counted)

    def missing(self, unread: Iterable[tuple[str, Sensor]]) -> list[str]:
        """Kinds of hardware that the node has, and whose energy is not all in its total."""
        if self.is_estimated:
            return []
        claims = [self._claims[i] for i in self.counted]
        kinds = {"cpu"}.difference(*(_kinds(claim.sensor) for claim in claims))
        lacking = [_Claim(*one) for one in unread if self.lacks(*one)]
        for outer in lacking:
            inside = (_kinds(claim.sensor) for claim in claims if self._covers(outer, claim))
            is_part = outer.sensor.kind in PART_KINDS
            kinds |= {outer.sensor.kind} if is_part else _kinds(outer.sensor).difference(*inside)
        for i in self.counted:
            if self.faults[i] in (Fault.UNREAD, Fault.FROZEN):
                kinds |= {self.meters[i].sensor.kind, *self.meters[i].sensor.includes}
        # Where there is only a node meter, nobody knows which parts the node has.
        sensors = [claim.sensor for claim in self._claims + lacking if claim.sensor.is_energy]
        known = {kind for sensor in sensors for kind in (sensor.kind, *sensor.includes)}
        return sorted(kinds & {"cpu", *known})

    def stand_ins(self, position: int) -> list[int]:
        """What is counted in place of a faulty sensor that would otherwise have been."""
        if position in self.counted or position not in self._disjoint(
            self._ours, trusting=position
        ):
            return []
        return [i for i in self.counted if self._overlap(i, position) and not self.faults[i]]

    def _disjoint(
        self, positions: list[int], trusting: int = -1, favoured: Container[int] = ()
    ) -> list[int]:
        """The widest sensors that do not overlap. A faulty one fills only what others leave."""

        def preference(i: int) -> tuple[object, ...]:
            sensor, is_faulty = self.meters[i].sensor, bool(self.faults[i]) and i != trusting
            width = (sensor.kind != "node", -len(sensor.includes), len(self._ancestors(sensor)))
            return is_faulty, i not in favoured, *width, -worth(self.meters[i]) * is_faulty, i

        chosen: list[int] = []
        for i in sorted(positions, key=preference):
            if not any(self._overlap(i, other) for other in chosen):
                chosen.append(i)
        return sorted(chosen)

    def _overlap(self, one: int, other: int) -> bool:
        first, second = self._claims[one], self._claims[other]
        return self._covers(first, second) or self._covers(second, first)

    def _covers(self, outer: _Claim, inner: _Claim) -> bool:
        wide, narrow = outer.sensor, inner.sensor
        if wide.kind == "node" or wide.device in (narrow.device, *self._ancestors(narrow)):
            return True
        # Among themselves, a meter's sensors have part_of to say what holds what. So have those
        # of two meters that number such devices alike, as module-0 and module-1.
        stems = [{_stem(d) for d in (s.device, *self._ancestors(s))} for s in (wide, narrow)]
        is_stranger = outer.meter != inner.meter and stems[0].isdisjoint(stems[1])
        return is_stranger and not {narrow.kind, *narrow.includes}.isdisjoint(wide.includes)

    def _ancestors(self, sensor: Sensor) -> list[str]:
        """Without the node itself, which holds everything whether that is declared or not."""
        ancestors: list[str] = []
        parent = sensor.part_of
        while parent and parent != NODE and parent not in ancestors:
            ancestors.append(parent)
            parent = self._parents.get(parent, "")
        return ancestors


def _stem(device: str) -> str:
    return re.sub(r"-\d[0-9a-f:.]*$", "-", device)


def _kinds(sensor: Sensor) -> set[str]:
    return set(PART_KINDS) if sensor.kind == "node" else set(sensor.includes or [sensor.kind])
