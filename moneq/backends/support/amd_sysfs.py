"""AMD GPUs as the amdgpu driver shows them, which is all that AMD's libraries read too."""

import os
import re
import struct
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from moneq.accounting.sensor import Sensor
from moneq.backends.contract import PowerLimit
from moneq.backends.machine import Machine, list_folder, read_integer, read_text
from moneq.backends.probes import MarkedLine, Rate, TableWord, TextNumber
from moneq.backends.support import gpus
from moneq.backends.support.limit_files import file_limit
from moneq.common.hardware import MI300A, device_name, pci_address

JOULES_PER_COUNT = 2**-16
TEMPERATURES = ("edge", "junction", "memory")  # In the order of the libraries' numbers.


class _MetricsLayout(NamedTuple):
    """The offsets of the fields of gpu_metrics."""

    watts: int
    energy: int
    clock: int
    tick_ns: int = 1


# By the content revision of format 1. 1.2 and 1.3 have the firmware's own time of the update.
_LAYOUTS = {
    1: _MetricsLayout(22, 24, 32),
    **dict.fromkeys((2, 3), _MetricsLayout(22, 24, 96, 10)),
    **dict.fromkeys((4, 7, 8), _MetricsLayout(10, 24, 32)),
    5: _MetricsLayout(10, 88, 96),
    6: _MetricsLayout(10, 16, 24),
}


class SysfsDie(NamedTuple):
    """One die of a GPU, which the driver calls a card."""

    address: str
    folder: str
    hwmon: str
    table: bytes  # gpu_metrics, as it was found.

    @property
    def layout(self) -> _MetricsLayout | None:
        if len(self.table) < 4 or self.table[2] != 1:
            return None
        layout = _LAYOUTS.get(self.table[3])
        return layout if layout and len(self.table) >= layout.clock + 8 else None

    @property
    def model(self) -> int:
        text = read_text(f"{self.folder}/device")
        return int(text, 16) if re.fullmatch("0x[0-9a-f]{4}", text) else 0

    @property
    def is_integrated(self) -> bool:
        """Returns whether it is a PC's APU, whose power is the package's, which hwmon knows."""
        return self.table[2:3] > b"\1" or read_text(f"{self.hwmon}/in1_label") == "vddnb"

    @property
    def readings(self) -> list[int]:
        """Returns its energy and power, as far as it has them."""
        files = (read_integer(f"{self.hwmon}/power1_{name}") for name in ("input", "average"))
        found = [microwatts for microwatts in files if microwatts is not None]
        if self.layout:
            found += struct.unpack_from("<Q", self.table, self.layout.energy)
        return found


class RocmDevice(NamedTuple):
    """What ROCm's runtime takes for one GPU: a die, or a partition of one."""

    name: str
    address: str
    uuid: str = ""


@cache
def dies(machine: Machine) -> list[SysfsDie]:
    """Returns every die that the driver shows, by PCI address."""
    root, found = machine.path("/sys/class/drm"), []
    for entry in list_folder(root):
        folder = f"{root}/{entry}/device"
        if re.fullmatch(r"card\d+", entry) and read_text(f"{folder}/vendor") == "0x1002":
            found.append(_die(os.path.realpath(folder)))
    return sorted(found)


def _die(folder: str) -> SysfsDie:
    address = os.path.basename(folder.removesuffix("/device"))
    hwmon = "".join(list_folder(f"{folder}/hwmon")[:1])
    try:
        with open(f"{folder}/gpu_metrics", "rb") as file:
            table = file.read(4096)
    except OSError:
        table = b""
    return SysfsDie(address, folder, f"{folder}/hwmon/{hwmon}", table)


