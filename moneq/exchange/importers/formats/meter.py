"""The logs of outside power meters: CSV of any make, and SPEC PTDaemon's."""

import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from moneq.accounting.sensor import Sensor
from moneq.common.hardware import NODE
from moneq.common.text import printable, some_of
from moneq.exchange.importers.log import Log, LogSamples, LogStream, Options
from moneq.exchange.importers.text.csv_table import CsvTable, is_value
from moneq.exchange.importers.text.lines import quoted
from moneq.exchange.importers.text.numbers import unit_in
from moneq.exchange.importers.text.rows import ValueColumn, samples
from moneq.exchange.importers.text.timestamps import are_timestamps
from moneq.exchange.importers.text.units import UNITS, Unit, split_unit, unit_named

_DRAWS = {"J": "energy", "W": "power"}
_OTHERS = {"V": "voltage", "A": "current", "degC": "temperature", "Hz": "frequency"}
_OUTSIDE = "An outside meter. It is taken to cover the whole node, and nothing else."
_SENSORS = {
    unit: Sensor(name, NODE, unit, device=NODE, limits=_OUTSIDE if unit in _DRAWS else "")
    for unit, name in (_DRAWS | _OTHERS).items()
}
_TIME = re.compile(r"time|zeit|stamp|date|datum|epoch|unix|elapsed|^(t|ts|utc)$", re.I)
_HOST = re.compile(r"host(.?name)?|node(.?name)?|producer.?name", re.I)
_POWER = re.compile(r"power|watt|leistung|puissance|energ|pwr|^p$", re.I)
_NOT_DRAW = re.compile(
    r"(?<![a-z])(min|max|peak|pk|limit|cap|pf|va|var)(imum)?(?![a-z])"
    r"|factor|faktor|apparent|reactive|schein|blind",
    re.I,
)
_MAX_NAMED = 8
_FALL_TOLERANCE = 0.1


def read(table: CsvTable, options: Options) -> Log:
    """Returns a log with a whole-node meter for each host that the table names."""
    row = [cell.lower() for cell in table.head.row(0)]
    if not table.names and "watts" in row:
        return _read_ptdaemon(table, row, options)
    return _read("meter", table, table.names or [""] * len(row), options)


def _read_ptdaemon(table: CsvTable, row: list[str], options: Options) -> Log:
    """Reads rows in which each value follows its key. Of several channels, the sum comes first."""
    names = [""] * (len(row) + 1)
    for key in ("watts", "volts", "amps"):
        if key in row:
            names[row.index(key) + 1] = key
    log = _read("ptdaemon", table, names, options._replace(dates=options.dates or "mdy"))
    log.chunks = (
        chunk._replace(values=np.where(chunk.values < 0, np.nan, chunk.values))  # An error's code.
        for chunk in log.chunks
        if isinstance(chunk, LogSamples)
    )
    return log


def _read(backend: str, table: CsvTable, names: list[str], options: Options) -> Log:
    times = _time_columns(table, names)
    hosts = [place for place, name in enumerate(names) if _HOST.fullmatch(name)][:1]
    units = {
        place: unit_named(unit_in(table.head.column(place))) or split_unit(name)[1]
        for place, name in enumerate(names)
        if place not in times + hosts
    }
    draws = [
        ValueColumn(place, _unit(table, names[place], place, units[place], options))
        for place in _draw_columns(table, names, units, options)
    ]
    columns = sorted(draws, key=lambda column: column.unit.base)
    for base in _OTHERS:
        alike = [ValueColumn(p, unit) for p, unit in units.items() if unit and unit.base == base]
        alike = [column for column in alike if not _NOT_DRAW.search(names[column.position])]
        if len(alike) == 1:
            columns += alike
    sensors = tuple(_SENSORS[column.unit.base] for column in columns)
    log = Log(backend)
    chunks = samples(log, table, options, times, hosts, columns, lambda h="": LogStream(h, sensors))
    is_counter = sensors[0].unit == "J"
    log.chunks = _rising(chunks, table, names[columns[0].position]) if is_counter else chunks
    return log


