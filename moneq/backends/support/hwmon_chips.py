"""The channels of a hwmon chip. For known chips: what each measures, and what contains what."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from moneq.accounting.sensor import Sensor
from moneq.backends.machine import read_integer, read_text
from moneq.backends.probes import Product, TextNumber
from moneq.common.hardware import MI300A, MI300A_LIMITS, NODE, PART_KINDS, device_name

# The unit of each quantity, and what a count is in it. Counters come first.
_QUANTITIES = {
    "energy": ("J", 1e-6),
    "power": ("W", 1e-6),
    "in": ("V", 1e-3),
    "curr": ("A", 1e-3),
    "temp": ("degC", 1e-3),
    "fan": ("rpm", 1.0),
}
_FILE = r"(energy|power|in|curr|temp|fan)(\d+)_(input|average)"
_UNKNOWN = "What it covers is not known, so it is not counted."
_UNDOCUMENTED_REFRESH_S = 0.1


class Chip(NamedTuple):
    """One folder of /sys/class/hwmon."""

    driver: str
    title: str  # The driver's name, with the ordinal if it has several chips.
    ordinal: int
    device: str  # Such as a PCI address.
    files: dict[str, str]

    def text(self, file: str) -> str:
        return read_text(self.files.get(file, ""))

    @property
    def refresh_s(self) -> float:
        """Returns the update period, or 0 if the driver does not say."""
        return min((read_integer(self.files.get("update_interval", "")) or 0) / 1e3, 86400)

    def name(self, channel: str, label: str) -> str:
        """Returns a sensor's name, which has the channel as labels are optional and not unique."""
        return f"{self.title}/{channel} ({label})" if label else f"{self.title}/{channel}"

    @property
    def gpu(self) -> str:
        return device_name(self.device or self.title)


def chip_sensors(chip: Chip) -> Iterator[Sensor]:
    # In this order a channel's input comes before its average, and so is preferred.
    names = sorted(chip.files, reverse=True)
    files = [match for name in names if (match := re.fullmatch(_FILE, name))]
    for file in sorted(files, key=lambda file: (list(_QUANTITIES).index(file[1]), int(file[2]))):
        channel, (unit, scale) = f"{file[1]}{int(file[2])}", _QUANTITIES[file[1]]
        label = chip.text(f"{channel}_label") or chip.text(f"{channel}_oem_info")
        probe = TextNumber(chip.files[file[0]])
        sensor = Sensor(chip.name(channel, label), "other", unit, probe, scale)
        if sensor.is_energy:  # No slow thermometer holds up a power meter.
            sensor = sensor._replace(group="power", refresh_s=chip.refresh_s)
        yield from _classified(chip, channel, label, sensor)


def _classified(chip: Chip, channel: str, label: str, sensor: Sensor) -> list[Sensor]:
    """Returns the sensors of one channel, with as much as is known of them."""
    if chip.driver == "ina3221":
        return _ina3221(chip, channel, label, sensor)
    if not sensor.is_energy:
        return [_status(chip, label, sensor)]
    rule = _RULES.get(re.sub(r"_gt\d+$", "_gt", chip.driver))
    own = sensor._replace(group=chip.driver, refresh_s=sensor.refresh_s or _UNDOCUMENTED_REFRESH_S)
    known = rule(chip, label, own) if rule else None
    return [known or sensor._replace(limits=_UNKNOWN)]


def _status(chip: Chip, label: str, sensor: Sensor) -> Sensor:
    """Gives a temperature, voltage, current or fan its device, if that is known."""
    if chip.driver in ("coretemp", "k10temp"):
        offset = "A control value, which can carry an offset." if label == "Tctl" else ""
        return sensor._replace(kind="cpu", device=f"package-{chip.ordinal}", limits=offset)
    if chip.driver in ("amdgpu", "i915", "xe"):
        return sensor._replace(kind="gpu", device=chip.gpu)
    return sensor


def _part(sensor: Sensor, kind: str, device: str, *includes: str, of: str = NODE) -> Sensor:
    return sensor._replace(kind=kind, device=device, part_of=of, includes=includes)


def _rail(sensor: Sensor, kind: str, device: str, of: str) -> Sensor:
    """Marks a sensor as only shown, since it is too small a part to stand for anything."""
    return sensor._replace(kind=kind, device=device, part_of=of, is_summable=False)


def _ibmpowernv(chip: Chip, label: str, sensor: Sensor) -> Sensor | None:
    if sensor.unit == "W":
        sensor = sensor._replace(resolution=1)
    if label == "System":
        return sensor._replace(kind="node", limits="It is the DC side, without the supplies' loss.")
    if label in ("Fan", "IO", "Storage"):
        return _part(sensor, "other", label.lower())
    if label.startswith("APSS"):
        return sensor._replace(limits="A raw channel that repeats others, so it is not counted.")
    if match := re.fullmatch(r"Chip (\d+) ?(|Vdd|Vdn|Memory|GPU)", label):
        processor, part = f"chip-{match[1]}", match[2].lower()
        if part in ("vdd", "vdn"):
            return _rail(sensor, "cpu", f"{processor}-{part}", processor)
        # The memory and the GPUs behind a processor are not part of it.
        return _part(sensor, part or "cpu", f"{processor}-{part}".rstrip("-"), part or "cpu")
    return None


def _occ(chip: Chip, label: str, sensor: Sensor) -> Sensor | None:
    match = re.fullmatch(r"(?:(\d+)_)?(system|proc|vdd|vdn)", label)
    if not match:
        return None
    # Its average is over all samples since boot.
    is_present = isinstance(sensor.probe, TextNumber) and sensor.probe.path.endswith("_input")
    sensor = sensor._replace(refresh_s=1.0, resolution=1, is_draw=is_present)
    processor = f"{chip.title}-proc"
    if match[2] == "system":
        return sensor._replace(kind="node")
    if match[2] == "proc":
        return _part(sensor, "cpu", processor, "cpu")
    return _rail(sensor, "cpu", f"{chip.title}-{match[2]}", processor)


