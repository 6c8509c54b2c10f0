"""What the two routes to AMD's GPUs share: when to use a library, and what holds what.

AMD's libraries lock a mutex that every process of the node shares. They can hang on it, hold up
the application, and leave it broken. So they are loaded only where gpu_metrics is not understood.
"""

import errno
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from moneq.accounting.sensor import Sensor
from moneq.backends.contract import Allotment, Backend, Limit, Unavailable
from moneq.backends.machine import Machine
from moneq.backends.probes import Call, Field, Rate
from moneq.backends.support import amd_sysfs, gpus
from moneq.backends.support.amd_sysfs import JOULES_PER_COUNT, Agent
from moneq.common.hardware import MI300A, MI300A_LIMITS, PART_KINDS, device_name, pci_address

# What a driver or a firmware answers while the GPU sleeps, resets or is busy.
PASSING_ERRNOS = (errno.EPERM, errno.EBUSY, errno.EAGAIN, errno.EIO, errno.ETIME)
ABSENT_ERRNOS = (errno.ENOENT, errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL, errno.ENODATA)

REMEDY = "Only a node with AMD GPUs needs it. There, load ROCm's module or set ROCM_PATH."

_TWO_DIE_MODELS = (0x7408, 0x740C, 0)  # MI250X, MI250, and any whose model is not known.
_LIMITS = {
    "energy": "The unit is taken as 2^-16 J. AMD's tools round it up, and read 0.27% more.",
    "power-instant": "The energy counter's steps, over the time between them.",
    "power-average": "The firmware's own figure, which is smoothed and lags.",
}
_CARD = "It covers both dies of the card."


class Device(NamedTuple):
    """A die, from sysfs or from a library."""

    address: str
    model: int
    readings: list[int]  # Its energy and power when it was found.
    sensors: list[Sensor]
    limit: Limit | None
    partitions: int = 1

    @property
    def is_silent(self) -> bool:
        return bool(self.readings) and not any(self.readings)


class AmdRoute(Backend):
    route_to = "AMD GPU"
    refresh_s = 0.001
    is_gpu_vendor = True
    access_remedy = "Run it as root."
    needs = (
        "Nothing. The library is loaded only for a `gpu_metrics` table that moneq does not know."
    )

    def library_devices(self, machine: Machine) -> list[Device]:
        """One for each of the library's indexes, in its order. Raises `Unavailable`."""
        raise NotImplementedError

    def discover(self, machine: Machine) -> Iterator[Sensor]:
        devices, _ = _inventory(self, machine)
        cards = _cards(devices)
        for device in devices:
            is_first_die = cards[device.address] == device.address
            is_pair = list(cards.values()).count(device.address) > 1
            for sensor in device.sensors:
                if is_first_die:
                    yield _explained(sensor, device.model == MI300A, is_pair)
                elif sensor.unit not in ("J", "W"):
                    card = device_name(cards[device.address])
                    yield sensor._replace(part_of=card, limits="The second die of a card.")

    def allot(self, machine: Machine, variables: Mapping[str, str]) -> dict[str, Allotment]:
        return _allotments(*_inventory(self, machine), variables)

    def power_limits(self, machine: Machine) -> Iterator[Limit]:
        devices, _ = _inventory(self, machine)
        cards = _cards(devices)
        for device in devices:
            if device.limit and cards[device.address] == device.address:
                yield device.limit


def allot_from_sysfs(machine: Machine, variables: Mapping[str, str]) -> dict[str, Allotment]:
    devices = _sysfs_devices(machine)
    return _allotments(devices, amd_sysfs.agents(machine), variables) if devices else {}


def address_of(number: int) -> str:
    """From a library's PCI id, less the bits that number a partition."""
    return pci_address(number >> 32, number >> 8 & 0xFF, number >> 3 & 0x1F)


def counter_sensors(address: str, call: Call, microjoules: float) -> list[Sensor]:
    """`call` writes the count, its resolution and a time in ns, 8 bytes apart."""
    scale = microjoules * 1e-6
    if not 0 < scale < 1 or abs(scale / JOULES_PER_COUNT - 1) < 0.005:
        scale = JOULES_PER_COUNT
    counter = Field(call, "Q")
    return [
        gpus.draw(address, "energy", "J", counter, scale),
        gpus.draw(address, "power-instant", "W", Rate(counter, Field(call, "Q", 16), 1), scale),
    ]


def library_limit(
    address: str, lowest: int, highest: int, read: Callable[[], int], write: Callable[[int], None]
) -> Limit:
    def by_hand(microwatts: int) -> str:
        return f"echo {microwatts} | sudo tee /sys/bus/pci/devices/{address}/hwmon/*/power1_cap"

    device = device_name(address)
    return Limit(address, "gpu", device, 1e-6, lowest, highest or None, read, write, by_hand)


