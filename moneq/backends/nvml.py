"""NVIDIA GPUs, through the driver's NVML library."""

import errno
import os
import struct
from collections.abc import Iterator, Mapping
from ctypes import byref, c_uint, c_void_p, create_string_buffer
from functools import cache
from typing import NamedTuple

from moneq._view import open_devices
from moneq.backends import gpus
from moneq.backends.contract import (
    NODE,
    PART_KINDS,
    WHOLE,
    Allotment,
    Backend,
    Limit,
    Sensor,
    Unavailable,
)
from moneq.backends.library import Library
from moneq.backends.machine import Machine
from moneq.backends.probes import Checked, Field, Out, Probe

_REMEDY = "It comes with NVIDIA's driver. Start a container with --nv or --gpus."
_CODES = {
    2: "the value is not allowed",
    3: "the GPU does not support it",
    4: "no permission",
    9: "the driver is not loaded",
    15: "the GPU is lost",
    17: "the system denies access to the GPU",
    18: "the library does not match the driver",
}
_UNSUPPORTED, _LOST, _PASSING = (2, 3, 13, 25), (15, 16), (10, 21, 27, 999)

_FIELD = struct.Struct("IIqqiiQ")  # nvmlFieldValue_t
_FIELD_RESULT, _FIELD_VALUE = 28, 32
_FIELD_CODES = "dIQQqiH"  # By its valueType.
_MEMORY_TEMPERATURE, _AVERAGE, _INSTANT = 82, 185, 186
_GPU, _MODULE, _MEMORY = 0, 1, 2  # Scopes.
_MOST_MIG_SLICES = 7

_STEPS = "It steps about every 100 ms, so a shorter region gets its neighbours' power."
_PART_TIME = "On A100 and H100 it is reported to watch only a quarter of the time."
_MEAN = "A mean over 1 s."
_OLD_DRIVER = "A mean over 1 s on Ampere and later, except A100."
_SUPERCHIP = "It is the whole superchip, with its CPU and memory."


class _Gpu(NamedTuple):
    handle: int
    address: str  # Its UUID, if it has no PCI address.
    uuid: str
    model: str
    powers: dict[tuple[int, int], Probe]  # By field and scope.

    @property
    def module(self) -> str:
        """The superchip that its energy counter covers, if there is one."""
        has_scope = any(scope == _MODULE for _, scope in self.powers)
        # A Blackwell module holds two GPUs, so neither counter can stand for it.
        if "GH200" not in self.model and (not has_scope or "GB" in self.model):
            return ""
        # The GPU of socket N is in the PCI domain 0xN9, and hwmon goes by that socket.
        domain = self.address.partition(":")[0]
        is_placed = len(domain) == 4 and domain.endswith("9")
        return f"module-{int(domain[:3], 16)}" if is_placed else f"superchip-{self.address}"


class Nvml(Backend):
    name = "nvml"
    refresh_s = 0.1
    is_gpu_vendor = True
    passing_errors = tuple(-code for code in _PASSING)
    absent_errors = (errno.ENOSYS, *(-code for code in _UNSUPPORTED))
    access_remedy = "Run it as root."
    reads = "`libnvidia-ml.so.1`"
    needs = "NVIDIA's driver"
    checked_against = "A stand-in library, compiled against NVIDIA's headers 13.5 and 11.8"

    def discover(self, machine: Machine) -> Iterator[Sensor]:
        library, found = _open(machine)
        for gpu in found:
            yield from _draws(library, gpu)
            yield from _statuses(library, gpu)

    def allot(self, machine: Machine, variables: Mapping[str, str]) -> dict[str, Allotment]:
        library, found = _open(machine)
        chosen = gpus.listed(
            variables.get("CUDA_VISIBLE_DEVICES"),
            [gpu.uuid for gpu in found],
            lambda entry: _mig_parent(library, found, entry),
        )
        doubt = ""
        if (
            len({gpu.model for gpu in found}) > 1
            and len(chosen) < len(found)
            and any(entry.isdigit() for _, entry in chosen)
            and variables.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID"
        ):
            doubt = (
                "the GPUs differ, so CUDA may number them in another order than moneq did. Set "
                "CUDA_DEVICE_ORDER=PCI_BUS_ID, or list UUIDs in CUDA_VISIBLE_DEVICES."
            )
        allotments = {}
        for position, gpu in enumerate(found):
            own = (entry for at, entry in chosen if at == position)
            usable = tuple(entry if entry.startswith("MIG-") else WHOLE for entry in own)
            allotment = Allotment(usable, _MOST_MIG_SLICES, "MIG slices", doubt)
            allotments[gpus.device_name(gpu.address)] = allotment
            if gpu.module:
                allotments[gpu.module] = allotment
        return allotments

    def power_limits(self, machine: Machine) -> Iterator[Limit]:
        library, found = _open(machine)
        for gpu in found:
            if limit := _limit(library, gpu):
                yield limit


