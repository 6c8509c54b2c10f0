"""What NVIDIA's tools call the things that they log, and the sensors that those become."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from moneq.accounting.sensor import Sensor
from moneq.common.errors import Error
from moneq.common.hardware import NODE, device_name, pci_address
from moneq.common.text import printable
from moneq.exchange.importers.log import Options
from moneq.exchange.importers.text.lines import quoted
from moneq.exchange.importers.text.units import UNITS, Unit
from moneq.store.read.arrays import Floats


class NvidiaField(NamedTuple):
    name: str
    unit: Unit


def key_of(name: str) -> str:
    """Returns a column name without its unit, and the case and spaces that people change."""
    return re.sub(r"[\[(].*|[\s_]", "", name).lower()


# Each field's name, unit and spellings, in order of preference. A spelling is LDMS's tag,
# dcgmi's column name, DCGM's id or macro, or nvidia-smi's query.
_SPELLINGS = (
    ("energy", "mJ", "total_energy_consumption TOTEC 156"),
    ("power", "W", "power_usage POWER 155 DCGM_FI_DEV_POWER_USAGE power.draw"),
    ("power-instant", "W", "power_usage_instant POWINST 157 power.draw.instant"),
    ("power-average", "W", "power.draw.average"),
    ("module-power-instant", "W", "module.power.draw.instant"),
    ("module-power-average", "W", "module.power.draw.average"),
    ("power-limit", "W", "enforced.power.limit power.limit"),
    ("temperature", "degC", "gpu_temp TMPTR 150 temperature.gpu"),
    ("memory-temperature", "degC", "memory_temp MMTMP 140 temperature.memory"),
    ("clock", "MHz", "sm_clock SMCLK 100 clocks.sm clocks.current.sm"),
    ("graphics-clock", "MHz", "clocks.gr clocks.current.graphics"),
    ("application-clock", "MHz", "sm_app_clock SACLK 110 clocks.applications.graphics"),
    ("memory-clock", "MHz", "memory_clock MMCLK 101 clocks.mem clocks.current.memory"),
    ("utilisation", "%", "gpu_utilization GPUTL 203 utilization.gpu"),
    ("memory-utilisation", "%", "mem_copy_utilization MCUTL 204 utilization.memory"),
    ("memory-used", "MiB", "fb_used FBUSD 252 memory.used"),
    ("memory-free", "MiB", "fb_free FBFRE 251 memory.free"),
    ("fan", "%", "fan.speed"),
    ("gr_engine_active", "1", "gr_engine_active GRACT 1001 DCGM_FI_PROF_GR_ENGINE_ACTIVE"),
    ("sm_active", "1", "sm_active SMACT 1002 DCGM_FI_PROF_SM_ACTIVE"),
    ("sm_occupancy", "1", "sm_occupancy SMOCC 1003 DCGM_FI_PROF_SM_OCCUPANCY"),
    ("tensor_active", "1", "tensor_active TENSO 1004 DCGM_FI_PROF_PIPE_TENSOR_ACTIVE"),
    ("dram_active", "1", "dram_active DRAMA 1005 DCGM_FI_PROF_DRAM_ACTIVE"),
    ("fp64_active", "1", "fp64_active FP64A 1006 DCGM_FI_PROF_PIPE_FP64_ACTIVE"),
    ("fp32_active", "1", "fp32_active FP32A 1007 DCGM_FI_PROF_PIPE_FP32_ACTIVE"),
    ("fp16_active", "1", "fp16_active FP16A 1008 DCGM_FI_PROF_PIPE_FP16_ACTIVE"),
)
_FIELDS = {
    key_of(spelling): NvidiaField(name, UNITS[unit])
    for name, unit, spellings in _SPELLINGS
    for spelling in spellings.split()
}
_LIMITS = {
    "energy": "It steps about every 100 ms, so a shorter region gets its neighbours' power.",
    "power": "A mean over 1 s on Ampere and later, except A100.",
    "power-average": "A mean over 1 s.",
}
_MODULE_LIMITS = "It is the whole module, so it is only shown."
# DCGM's marks for no value start at these, in 32-bit integers and doubles, and at the last.
_BLANKS, _BLANK_CODES, _LONG_BLANK = (0x7FFFFFF0, 2**47), 16, 9.2e18


def fields_in(names: Sequence[str], column: str | None = None) -> dict[int, NvidiaField]:
    """Returns the known fields by position. With `column`, that is the only power or energy."""
    keys = [key_of(name) for name in names]
    chosen: dict[NvidiaField, int] = {}
    for key, field in _FIELDS.items():
        if key in keys and not (column and _is_draw(field) and key != key_of(column)):
            chosen.setdefault(field, keys.index(key))
    return {position: field for field, position in chosen.items()}


def chosen_fields(path: str, names: Sequence[str], options: Options) -> dict[int, NvidiaField]:
    """Returns the fields to import by position, and refuses options that do not fit them."""
    fields = fields_in(names, options.column)
    draws = [field for field in fields.values() if _is_draw(field)]
    if options.column and not draws:
        problem = f"has no power or energy named {quoted(options.column)}. Leave out --column."
    elif options.unit and not any(field.unit == UNITS[options.unit] for field in draws):
        problem = f"is in NVIDIA's units, and not in {options.unit}. Leave out --unit."
    elif not fields:
        problem = "has no field that moneq reads. Log power, energy, utilisation or activity."
    else:
        return fields
    raise Error(f"{printable(path)} {problem}")


def _is_draw(field: NvidiaField) -> bool:
    return field.unit.base in ("J", "W") and field.name != "power-limit"


def without_blanks(values: Floats, fields: Sequence[NvidiaField]) -> Floats:
    """Turns DCGM's marks for no value into NaN."""
    raw = values / [field.unit.scale for field in fields]
    is_blank = raw >= _LONG_BLANK
    for first in _BLANKS:
        is_blank |= (raw > first - 0.5) & (raw < first + _BLANK_CODES)
    return np.where(is_blank, np.nan, values)


def sensors(fields: Sequence[NvidiaField], label: str, bus_id: str = "") -> tuple[Sensor, ...]:
    """Describes a GPU such as `gpu-0`, or a MIG slice such as `gpu-i-3`, with its GPU's power."""
    device = label
    if match := re.fullmatch(r"(?i)([\da-f]+):([\da-f]+):([\da-f]+)\.([\da-f])", bus_id):
        device = device_name(pci_address(*(int(part, 16) for part in match.groups())))

    def sensor(field: NvidiaField) -> Sensor:
        name, unit, limits = f"{label}/{field.name}", field.unit.base, _LIMITS.get(field.name, "")
        if field.name.startswith("module-"):
            return Sensor(name, "other", unit, limits=_MODULE_LIMITS)
        if _is_draw(field) and label.startswith(("gpu-i-", "gpu-ci-")):
            return Sensor(name, "gpu", unit, limits="A MIG slice has no power of its own.")
        return Sensor(
            name, "gpu", unit, device=device, part_of=NODE, limits=limits, is_draw=_is_draw(field)
        )

    return tuple(map(sensor, fields))