@cache
def _sysfs_devices(machine: Machine) -> list[Device]:
    return [
        Device(
            die.address,
            die.model,
            die.readings,
            list(amd_sysfs.sensors(die)),
            amd_sysfs.power_limit(die),
            amd_sysfs.partitions(die),
        )
        for die in amd_sysfs.dies(machine)
        if not die.is_integrated
    ]


@cache
def _inventory(route: AmdRoute, machine: Machine) -> tuple[list[Device], list[Agent]]:
    dies = amd_sysfs.dies(machine)
    devices = {device.address: device for device in _sysfs_devices(machine)}
    if dies and not devices:
        raise Unavailable("the only AMD GPU is part of the processor", "Use RAPL or hwmon for it.")
    is_known = [bool(die.layout) for die in dies if die.address in devices]
    offered: list[Device] = []
    try:
        offered = [] if is_known and all(is_known) else route.library_devices(machine)
    except Unavailable:
        if not any(is_known):
            raise
    skipped = {die.address for die in dies if die.layout or die.is_integrated}
    for device in offered:
        if device.address not in skipped:
            skipped.add(device.address)  # Its other partitions would repeat its power.
            devices[device.address] = _merged(devices.get(device.address), device)
    if not devices:
        raise Unavailable("the library finds no GPU", "Ask for GPUs in the job.")
    if dies:
        return [devices[address] for address in sorted(devices)], amd_sysfs.agents(machine)
    agents = [Agent(f"{device.address}/{i}", device.address) for i, device in enumerate(offered)]
    return list(devices.values()), agents


def _merged(own: Device | None, offered: Device) -> Device:
    """The library is asked only for what the files do not give."""
    if not own:
        return offered
    sensors = sorted(own.sensors + offered.sensors, key=lambda sensor: sensor.unit != "J")
    return own._replace(readings=own.readings + offered.readings, sensors=sensors)


def _cards(devices: Sequence[Device]) -> dict[str, str]:
    """For each die, the one that reports its power. That of an MI250X's other die reads 0."""
    cards = {device.address: device.address for device in devices}
    rest = list(devices)
    while len(rest) > 1:
        speaker, listener = sorted(rest[:2], key=lambda device: device.is_silent)
        is_pair = listener.is_silent and not speaker.is_silent
        if is_pair and speaker.model == listener.model in _TWO_DIE_MODELS:
            cards[listener.address] = speaker.address
            del rest[0]
        del rest[0]
    return cards


def _explained(sensor: Sensor, is_apu: bool, is_pair: bool) -> Sensor:
    quantity = sensor.name.rpartition("/")[2]
    if quantity not in _LIMITS:
        return sensor
    sensor = sensor._replace(
        includes=PART_KINDS if is_apu else (),
        limits=" ".join([_LIMITS[quantity], *[MI300A_LIMITS] * is_apu, *[_CARD] * is_pair]),
        is_draw=quantity != "power-instant",  # Its joules are the counter's.
    )
    if quantity != "energy":
        return sensor
    # Old firmware fills only 32 bits, which last for 6.5 s at 10 kW.
    return sensor._replace(may_wrap_at=2**32, read_within_s=3.0)


def _allotments(
    devices: Sequence[Device], agents: Sequence[Agent], variables: Mapping[str, str]
) -> dict[str, Allotment]:
    cards, chosen = _cards(devices), _chosen(agents, variables)
    allotments = {}
    for card in dict.fromkeys(cards.values()):
        dies = [device for device in devices if cards[device.address] == card]
        seen = sum(cards.get(agent.address) == card for agent in agents)
        allotments[device_name(card)] = Allotment(
            tuple(agent.name for agent in chosen if cards.get(agent.address) == card),
            max(sum(die.partitions for die in dies), seen),
            "dies" if len(dies) > 1 else "partitions",
        )
    return allotments


def _chosen(agents: Sequence[Agent], variables: Mapping[str, str]) -> list[Agent]:
    """The runtime applies its list first, and then HIP applies its own to what is left."""

    def narrowed(text: str | None, among: Sequence[Agent]) -> list[Agent]:
        return [among[i] for i, _ in gpus.listed(text, [agent.uuid for agent in among])]

    first = variables.get("ROCR_VISIBLE_DEVICES")
    names = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")
    second = next((variables[name] for name in names if name in variables), None)
    # Slurm gives all these variables the same value, and does not mean it twice.
    return narrowed(None if second == first else second, narrowed(first, agents))
