"""The rules for which sensors make up a node's total, and for what that leaves out."""

from collections.abc import Iterable, Sequence

from moneq.backends.contract import Sensor


def is_countable(sensor: Sensor) -> bool:
    return sensor.is_energy and sensor.is_summable and not sensor.part_of


def counted(sensors: Sequence[Sensor]) -> list[bool]:
    """Parts that do not overlap, each by the first route that reaches it."""
    devices: set[str] = set()
    flags = []
    for sensor in sensors:
        device = sensor.device or sensor.name
        flags.append(is_countable(sensor) and device not in devices)
        if flags[-1]:
            devices.add(device)
    return flags


def missing_kinds(in_total: Sequence[Sensor], unread: Iterable[Sensor]) -> list[str]:
    """Kinds of hardware that the node has, and whose energy is not all in its total."""
    kinds = {sensor.kind for sensor in unread if is_countable(sensor)}
    if not any(sensor.kind == "cpu" for sensor in in_total):
        kinds.add("cpu")
    return sorted(kinds)
