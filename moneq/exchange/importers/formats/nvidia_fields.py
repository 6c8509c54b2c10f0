"""What NVIDIA's tools call the things that they log, and the sensors that those become."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from moneq.accounting.sensor import Sensor
from moneq.common.hardware import NODE, device_name, pci_address
from moneq.exchange.importers.text.units import UNITS, Unit
from moneq.store.read.arrays import Floats


class Field(NamedTuple):
    name: str
    unit: Unit


def key_of(title: str) -> str:
    """Without its unit, and without the case and spaces that people change."""
    return re.sub(r"[\[(].*|[\s_]", "", title).lower()


def _field(name: str, unit: str, titles: str) -> dict[str, Field]:
    return dict.fromkeys(map(key_of, titles.split()), Field(name, UNITS[unit]))


_ACTIVITIES = {
    "gr_engine_active": "GRACT 1001 DCGM_FI_PROF_GR_ENGINE_ACTIVE",
    "sm_active": "SMACT 1002 DCGM_FI_PROF_SM_ACTIVE",
    "sm_occupancy": "SMOCC 1003 DCGM_FI_PROF_SM_OCCUPANCY",
    "tensor_active": "TENSO 1004 DCGM_FI_PROF_PIPE_TENSOR_ACTIVE",
    "dram_active": "DRAMA 1005 DCGM_FI_PROF_DRAM_ACTIVE",
    "fp64_active": "FP64A 1006 DCGM_FI_PROF_PIPE_FP64_ACTIVE",
    "fp32_active": "FP32A 1007 DCGM_FI_PROF_PIPE_FP32_ACTIVE",
    "fp16_active": "FP16A 1008 DCGM_FI_PROF_PIPE_FP16_ACTIVE",
}
# In order of preference. By LDMS's tag, dcgmi's title, DCGM's id or macro, or nvidia-smi's query.
_FIELDS = {
    **_field("energy", "mJ", "total_energy_consumption TOTEC 156"),
    **_field("power", "W", "power_usage POWER 155 DCGM_FI_DEV_POWER_USAGE power.draw"),
    **_field("power-instant", "W", "power_usage_instant POWINST 157 power.draw.instant"),
    **_field("power-average", "W", "power.draw.average"),
    **_field("module-power-instant", "W", "module.power.draw.instant"),
    **_field("module-power-average", "W", "module.power.draw.average"),
    **_field("power-limit", "W", "enforced.power.limit power.limit"),
    **_field("temperature", "degC", "gpu_temp TMPTR 150 temperature.gpu"),
    **_field("memory-temperature", "degC", "memory_temp MMTMP 140 temperature.memory"),
    **_field("clock", "MHz", "sm_clock SMCLK 100 clocks.sm clocks.current.sm"),
    **_field("graphics-clock", "MHz", "clocks.gr clocks.current.graphics"),
    **_field("application-clock", "MHz", "sm_app_clock SACLK 110 clocks.applications.graphics"),
    **_field("memory-clock", "MHz", "memory_clock MMCLK 101 clocks.mem clocks.current.memory"),
    **_field("utilisation", "%", "gpu_utilization GPUTL 203 utilization.gpu"),
    **_field("memory-utilisation", "%", "mem_copy_utilization MCUTL 204 utilization.memory"),
    **_field("memory-used", "MiB", "fb_used FBUSD 252 memory.used"),
    **_field("memory-free", "MiB", "fb_free FBFRE 251 memory.free"),
    **_field("fan", "%", "fan.speed"),
    **{
        title: field
        for tag, titles in _ACTIVITIES.items()
        for title, field in _field(tag, "1", f"{tag} {titles}").items()
    },
}
_LIMITS = {
    "energy": "It steps about every 100 ms, so a shorter region gets its neighbours' power.",
    "power": "A mean over 1 s on Ampere and later, except A100.",
    "power-average": "A mean over 1 s.",
}
# DCGM's marks for no value start at these, in 32-bit integers and doubles, and at the last.
_BLANKS, _BLANK_CODES, _LONG_BLANK = (0x7FFFFFF0, 2**47), 16, 9.2e18


def fields_in(titles: Sequence[str], column: str | None) -> dict[int, Field]:
    """By position. With `column`, that is the only power or energy."""
    keys = [key_of(title) for title in titles]
    chosen: dict[Field, int] = {}
    for key, field in _FIELDS.items():
        if key in keys and not (column and is_draw(field) and key != key_of(column)):
            chosen.setdefault(field, keys.index(key))
    return {position: field for field, position in chosen.items()}


def is_draw(field: Field) -> bool:
    return field.unit.base in ("J", "W") and field.name != "power-limit"


def without_blanks(values: Floats, fields: Sequence[Field]) -> Floats:
    raw = values / [field.unit.scale for field in fields]
    is_blank = raw >= _LONG_BLANK
    for first in _BLANKS:
        is_blank |= (raw > first - 0.5) & (raw < first + _BLANK_CODES)
    return np.where(is_blank, np.nan, values)


def sensors(fields: Sequence[Field], label: str, bus_id: str = "") -> tuple[Sensor, ...]:
    """`label` is such as `gpu-0`, or `gpu-i-3` for a MIG slice, whose power is its whole GPU's."""
    device = label
    if match := re.fullmatch(r"(?i)([\da-f]+):([\da-f]+):([\da-f]+)\.([\da-f])", bus_id):
        device = device_name(pci_address(*(int(part, 16) for part in match.groups())))

    def sensor(field: Field) -> Sensor:
        name, unit, limits = f"{label}/{field.name}", field.unit.base, _LIMITS.get(field.name, "")
        if field.name.startswith("module-"):
            return Sensor(
                name, "other", unit, limits="It is the whole module, so it is only shown."
            )
        if is_draw(field) and label.startswith(("gpu-i-", "gpu-ci-")):
            return Sensor(name, "gpu", unit, limits="A MIG slice has no power of its own.")
        return Sensor(
            name, "gpu", unit, device=device, part_of=NODE, limits=limits, is_draw=is_draw(field)
        )

    return tuple(map(sensor, fields))