@cache
def _open(machine: Machine) -> tuple[Library, list[_Gpu]]:
    """The GPUs that this process may open, in the order of their PCI addresses."""
    os.environ.pop("NVML_MPS_DEVICE_ENUMERATION", None)  # With it, a handle is no physical GPU.
    count = c_uint()
    try:
        library = Library(machine, "nvml", _REMEDY, codes=_CODES, final_codes=_LOST)
        library.require("nvmlInit_v2")
        library.require("nvmlDeviceGetCount_v2", byref(count))
    except Unavailable as error:
        error.is_fault = any("nvidia" in name for name in open_devices(machine.sysroot) or ())
        raise
    found: dict[str, _Gpu] = {}
    for index in range(count.value):
        handle = c_void_p()
        # A device cgroup hides some GPUs by refusing their handles.
        if library.succeeds("nvmlDeviceGetHandleByIndex_v2", index, byref(handle)):
            gpu = _identify(library, _parent(library, handle), index)
            found.setdefault(gpu.uuid or gpu.address, gpu)
    if not found:
        raise Unavailable(
            "NVML finds no GPU that this process may open", "Ask for GPUs in the job."
        )
    return library, sorted(found.values(), key=lambda gpu: (":" in gpu.address) * gpu.address)


def _text(library: Library, function: str, handle: c_void_p) -> str:
    text = create_string_buffer(96)
    is_known = library.succeeds(function, handle, text, len(text))
    return text.value.decode(errors="replace") if is_known else ""


def _parent(library: Library, handle: c_void_p) -> c_void_p:
    """A MIG slice has no power of its own. Any other handle is its own parent."""
    parent = c_void_p()
    function = "nvmlDeviceGetDeviceHandleFromMigDeviceHandle"
    return parent if library.succeeds(function, handle, byref(parent)) and parent else handle


def _identify(library: Library, handle: c_void_p, index: int) -> _Gpu:
    uuid, model = (_text(library, f"nvmlDeviceGet{what}", handle) for what in ("UUID", "Name"))
    address, pci = uuid or str(index), create_string_buffer(68)
    if any(library.succeeds(f"nvmlDeviceGetPciInfo_v{n}", handle, pci) for n in (3, 2)):
        address = gpus.pci_address(*struct.unpack_from("III", pci, 16))
    wanted = [(field, scope) for scope in (_GPU, _MODULE) for field in (_INSTANT, _AVERAGE)]
    powers = _fields(library, handle.value or 0, [*wanted, (_AVERAGE, _MEMORY)])
    return _Gpu(handle.value or 0, address, uuid, model, powers)


def _mig_parent(library: Library, found: list[_Gpu], entry: str) -> int | None:
    uuid, handle = "", c_void_p()
    if entry.startswith("MIG-GPU-"):  # Before driver 470: MIG-GPU-<uuid>/<instance>/<instance>
        uuid = entry.removeprefix("MIG-").partition("/")[0]
    elif entry.startswith("MIG-") and library.succeeds(
        "nvmlDeviceGetHandleByUUID", os.fsencode(entry), byref(handle)
    ):
        uuid = _text(library, "nvmlDeviceGetUUID", _parent(library, handle))
    return next((i for i, gpu in enumerate(found) if uuid and gpu.uuid.startswith(uuid)), None)


def _fields(
    library: Library, handle: int, wanted: list[tuple[int, int]]
) -> dict[tuple[int, int], Probe]:
    """Those that this driver and GPU have. One call fetches them all."""

    def request(keys: list[tuple[int, int]]) -> bytes:
        return b"".join(_FIELD.pack(*key, 0, 0, 0, 999, 0) for key in keys)

    answers = create_string_buffer(request(wanted), len(wanted) * _FIELD.size)
    if not library.succeeds("nvmlDeviceGetFieldValues", c_void_p(handle), len(wanted), answers):
        return {}
    codes = {
        key: _FIELD_CODES[kind]
        for key, (*_, kind, result, value) in zip(wanted, _FIELD.iter_unpack(answers), strict=True)
        # Some GPUs answer 0 for a scope that they lack.
        if result == 0 and 0 <= kind < len(_FIELD_CODES) and (value or key[1] == _GPU)
    }
    memory = request(list(codes))
    call = library.call("nvmlDeviceGetFieldValues", handle, len(codes), Out(), memory=memory)
    return {
        key: Checked(
            Field(call, code, place * _FIELD.size + _FIELD_VALUE),
            Field(call, "i", place * _FIELD.size + _FIELD_RESULT),
            0,
            0,
        )
        for place, (key, code) in enumerate(codes.items())
    }


