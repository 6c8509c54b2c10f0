"""Sorts a node's power sensors into its parts: the sets that add up to all of one kind."""

import re
from collections.abc import Container, Sequence

from moneq.accounting.sensor import Sensor
from moneq.accounting.topology import Topology, kinds_held
from moneq.common.hardware import PART_KINDS

MODULE = "module"
_IN_BAND = "in-band"
# The names that back ends agree on. Any other back end has its own for the same hardware.
_COMMON_NAME = re.compile(r"gpu-\w+:\w\w:\w\w\.\w|(package-|dram-|grace-|module-|mic)\d")

Sensors = tuple[Sensor, ...]
# By kind and then by family, which is who names the devices. In-band sensors come first.
Parts = dict[str, dict[str, Sensors]]


def part_kind(sensor: Sensor) -> str:
    """Returns the sensor's kind, or MODULE for a board that holds every kind of part."""
    is_module = sensor.kind == "other" and kinds_held(sensor) == set(PART_KINDS)
    return MODULE if is_module else sensor.kind


def parts_of(sensors: Sequence[Sensor], topology: Topology, counted: Container[Sensor]) -> Parts:
    """Returns the outermost of `sensors`, which has one for each device, by kind and family."""
    holders = {sensor.device for sensor in sensors if sensor.kind in PART_KINDS}
    families = {sensor: _family(sensor, sensor in counted) for sensor in sensors}
    parts: Parts = {kind: {} for kind in (*PART_KINDS, MODULE)}
    for sensor in sorted(sensors, key=lambda sensor: families[sensor] != _IN_BAND):
        # Cores and integrated GPUs stand for nothing, even where their package is unread.
        is_inner = holders.intersection(topology.ancestors(sensor)) or "package" in sensor.part_of
        if part_kind(sensor) in parts and not is_inner and not sensor.is_estimate:
            of_kind, family = parts[part_kind(sensor)], families[sensor]
            of_kind[family] = (*of_kind.get(family, ()), sensor)
    return {kind: of_kind for kind, of_kind in parts.items() if of_kind}


def without_overlap(parts: Parts, families: dict[str, str]) -> dict[str, str]:
    """Returns a family for each kind, less the kinds that another holds, as an APU does its CPU."""
    kept = dict(families)
    for kind in reversed(families):
        if kind in kept:
            held = set[str]().union(*map(kinds_held, parts[kind][kept[kind]])) - {kind}
            kept = {other: family for other, family in kept.items() if other not in held}
    return kept


def _family(sensor: Sensor, is_counted: bool) -> str:
    if sensor.backend == "cray_pm":
        return "Cray's"
    # Sensors that are counted together are known to be on different hardware.
    if is_counted or _COMMON_NAME.match(sensor.device):
        return _IN_BAND
    # Each of hwmon's drivers is a meter of its own.
    return re.split(r"-\d|/", sensor.name)[0] if sensor.backend == "hwmon" else sensor.backend
