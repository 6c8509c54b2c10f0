"""The totals that a node's power sensors can make, besides the one that the run counts."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from moneq.analysis.node_groups import NodeGroup
from moneq.analysis.parts import MODULE, Parts, Sensors, without_overlap
from moneq.common.hardware import NODE


class SensorSum(NamedTuple):
    """Sensors that do not overlap, so that their sum could be a node's total."""

    name: str
    by_kind: dict[str, Sensors]

    @property
    def sensors(self) -> Sensors:
        return sum(self.by_kind.values(), ())

    @property
    def sources(self) -> dict[str, str]:
        """For each kind, the back ends that read it. A node meter has its own name."""
        return {
            kind: sensors[0].full_name if kind == NODE else backend_names(sensors)
            for kind, sensors in self.by_kind.items()
        }


def alternative_totals(group: NodeGroup) -> list[SensorSum]:
    """Returns each node meter, and then each different sum of parts."""
    meters = [SensorSum("node meter", {NODE: (meter,)}) for meter in group.devices.get(NODE, ())]
    return meters + list({total.sensors: total for total in _sums(group.parts)}.values())


def widest_sum(parts: Parts) -> Sensors:
    """Returns the parts that leave out least, from in-band sensors where they reach."""
    firsts = {kind: next(iter(families)) for kind, families in parts.items()}
    return _sum(parts, firsts).sensors if parts else ()


def backend_names(sensors: Sensors) -> str:
    return ", ".join(dict.fromkeys(sensor.backend for sensor in sensors))


def _sums(parts: Parts) -> Iterator[SensorSum]:
    """Yields the sum of each family, then that of each family's modules, then every mixture."""
    plain = {kind: families for kind, families in parts.items() if kind != MODULE}
    for family in dict.fromkeys(family for families in plain.values() for family in families):
        yield _sum(parts, {kind: family for kind in plain if family in plain[kind]})
    for family in parts.get(MODULE, ()):
        yield _sum(parts, {MODULE: family})
    if plain:
        for families in product(*plain.values()):
            yield _sum(parts, dict(zip(plain, families, strict=True)))


def _sum(parts: Parts, families: dict[str, str]) -> SensorSum:
    families = without_overlap(parts, families)
    first, *others = set(families.values())
    name = "mixture" if others else f"{first} {'modules' if MODULE in families else 'parts'}"
    return SensorSum(name, {kind: parts[kind][family] for kind, family in families.items()})