def _draws(library: Library, gpu: _Gpu) -> Iterator[Sensor]:
    def of_gpu(name: str, unit: str, probe: Probe, limits: str) -> Sensor:
        sensor = gpus.draw(gpu.address, name, unit, probe, 1e-3)
        return sensor._replace(part_of=gpu.module or NODE, limits=limits)

    def of_module(name: str, unit: str, probe: Probe) -> Sensor:
        sensor = of_gpu(f"module-{name}", unit, probe, _SUPERCHIP)._replace(kind="other")
        if not gpu.module:
            return sensor._replace(device="", part_of="", limits="Two GPUs share this module.")
        return sensor._replace(device=gpu.module, part_of=NODE, includes=PART_KINDS)

    energy = Field(library.call("nvmlDeviceGetTotalEnergyConsumption", gpu.handle, Out()), "Q")
    yield of_module("energy", "J", energy) if gpu.module else of_gpu("energy", "J", energy, _STEPS)
    for field, name, limits in ((_INSTANT, "instant", _PART_TIME), (_AVERAGE, "average", _MEAN)):
        if probe := gpu.powers.get((field, _MODULE)):
            yield of_module(f"power-{name}", "W", probe)
        if probe := gpu.powers.get((field, _GPU)):
            yield of_gpu(f"power-{name}", "W", probe, limits)
    if not any(scope == _GPU for _, scope in gpu.powers):
        usage = Field(library.call("nvmlDeviceGetPowerUsage", gpu.handle, Out()), "I")
        yield of_gpu("power", "W", usage, _OLD_DRIVER)
    if probe := gpu.powers.get((_AVERAGE, _MEMORY)):
        rail = of_gpu("memory-power", "W", probe, _MEAN)
        yield rail._replace(device=f"{rail.device}-memory", part_of=rail.device, is_summable=False)


def _statuses(library: Library, gpu: _Gpu) -> Iterator[Sensor]:
    """Where two have one name, the second is for drivers that lack the first."""

    def field(function: str, *words: int, code: str = "I", at: int = 0, head: int = 0) -> Field:
        memory = struct.pack("I", head).ljust(40, b"\0")
        call = library.call(f"nvmlDeviceGet{function}", gpu.handle, *words, Out(), memory=memory)
        return Field(call, code, at)

    def sensor(name: str, unit: str, probe: Probe, scale: float = 1.0, limits: str = "") -> Sensor:
        return gpus.status(gpu.address, name, unit, probe, scale)._replace(limits=limits)

    yield sensor("temperature", "degC", field("TemperatureV", code="i", at=8, head=0x0100000C))
    yield sensor("temperature", "degC", field("Temperature", 0))
    for probe in _fields(library, gpu.handle, [(_MEMORY_TEMPERATURE, 0)]).values():
        yield sensor("memory-temperature", "degC", probe)._replace(zero_is_gap=True)
    for name, new, old in (("memory-used", 32, 16), ("memory-free", 24, 8)):
        yield sensor(name, "B", field("MemoryInfo_v2", code="Q", at=new, head=0x02000028))
        yield sensor(name, "B", field("MemoryInfo", code="Q", at=old))
    yield sensor("clock", "Hz", field("ClockInfo", 1), 1e6)
    yield sensor("memory-clock", "Hz", field("ClockInfo", 2), 1e6)
    busy = "The share of time that it had any work, however small."
    yield sensor("utilisation", "1", field("UtilizationRates"), 0.01, busy)
    yield sensor("memory-utilisation", "1", field("UtilizationRates", at=4), 0.01, busy)
    yield sensor("fan", "1", field("FanSpeed"), 0.01, "The speed that was asked for.")
    for function in ("EnforcedPowerLimit", "PowerManagementLimit"):
        yield sensor("power-limit", "W", field(function), 1e-3)


def _limit(library: Library, gpu: _Gpu) -> Limit | None:
    handle, lowest, highest = c_void_p(gpu.handle), c_uint(), c_uint()
    function = "nvmlDeviceGetPowerManagementLimit"
    if not library.succeeds(function, handle, byref(c_uint())):
        return None
    library.succeeds(f"{function}Constraints", handle, byref(lowest), byref(highest))

    def read() -> int:
        milliwatts = c_uint()
        library.perform(function, handle, byref(milliwatts))
        return milliwatts.value

    def write(milliwatts: int) -> None:
        library.perform("nvmlDeviceSetPowerManagementLimit", handle, c_uint(milliwatts))

    def by_hand(milliwatts: int) -> str:
        return f"sudo nvidia-smi -i {gpu.uuid or gpu.address} -pl {milliwatts / 1000:.10g}"

    device = gpus.device_name(gpu.address)
    return Limit(
        gpu.address, "gpu", device, 1e-3, lowest.value, highest.value or None, read, write, by_hand
    )


BACKEND = Nvml()
