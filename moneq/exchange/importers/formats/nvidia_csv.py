"""GPUs' logs in CSV: those of `nvidia-smi --query-gpu`, and of LDMS's DCGM sampler."""

from collections.abc import Sequence
from functools import cache

from moneq.accounting.sensor import Sensor
from moneq.common.errors import Error
from moneq.common.text import printable
from moneq.exchange.importers.formats import nvidia_fields
from moneq.exchange.importers.formats.nvidia_fields import Field, key_of
from moneq.exchange.importers.log import Log, Options, Stream
from moneq.exchange.importers.text.csv_table import Sheet
from moneq.exchange.importers.text.lines import quoted
from moneq.exchange.importers.text.rows import Column, samples
from moneq.exchange.importers.text.units import UNITS, split_title

TIMES = ("timestamp", "time", "time_msec")
_HOSTS = ("producername", "hostname", "host", "node")
_NUMBERS = ("gpu_id", "index", "uuid", "gpu_uuid", "serial", "gpu_serial")
_BUS_IDS = ("pci.bus_id", "gpu_bus_id")


def backend_of(sheet: Sheet) -> str:
    """Empty if it is neither."""
    keys = [key_of(sheet.titles[place]) for place in nvidia_fields.fields_in(sheet.titles, None)]
    if any("." in key for key in keys):
        return "nvidia-smi"
    return "ldms" * bool(keys and "gpuid" in map(key_of, sheet.titles))


def chosen_fields(path: str, titles: Sequence[str], options: Options) -> dict[int, Field]:
    fields = nvidia_fields.fields_in(titles, options.column)
    draws = [field for field in fields.values() if nvidia_fields.is_draw(field)]
    if options.column and not draws:
        problem = f"has no power or energy named {quoted(options.column)}. Leave out --column."
    elif options.unit and not any(field.unit == UNITS[options.unit] for field in draws):
        problem = f"is in NVIDIA's units, and not in {options.unit}. Leave out --unit."
    elif not fields:
        problem = "has no field that moneq reads. Log power, energy, utilisation or activity."
    else:
        return fields
    raise Error(f"{printable(path)} {problem}")


def first_of(titles: Sequence[str], names: Sequence[str]) -> list[int]:
    """Its position, or nothing."""
    keys = [key_of(title) for title in titles]
    return [keys.index(key) for key in map(key_of, names) if key in keys][:1]


def column_of(titles: Sequence[str], place: int, field: Field) -> Column:
    stated = split_title(titles[place])[1]
    return Column(place, stated if stated and stated.base == field.unit.base else field.unit)


def read(sheet: Sheet, options: Options) -> Log:
    found = chosen_fields(sheet.path, sheet.titles, options)
    fields = list(found.values())
    columns = [column_of(sheet.titles, place, field) for place, field in found.items()]
    times, *roles = (first_of(sheet.titles, names) for names in (TIMES, _HOSTS, _NUMBERS, _BUS_IDS))

    @cache
    def sensors(number: str, bus_id: str) -> tuple[Sensor, ...]:
        label = (number or bus_id or "0").lower().removeprefix("gpu-")
        return nvidia_fields.sensors(fields, f"gpu-{label}", bus_id)

    def describe(*cells: str) -> Stream:
        given = iter(cells)
        host, number, bus_id = (next(given) if role else "" for role in roles)
        return Stream("" if host.startswith("[") else host, sensors(number, bus_id))

    log, identity = Log(backend_of(sheet)), [place for role in roles for place in role]
    log.chunks = (
        chunk._replace(values=nvidia_fields.without_blanks(chunk.values, fields))
        for chunk in samples(log, sheet, options, times, identity, columns, describe)
    )
    return log