@cache
def rocm_devices(machine: Machine) -> list[RocmDevice]:
    """Returns the runtime's devices that this process may use, in the runtime's order."""
    root, dev = machine.path("/sys/class/kfd/kfd/topology/nodes"), machine.path("/dev")
    nodes = sorted(filter(str.isdigit, list_folder(root)), key=int)
    if not nodes:
        return [
            RocmDevice(die.address, die.address, f"GPU-{read_text(f'{die.folder}/unique_id')}")
            for die in dies(machine)
            if gpus.may_render(dev, list_folder(f"{die.folder}/drm"))
        ]
    found = []
    for node in nodes:
        # A device cgroup makes this file unreadable.
        pairs = re.findall(r"^(\w+) (\d{1,20})$", read_text(f"{root}/{node}/properties"), re.M)
        facts = {name: int(value) for name, value in pairs}
        minor, place = facts.get("drm_render_minor"), facts.get("location_id", 0)
        if minor and gpus.may_render(dev, [f"renderD{minor}"]):
            address = pci_address(facts.get("domain", 0), place >> 8, place >> 3 & 31)
            uuid = f"GPU-{facts.get('unique_id', 0):016x}"
            found.append(RocmDevice(f"node-{node}", address, uuid))
    return found


def partitions(die: SysfsDie) -> int:
    """Returns the number of compute partitions into which a die is split."""
    counts = {"DPX": 2, "TPX": 3, "QPX": 4, "CPX": 6 if die.model == MI300A else 8}
    return counts.get(read_text(f"{die.folder}/current_compute_partition"), 1)


def sensors(die: SysfsDie) -> Iterator[Sensor]:
    """Yields a die's sensors, whether or not their files exist."""
    address, layout = die.address, die.layout
    if layout:

        def word(offset: int, size: int) -> TableWord:
            return TableWord(f"{die.folder}/gpu_metrics", die.table[:4], offset, size)

        counter = word(layout.energy, 8)
        yield gpus.draw(address, "energy", "J", counter, JOULES_PER_COUNT)
        rate = Rate(counter, word(layout.clock, 8), layout.tick_ns)
        yield gpus.draw(address, "power-instant", "W", rate, JOULES_PER_COUNT)
        # It comes with the same read, where hwmon's file would ask the firmware again.
        if struct.unpack_from("<H", die.table, layout.watts)[0] not in (0, 0xFFFF):
            yield gpus.draw(address, "power-average", "W", word(layout.watts, 2), 1)
    for file in ("power1_input", "power1_average"):
        yield gpus.draw(address, "power-average", "W", TextNumber(f"{die.hwmon}/{file}"), 1e-6)

    for channel in ("temp1", "temp2", "temp3"):
        label = read_text(f"{die.hwmon}/{channel}_label").replace("mem", "memory")
        if label in TEMPERATURES:
            probe = TextNumber(f"{die.hwmon}/{channel}_input")
            yield gpus.status(address, f"{label}-temperature", "degC", probe, 1e-3)
    for name, unit, path, scale in (
        ("utilisation", "1", f"{die.folder}/gpu_busy_percent", 0.01),
        ("memory-utilisation", "1", f"{die.folder}/mem_busy_percent", 0.01),
        ("memory-used", "B", f"{die.folder}/mem_info_vram_used", 1),
        ("memory-total", "B", f"{die.folder}/mem_info_vram_total", 1),
        ("power-limit", "W", f"{die.hwmon}/power1_cap", 1e-6),
    ):
        yield gpus.status(address, name, unit, TextNumber(path), scale)
    for name, file in (("clock", "pp_dpm_sclk"), ("memory-clock", "pp_dpm_mclk")):
        yield gpus.status(address, name, "Hz", MarkedLine(f"{die.folder}/{file}"), 1e6)


def power_limit(die: SysfsDie) -> PowerLimit | None:
    """Returns a die's power limit, if it has one."""
    path = f"{die.hwmon}/power1_cap"
    if not read_integer(path):
        return None
    lowest, highest = read_integer(f"{path}_min"), read_integer(f"{path}_max") or None
    return file_limit(die.address, "gpu", device_name(die.address), path, lowest, highest)