def _rising(chunks: Iterator[LogSamples], table: CsvTable, name: str) -> Iterator[LogSamples]:
    """Passes samples on, unless their first column falls too often to be a counter."""
    for chunk in chunks:
        steps = np.diff(chunk.values[chunk.stream == chunk.stream[0], 0])
        if np.sum(steps < 0) > max(_FALL_TOLERANCE * len(steps), 1):
            raise table.error(
                f"{quoted(name)} keeps falling, so it is no running total of energy. Choose "
                "a column of power with --column, or give its right --unit."
            )
        yield chunk


def _time_columns(table: CsvTable, names: Sequence[str]) -> list[int]:
    """Returns the columns of a whole timestamp, of a date and a time, of a number, or none."""
    row = table.head.row(0)[: len(names)]
    stamps = [place for place in range(len(row)) if are_timestamps(table.head.column(place))]
    clocks = [place for place in stamps if ":" in row[place]]
    if whole := [place for place in clocks if re.search(r"\w[-/. ,]+\w.*\d:\d", row[place])]:
        return whole[:1]
    if clocks:
        return [place for place in stamps if place not in clocks][:1] + clocks[:1]
    named = [
        place
        for place, name in enumerate(names[: len(row)])
        if _TIME.search(name) or (split_unit(name)[1] or UNITS["1"]).base == "s"
        if is_value(row[place]) and not re.search("interval|period|duration|zone", name, re.I)
    ]
    if named or stamps:
        return (named or stamps)[:1]
    is_unix = not table.names and re.match(r"1\d{9}", row[0])
    return [0] if is_unix else []


def _draw_columns(
    table: CsvTable, names: Sequence[str], units: dict[int, Unit | None], options: Options
) -> list[int]:
    """Returns one column of power or energy, or one of each."""
    if wanted := (options.column or "").strip().lower():
        found = [p for p in units if wanted in (names[p].lower(), split_unit(names[p])[0].lower())]
        found = found or [place for place in units if wanted == str(place + 1)]
        if len(found) == 1:
            return found
        remedy = f"Give --column a number from 1, or one of {_listed(names, units)}."
        raise table.error(f"{quoted(wanted)} names no one column. {remedy}")
    plain = {place: unit for place, unit in units.items() if not _NOT_DRAW.search(names[place])}
    stated = {place: unit.base for place, unit in plain.items() if unit and unit.base in _DRAWS}
    unitless = [place for place, unit in plain.items() if not unit]
    named = [place for place in unitless if _POWER.search(names[place])]
    row = table.head.row(0)
    found = list(stated) or named or [p for p in unitless if p < len(row) and is_value(row[p])]
    if len(found) == 1 or sorted(stated.values()) == ["J", "W"]:
        return found
    if found:
        choices = _listed(names, found)
        raise table.error(f"the power could be in any of {choices}. Choose one with --column.")
    among = f" among {_listed(names, units)}" if units else ""
    remedy = "Choose one with --column and --unit."
    raise table.error(f"no column is of power or energy{among}. {remedy}")


def _listed(names: Sequence[str], places: Iterable[int]) -> str:
    return some_of([printable(names[place]) or str(place + 1) for place in places], most=_MAX_NAMED)


def _unit(table: CsvTable, name: str, place: int, stated: Unit | None, options: Options) -> Unit:
    given, name = UNITS.get(options.unit or ""), quoted(name or f"column {place + 1}")
    if stated and stated.base not in _DRAWS and not given:
        raise table.error(f"{name} is in {stated.base}. Choose another with --column.")
    if stated and stated.base in _DRAWS and given and given != stated:
        raise table.error(f"{name} is not in {options.unit}, by the log. Leave out --unit.")
    if unit := given or stated:
        return unit
    value = quoted(table.head.column(place)[0].as_py())
    raise table.head.error(0, f"{value} in {name} has no unit. Give one, as in --unit W.")
