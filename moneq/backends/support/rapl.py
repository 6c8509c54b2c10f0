"""What the three routes to RAPL share: the domains, their names and what holds what."""

from moneq.accounting.sensor import Sensor
from moneq.backends.contract import Backend
from moneq.backends.machine import Machine
from moneq.backends.probes import Probe

_KINDS = {"package": "cpu", "core": "cpu", "uncore": "gpu", "dram": "memory"}


class RaplRoute(Backend):
    """A back end that reads RAPL's counters. Only one of them is used on a node."""

    route_to = "RAPL"
    refresh_s = 0.001


def counter_locations(machine: Machine) -> dict[int, str]:
    """Returns, for each CPU, which set of counters it reads: `0`, or `0-die-1`.

    Intel has a set for each die, and AMD one for each package.
    """
    locations = machine.locations
    dies = set(locations.values())
    if machine.processor.is_amd or len(dies) == len({die.package for die in dies}):
        return {cpu: str(location.package) for cpu, location in locations.items()}
    return {cpu: f"{location.package}-die-{location.die}" for cpu, location in locations.items()}


def domain_sensor(
    domain: str, location: str, probe: Probe, scale: float, wraps_at: int | None, limits: str = ""
) -> Sensor:
    """Returns the energy counter of a domain, such as `dram`, named alike by every route."""
    name = f"{domain}-{location}" if location else domain
    if domain == "psys":
        limits = "What the platform domain covers depends on the board."
    kind = _KINDS.get(domain, "other")
    sensor = Sensor(name, kind, "J", probe, scale, wraps_at=wraps_at, device=name, limits=limits)
    package = f"package-{location}" if domain in ("core", "uncore") else ""
    return sensor._replace(part_of=package, is_summable=domain in ("package", "dram"))
