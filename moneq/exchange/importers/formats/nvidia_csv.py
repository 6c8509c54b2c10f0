"""GPUs' logs in CSV: those of `nvidia-smi --query-gpu`, and of LDMS's DCGM sampler."""

from collections.abc import Sequence
from functools import cache

from moneq.accounting.sensor import Sensor
from moneq.exchange.importers.formats import nvidia_fields
from moneq.exchange.importers.formats.nvidia_fields import NvidiaField, key_of
from moneq.exchange.importers.log import Log, LogStream, Options
from moneq.exchange.importers.text.csv_table import CsvTable
from moneq.exchange.importers.text.rows import ValueColumn, samples
from moneq.exchange.importers.text.units import split_unit

TIMES = ("timestamp", "time", "time_msec")
_HOSTS = ("producername", "hostname", "host", "node")
_NUMBERS = ("gpu_id", "index", "uuid", "gpu_uuid", "serial", "gpu_serial")
_BUS_IDS = ("pci.bus_id", "gpu_bus_id")


def backend_of(table: CsvTable) -> str:
    """Returns which of the two tools wrote a table, or "" if it was neither."""
    keys = [key_of(table.names[place]) for place in nvidia_fields.fields_in(table.names)]
    if any("." in key for key in keys):
        return "nvidia-smi"
    return "ldms" if keys and "gpuid" in map(key_of, table.names) else ""


def first_of(names: Sequence[str], wanted: Sequence[str]) -> list[int]:
    """Returns a list of one position, that of the first wanted column, or an empty list."""
    keys = [key_of(name) for name in names]
    return [keys.index(key) for key in map(key_of, wanted) if key in keys][:1]


def column_of(names: Sequence[str], place: int, field: NvidiaField) -> ValueColumn:
    """Returns a field's column, in the unit that its name states or else in NVIDIA's."""
    stated = split_unit(names[place])[1]
    return ValueColumn(place, stated if stated and stated.base == field.unit.base else field.unit)


def read(table: CsvTable, options: Options) -> Log:
    """Returns a log with a stream for each GPU of each host."""
    found = nvidia_fields.chosen_fields(table.path, table.names, options)
    fields = list(found.values())
    columns = [column_of(table.names, place, field) for place, field in found.items()]
    times = first_of(table.names, TIMES)
    roles = [first_of(table.names, wanted) for wanted in (_HOSTS, _NUMBERS, _BUS_IDS)]

    @cache
    def sensors(number: str, bus_id: str) -> tuple[Sensor, ...]:
        label = (number or bus_id or "0").lower().removeprefix("gpu-")
        return nvidia_fields.sensors(fields, f"gpu-{label}", bus_id)

    def describe(*cells: str) -> LogStream:
        given = iter(cells)
        host, number, bus_id = (next(given) if role else "" for role in roles)
        return LogStream("" if host.startswith("[") else host, sensors(number, bus_id))

    log, identity = Log(backend_of(table)), [place for role in roles for place in role]
    log.chunks = (
        chunk._replace(values=nvidia_fields.without_blanks(chunk.values, fields))
        for chunk in samples(log, table, options, times, identity, columns, describe)
    )
    return log
