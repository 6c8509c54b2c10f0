"""Linux's hardware monitors. What their channels measure is in hwmon_chips.py."""

import errno
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cache

from moneq.accounting.sensor import Sensor
from moneq.backends.contract import Allotment, Backend, Unavailable
from moneq.backends.machine import Machine, list_folder, read_text
from moneq.backends.probes import TextNumber
from moneq.common.hardware import device_name

_FOLDER = "/sys/class/hwmon"
_QUANTITIES = {
    "energy": ("J", 1e-6),
    "power": ("W", 1e-6),
    "in": ("V", 1e-3),
    "curr": ("A", 1e-3),
    "temp": ("degC", 1e-3),
    "fan": ("rpm", 1.0),
}
_FILE = r"(energy|power|in|curr|temp|fan)(\d+)_(input|average)"


class Hwmon(Backend):
    name = "hwmon"
    groups_are_meters = True
    refresh_s = 1.0  # Most drivers keep a value this long, and a read can wake a core or a bus.
    passing_errors = (
        *(errno.EAGAIN, errno.ENODATA, errno.EBADMSG, errno.EBUSY, errno.ENODEV, errno.EIO),
        errno.EREMOTEIO,
        errno.EPERM,  # amdgpu's answer while it sleeps. A lack of rights is EACCES.
    )
    reads = "`/sys/class/hwmon`"
    needs = "Nothing, except read access for `amd_energy`"
    checked_against = "Planted chips, and trees from the tests of node_exporter and CEEMS"

    def discover(self, machine: Machine) -> Iterator[Sensor]:
        found = _chips(machine)
        if not found:
            raise Unavailable(
                f"no chip in {machine.path(_FOLDER)}",
                "Load the machine's sensor driver, such as acpi_power_meter. Most virtual "
                "machines have none.",
            )
        from moneq.backends.support.hwmon_chips import Chip, explain

        totals, seen = Counter(driver for driver, _, _ in found), Counter[str]()
        sensors: list[Sensor] = []
        for driver, device, folder in found:
            title = f"{driver}-{seen[driver]}" if totals[driver] > 1 else driver
            chip = Chip(driver, title, seen[driver], device, _files(folder))
            seen[driver] += 1
            for quantity, index, path in _channels(chip.files):
                channel = f"{quantity}{index}"
                label = chip.text(f"{channel}_label") or chip.text(f"{channel}_oem_info")
                unit, scale = _QUANTITIES[quantity]
                sensor = Sensor(chip.name(channel, label), "other", unit, TextNumber(path), scale)
                if sensor.is_energy:  # No slow thermometer holds up a power meter.
                    sensor = sensor._replace(group="power", refresh_s=chip.refresh_s)
                sensors += explain(chip, channel, label, sensor)
        # Of two meters of the whole node, the first chip's is counted.
        yield from sorted(sensors, key=lambda sensor: not sensor.is_energy)

    def allot(self, machine: Machine, variables: Mapping[str, str]) -> dict[str, Allotment]:
        allotments = _intel_allotments(machine, variables)
        if any(driver == "amdgpu" for driver, _, _ in _chips(machine)):
            from moneq.backends.support import (
                amd_gpus,  # Most nodes have no such chip, and need not pay.
            )

            allotments |= amd_gpus.allot_from_sysfs(machine, variables)
        return allotments


@cache
def _chips(machine: Machine) -> list[tuple[str, str, str]]:
    """Each one's driver, device and folder. The folder's number is only the order of probing."""
    root = machine.path(_FOLDER)
    folders = (f"{root}/{entry}" for entry in list_folder(root))
    return sorted(((_driver(f), _device(f), f) for f in folders), key=_natural)


def _intel_allotments(machine: Machine, variables: Mapping[str, str]) -> dict[str, Allotment]:
    chips = [chip for chip in _chips(machine) if re.fullmatch(r"(i915|xe)(_gt\d+)?", chip[0])]
    if not chips:
        return {}
    from moneq.backends.support import gpus, intel_gpus

    tiles, closed = Counter[str](), {}
    for driver, address, folder in chips:
        if not address:
            continue
        if gpus.may_render(machine.path("/dev"), list_folder(f"{folder}/device/drm")):
            tiles[address] += "_gt" in driver
        else:
            closed[device_name(address)] = Allotment(())
    return closed | intel_gpus.allotments(tiles, variables)


def _driver(folder: str) -> str:
    return read_text(f"{folder}/name") or read_text(f"{folder}/device/name") or "unnamed"


def _device(folder: str) -> str:
    link = f"{folder}/device"
    return os.path.basename(os.path.realpath(link)) if os.path.islink(link) else ""


def _natural(texts: tuple[str, ...]) -> list[str]:
    """So that 10 comes after 9."""
    return [re.sub(r"\d+", lambda digits: digits[0].zfill(12), text) for text in texts]


def _files(folder: str) -> dict[str, str]:
    """Paths by name. Old drivers keep their files in the device's folder."""
    places = (f"{folder}/device", folder)
    return {entry: f"{place}/{entry}" for place in places for entry in list_folder(place)}


def _channels(files: dict[str, str]) -> list[tuple[str, int, str]]:
    """Counters come first. A channel with both an input and an average is taken by its input."""
    matches = (re.fullmatch(_FILE, name) for name in sorted(files, reverse=True))
    channels = [(m[1], int(m[2]), files[m[0]]) for m in matches if m]
    return sorted(channels, key=lambda channel: (list(_QUANTITIES).index(channel[0]), channel[1]))


BACKEND = Hwmon()
