"""A node's power sensors as hardware: which are its parts, and the totals that they can make."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from typing import NamedTuple

from moneq.common.hardware import NODE, PART_KINDS

IN_BAND, CRAY = "in-band", "Cray's"
MODULE = "module"
_KINDS = (*PART_KINDS, MODULE)
# The names that back ends agree on. Any other back end has its own for the same hardware.
_COMMON_NAME = re.compile(r"gpu-\w+:\w\w:\w\w\.\w|(package-|dram-|grace-|module-|mic)\d")
# The columns of `Run.sensors` that a `Sensor` has, in its order.
DECLARED = ["backend", "name", "kind", "unit", "device", "part_of", "includes"]


class Sensor(NamedTuple):
    """A power or energy sensor of a node."""

    number: int  # Its row in `Run.sensors`.
    backend: str
    name: str
    kind: str
    unit: str
    device: str
    part_of: str
    includes: str
    is_counted: bool
    is_alive: bool  # It read more than zero.

    @property
    def title(self) -> str:
        return f"{self.backend}/{self.name}"

    @property
    def is_apu(self) -> bool:
        """Its GPU holds the CPU and the memory too."""
        return self.kind == "gpu" and "cpu" in self.includes.split(",")


Sensors = tuple[Sensor, ...]
# By kind and then by who names them: sensors that add up to all of that kind.
Parts = dict[str, dict[str, Sensors]]


class Total(NamedTuple):
    name: str
    sensors: dict[str, Sensors]  # By kind.

    @property
    def summed(self) -> Sensors:
        return sum(self.sensors.values(), ())


def by_device(sensors: Iterable[Sensor]) -> dict[str, list[Sensor]]:
    """The devices that drew power. Each one's best sensor is first: a counter, if that works."""
    devices: dict[str, list[Sensor]] = {}
    for sensor in sorted(sensors, key=lambda sensor: (not sensor.is_alive, sensor.unit != "J")):
        if sensor.device in devices or (sensor.device and sensor.is_alive):
            devices.setdefault(sensor.device, []).append(sensor)
    return devices


def parts_of(devices: dict[str, list[Sensor]]) -> Parts:
    def kind_of(sensor: Sensor) -> str:
        return MODULE if sensor.device.startswith("module-") else sensor.kind

    holders = {device for device, own in devices.items() if kind_of(own[0]) in PART_KINDS}
    parts: Parts = {kind: {} for kind in _KINDS}
    for best, *_ in sorted(devices.values(), key=lambda own: _family(own[0]) != IN_BAND):
        # Cores and integrated GPUs stand for nothing, even where their package is unread.
        is_inner = best.part_of in holders or "package" in best.part_of
        if kind_of(best) in parts and not is_inner and best.backend != "estimate":
            families = parts[kind_of(best)]
            families[_family(best)] = (*families.get(_family(best), ()), best)
    return {kind: families for kind, families in parts.items() if families}


def totals_of(devices: dict[str, list[Sensor]], parts: Parts) -> list[Total]:
    meters = [Total("node meter", {NODE: (meter,)}) for meter in devices.get(NODE, ())]
    return meters + list({total.summed: total for total in _sums(parts)}.values())


def widest(parts: Parts) -> Total | None:
    """The sum that leaves out least, from in-band sensors where they reach."""
    if MODULE in parts:
        return _sum(parts, {MODULE: next(iter(parts[MODULE]))})
    return _sum(parts, {kind: next(iter(own)) for kind, own in parts.items()}) if parts else None


def backends(sensors: Sequence[Sensor]) -> str:
    return ", ".join(dict.fromkeys(sensor.backend for sensor in sensors))


def _family(sensor: Sensor) -> str:
    if sensor.backend == "cray_pm":
        return CRAY
    # Sensors that are counted together are known to be on different hardware.
    if sensor.is_counted or _COMMON_NAME.match(sensor.device):
        return IN_BAND
    # Each of hwmon's drivers is a meter of its own.
    return re.split(r"-\d|/", sensor.name)[0] if sensor.backend == "hwmon" else sensor.backend


def _sums(parts: Parts) -> Iterator[Total]:
    plain = {kind: families for kind, families in parts.items() if kind != MODULE}
    for family in dict.fromkeys(family for families in plain.values() for family in families):
        yield _sum(parts, {kind: family for kind in plain if family in plain[kind]})
    for family in parts.get(MODULE, ()):
        yield _sum(parts, {MODULE: family})
    for families in product(*plain.values()) if plain else ():
        yield _sum(parts, dict(zip(plain, families, strict=True)))


def _sum(parts: Parts, families: dict[str, str]) -> Total:
    if "gpu" in families and any(sensor.is_apu for sensor in parts["gpu"][families["gpu"]]):
        families = {"gpu": families["gpu"]}
    first, *others = set(families.values())
    name = "mixture" if others else f"{first} {'modules' if MODULE in families else 'parts'}"
    return Total(name, {kind: parts[kind][family] for kind, family in families.items()})
