"""What the three routes to RAPL share: the domains, their names and what holds what."""

from moneq.accounting.sensor import Sensor
from moneq.backends.contract import Backend
from moneq.backends.machine import Machine
from moneq.backends.probes import Probe

_KINDS = {"package": "cpu", "core": "cpu", "uncore": "gpu", "dram": "memory"}


class RaplRoute(Backend):
    route_to = "RAPL"
    refresh_s = 0.001


def counter_sites(machine: Machine) -> dict[int, str]:
    """For each CPU, which set of counters it reads: `0`, or `0-die-1`.

    Intel has a set for each die, and AMD one for each package.
    """
    places = machine.places
    dies = set(places.values())
    if machine.processor.is_amd or len(dies) == len({die.package for die in dies}):
        return {cpu: str(place.package) for cpu, place in places.items()}
    return {cpu: f"{place.package}-die-{place.die}" for cpu, place in places.items()}


def domain_sensor(
    domain: str,
    site: str,
    probe: Probe,
    joules_per_count: float,
    wraps_at: int | None,
    limits: str = "",
) -> Sensor:
    name = f"{domain}-{site}" if site else domain
    if domain == "psys":
        limits = "What the platform domain covers depends on the board."
    return Sensor(
        name=name,
        kind=_KINDS.get(domain, "other"),
        unit="J",
        probe=probe,
        scale=joules_per_count,
        is_counter=True,
        wraps_at=wraps_at,
        device=name,
        part_of=f"package-{site}" if domain in ("core", "uncore") else "",
        is_summable=domain in ("package", "dram"),
        limits=limits,
    )
