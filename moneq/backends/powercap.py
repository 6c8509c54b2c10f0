"""RAPL through the kernel's powercap files."""

import os
import re
from collections.abc import Iterator
from functools import partial

from moneq.accounting.sensor import Sensor
from moneq.backends.contract import PowerLimit, Unavailable
from moneq.backends.machine import Machine, list_folder, read_integer, read_text
from moneq.backends.probes import TextNumber, origin
from moneq.backends.support.rapl import RaplRoute, domain_sensor

_FOLDER = "/sys/class/powercap"
_ZONE = re.compile(r"intel-rapl(-mmio)?((?::[0-9a-f]+)+)")
_PACKAGE = re.compile(r"package-((\d+)(?:-die-\d+)?)")
_FIXED_DRAM_RANGE_UJ = 65712999613


class Powercap(RaplRoute):
    access_remedy = (
        "Most kernels since late 2020 let only root read this counter. Ask your administrator "
        "for read access to /sys/class/powercap/intel-rapl*/energy_uj. On a machine of your "
        "own, run: sudo chown $USER /sys/class/powercap/intel-rapl*/energy_uj"
    )

    def discover(self, machine: Machine) -> Iterator[Sensor]:
        zones = _zones(machine)
        if not zones:
            raise Unavailable(
                f"no RAPL zone in {machine.path(_FOLDER)}",
                "On Intel or AMD hardware, load the intel_rapl_msr module. Most virtual "
                "machines have no RAPL. In a container, mount the host's /sys and set "
                "MONEQ_SYSROOT.",
            )
        for zone, path in zones.items():
            name = read_text(f"{path}/name")
            location = _location(name, machine)
            if location:
                yield _sensor("package", location, path, machine)
            elif name.startswith("psys"):
                yield _sensor("psys", name[len("psys-") :], path, machine)
            else:
                parent = zones.get(zone.rpartition(":")[0])
                location = _location(read_text(f"{parent}/name"), machine) if parent else ""
                yield _sensor(name or zone, location, path, machine)

    def power_limits(self, machine: Machine) -> Iterator[PowerLimit]:
        from moneq.backends.support.limit_files import file_limit

        seen = set()
        for sensor in self.discover(machine):
            folder = os.path.dirname(origin(sensor.probe))
            constraint = _long_term_prefix(folder)
            if not sensor.is_summable or not constraint or sensor.name in seen:
                continue
            seen.add(sensor.name)
            in_file = partial(file_limit, sensor.name, sensor.kind, sensor.device)
            lowest = read_integer(f"{constraint}_min_power_uw") or None
            highest = read_integer(f"{constraint}_max_power_uw") or None
            limit = in_file(f"{constraint}_power_limit_uw", lowest, highest)
            if os.path.exists(f"{folder}/enabled"):
                limit = limit._replace(switch=in_file(f"{folder}/enabled", 0, 1))
            yield limit


def package_ratings_w(machine: Machine) -> dict[str, float]:
    """Returns each package's rated power, which stays readable where its counter is not."""
    ratings: dict[str, float] = {}
    for path in _zones(machine).values():
        location = _location(read_text(f"{path}/name"), machine)
        constraint = _long_term_prefix(path) if location else ""
        if constraint and (microwatts := read_integer(f"{constraint}_max_power_uw")):
            ratings.setdefault(location, microwatts * 1e-6)
    return ratings


def _long_term_prefix(zone: str) -> str:
    """Returns how the files of a zone's long-term limit start, which differs between machines."""
    for entry in list_folder(zone):
        if entry.endswith("_name") and read_text(f"{zone}/{entry}") == "long_term":
            return f"{zone}/{entry.removesuffix('_name')}"
    return ""


def _zones(machine: Machine) -> dict[str, str]:
    """Returns each zone's folder, once. MMIO zones come last, since they repeat the others."""
    zones: dict[str, str] = {}
    folders = [machine.path(_FOLDER)]
    for folder in folders:
        for entry in list_folder(folder):
            if _ZONE.fullmatch(entry) and entry not in zones:
                zones[entry] = f"{folder}/{entry}"
                folders.append(zones[entry])

    def order(zone: str) -> tuple[bool, list[int]]:
        return "mmio" in zone, [int(number, 16) for number in zone.split(":")[1:]]

    return {zone: zones[zone] for zone in sorted(zones, key=order)}


def _location(name: str, machine: Machine) -> str:
    """Returns which package a zone is. The folder's number is only the order of registration."""
    match = _PACKAGE.fullmatch(name)
    if not match:
        return ""
    # Some kernels show AMD's one counter once for each die.
    return match[2] if machine.processor.is_amd else match[1]


def _sensor(domain: str, location: str, path: str, machine: Machine) -> Sensor:
    # The range is the value of the 32-bit register's last count, so the wrap is one count on.
    highest_uj = read_integer(f"{path}/max_energy_range_uj")
    if highest_uj and highest_uj >= 2**63:
        highest_uj = None
    step_uj = max((highest_uj or 0) / (2**32 - 1), 1)
    limits = ""
    if not highest_uj:
        limits = "Its range is unknown, so a wrap is a gap."
    elif domain == "core" and machine.processor.is_amd:
        limits = "On AMD this is one core only."
    elif highest_uj == _FIXED_DRAM_RANGE_UJ:
        limits = "The kernel rounds this unit up, so it reads 0.27% high."
    wraps_at = highest_uj + round(step_uj) if highest_uj else None
    probe = TextNumber(f"{path}/energy_uj")
    sensor = domain_sensor(domain, location, probe, 1e-6, wraps_at, limits)
    return sensor._replace(resolution=step_uj * 1e-6)