def _power_meter(chip: Chip, label: str, sensor: Sensor) -> Sensor | None:
    """Classifies ACPI's meter, which is also how NVIDIA Grace reports."""
    window_ms = read_integer(chip.files.get("power1_average_interval", "")) or 1000
    window_s = min(window_ms / 1000, 86400)
    sensor = sensor._replace(refresh_s=window_s, read_within_s=1.0, resolution=1e-3)
    if match := re.fullmatch(r"(Module|Grace|CPU|SysIO) Power Socket (\d+)", label):
        module, grace = f"module-{match[2]}", f"grace-{match[2]}"
        sensor = sensor._replace(
            limits=f"A mean over {window_ms} ms. A longer interval misses what lies between."
        )
        if match[1] == "Module":
            return _part(sensor, "other", module, *PART_KINDS)
        if match[1] == "Grace":
            return _part(sensor, "cpu", grace, "cpu", "memory", of=module)
        return _rail(sensor, "cpu", f"{grace}-{match[1].lower()}", grace)
    if "socket" in label.lower():
        return None
    return sensor._replace(
        kind="node", limits="The firmware decides what it covers. It is taken as the whole node."
    )


def _amdgpu(chip: Chip, label: str, sensor: Sensor) -> Sensor | None:
    if not sensor.name.startswith(chip.name("power1", "")):
        return None
    if chip.text("in1_label") == "vddnb":  # Only the APUs of desktops and laptops have that rail.
        return _part(sensor, "cpu", "package-0")._replace(limits="On an APU it is the package.")
    if "device" in chip.files and read_text(f"{chip.files['device']}/device") == hex(MI300A):
        return _part(sensor, "gpu", chip.gpu, *PART_KINDS)._replace(limits=MI300A_LIMITS)
    limits = "On MI250X one die reports for the card. Some kernels wake a sleeping GPU to read it."
    return _part(sensor, "gpu", chip.gpu)._replace(limits=limits)


def _amd_energy(chip: Chip, label: str, sensor: Sensor) -> Sensor | None:
    """Classifies amd_energy's counters, which are those of RAPL."""
    if match := re.fullmatch(r"Esocket(\d+)", label):
        return _part(sensor, "cpu", f"package-{int(match[1])}")._replace(refresh_s=0.001)
    if label.startswith("Ecore"):
        # Reading a core's counter interrupts that core, so it goes with the slow sensors.
        return _rail(sensor, "cpu", label[1:], "a package")._replace(group="cores", refresh_s=1.0)
    return None


def _amd_hsmp(chip: Chip, label: str, sensor: Sensor) -> Sensor:
    return _part(sensor, "cpu", f"package-{chip.ordinal}")._replace(resolution=1e-3)


def _intel_gpu(chip: Chip, label: str, sensor: Sensor) -> Sensor:
    # The driver widens a 32-bit register only when it is read, and at 1 kW that wraps in 262 s.
    sensor = sensor._replace(group="intel-gpu", read_within_s=60.0)
    if "_gt" in chip.driver:
        return _rail(sensor, "gpu", f"{chip.gpu}-{chip.driver.partition('_')[2]}", chip.gpu)
    if label == "pkg":
        return _part(sensor, "gpu", f"{chip.gpu}-pkg", of=chip.gpu)
    return _part(sensor, "gpu", chip.gpu)


# The kind of each rail of a Jetson. It is not known whether VIN_SYS_5V0 holds VDDQ_VDD2_1V8AO.
_JETSON_RAILS = {
    **dict.fromkeys(("VDD_IN", "POM_5V_IN"), "node"),
    **dict.fromkeys(("VDD_CPU_CV", "VDD_CPU_GPU_CV", "POM_5V_CPU"), "cpu"),
    **dict.fromkeys(("VDD_GPU_SOC", "POM_5V_GPU"), "gpu"),
    **dict.fromkeys(("VDD_SOC", "VIN_SYS_5V0"), "other"),
}


def _ina3221(chip: Chip, channel: str, label: str, sensor: Sensor) -> list[Sensor]:
    """Adds a rail's power, as its voltage times its current, since the chip has no such file."""
    if channel in ("in4", "in5", "in6", "in7"):
        return [sensor._replace(scale=1e-6, limits="The voltage across a shunt.")]
    rail = channel.removeprefix("in")
    current = chip.files.get(f"curr{rail}_input")
    if rail not in ("1", "2", "3") or not current or not isinstance(sensor.probe, TextNumber):
        return [sensor]
    name, product = chip.name(f"power{rail}", label), Product(sensor.probe, TextNumber(current))
    refresh_s = chip.refresh_s or _UNDOCUMENTED_REFRESH_S
    power = Sensor(name, "other", "W", product, 1e-6, group=chip.driver, refresh_s=refresh_s)
    kind = _JETSON_RAILS.get(label)
    if kind == "node":
        return [power._replace(kind=kind, limits="It is the module, without its board."), sensor]
    return [_part(power, kind, label) if kind else power._replace(limits=_UNKNOWN), sensor]


_RULES: dict[str, Callable[[Chip, str, Sensor], Sensor | None]] = {
    "ibmpowernv": _ibmpowernv,
    "occ": _occ,
    "power_meter": _power_meter,
    "amdgpu": _amdgpu,
    "amd_energy": _amd_energy,
    "amd_hsmp_hwmon": _amd_hsmp,
    "i915": _intel_gpu,
    "i915_gt": _intel_gpu,
    "xe": _intel_gpu,
}
