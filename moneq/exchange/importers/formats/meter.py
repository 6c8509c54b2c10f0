"""The logs of outside power meters: CSV of any make, and SPEC PTDaemon's."""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from moneq.accounting.sensor import Sensor
from moneq.common.errors import Error
from moneq.common.hardware import NODE
from moneq.common.text import printable, some_of
from moneq.exchange.importers.log import Log, Options, Samples, Stream
from moneq.exchange.importers.text.csv_table import Sheet, is_value
from moneq.exchange.importers.text.lines import quoted
from moneq.exchange.importers.text.numbers import unit_in
from moneq.exchange.importers.text.rows import Column, samples
from moneq.exchange.importers.text.timestamps import are_stamps
from moneq.exchange.importers.text.units import UNITS, Unit, split_title, unit_named

_NAMES = {"J": "energy", "W": "power", "V": "voltage", "A": "current", "degC": "temperature"}
_NAMES |= {"Hz": "frequency"}
_OUTSIDE = "An outside meter. It is taken to cover the whole node, and nothing else."
_TIME = re.compile(r"time|zeit|stamp|date|datum|epoch|unix|elapsed|^(t|ts|utc)$", re.I)
_HOST = re.compile(r"host(.?name)?|node(.?name)?|producer.?name", re.I)
_POWER = re.compile(r"power|watt|leistung|puissance|energ|pwr|^p$", re.I)
_NOT_DRAW = re.compile(
    r"(?<![a-z])(min|max|peak|pk|limit|cap|pf|va|var)(imum)?(?![a-z])"
    r"|factor|faktor|apparent|reactive|schein|blind",
    re.I,
)
_MOST_NAMED = 8
_BEARABLE_FALLS = 0.1


def is_ptdaemon(sheet: Sheet) -> bool:
    return not sheet.titles and "watts" in map(str.lower, sheet.head.row(0))


def read_ptdaemon(sheet: Sheet, options: Options) -> Log:
    """Each value follows its key. A meter with several channels gives their sum first."""
    row = sheet.head.row(0)
    titles = [""] * (len(row) + 1)
    for key in ("watts", "volts", "amps"):
        for place in [place for place, cell in enumerate(row) if cell.lower() == key][:1]:
            titles[place + 1] = key
    log = _read("ptdaemon", sheet, titles, options._replace(dates=options.dates or "mdy"))
    log.chunks = (
        chunk._replace(values=np.where(chunk.values < 0, np.nan, chunk.values))  # An error's code.
        for chunk in log.chunks
        if isinstance(chunk, Samples)
    )
    return log


def read(sheet: Sheet, options: Options) -> Log:
    return _read("meter", sheet, sheet.titles or [""] * len(sheet.head.row(0)), options)


def _read(backend: str, sheet: Sheet, titles: list[str], options: Options) -> Log:
    times = _time_columns(sheet, titles)
    hosts = [place for place, title in enumerate(titles) if _HOST.fullmatch(title)][:1]
    units = {
        place: unit_named(unit_in(sheet.head.column(place))) or split_title(title)[1]
        for place, title in enumerate(titles)
        if place not in times + hosts
    }
    draws = [
        Column(place, _unit(sheet, titles, place, units[place], options))
        for place in _draw_columns(sheet, titles, units, options)
    ]
    columns = sorted(draws, key=lambda column: column.unit.base)
    for base in list(_NAMES)[2:]:
        alike = [Column(p, unit) for p, unit in units.items() if unit and unit.base == base]
        alike = [column for column in alike if not _NOT_DRAW.search(titles[column.position])]
        columns += alike * (len(alike) == 1)
    sensors = tuple(
        Sensor(
            _NAMES[unit.base], NODE, unit.base, device=NODE, limits=_OUTSIDE * (unit.base in "JW")
        )
        for _, unit in columns
    )
    log = Log(backend)
    chunks = samples(log, sheet, options, times, hosts, columns, lambda h="": Stream(h, sensors))
    log.chunks = _checked(chunks, sheet, titles[columns[0].position], sensors[0].unit == "J")
    return log


def _checked(
    chunks: Iterator[Samples], sheet: Sheet, title: str, is_counter: bool
) -> Iterator[Samples]:
    for chunk in chunks:
        if is_counter:
            steps = np.diff(chunk.values[chunk.stream == chunk.stream[0], 0])
            if np.sum(steps < 0) > max(_BEARABLE_FALLS * len(steps), 1):
                raise _fault(
                    sheet,
                    f"{quoted(title)} keeps falling, so it is no running total of energy. Choose "
                    "a column of power with --column, or give its right --unit.",
                )
        yield chunk


def _fault(sheet: Sheet, problem: str) -> Error:
    return Error(f"{printable(sheet.path)}, line {sheet.header_line}: {problem}")


def _time_columns(sheet: Sheet, titles: Sequence[str]) -> list[int]:
    """A whole stamp, a date and a time of day, a number, or nothing."""
    row = sheet.head.row(0)[: len(titles)]
    stamps = [place for place in range(len(row)) if are_stamps(sheet.head.column(place))]
    clocks = [place for place in stamps if ":" in row[place]]
    if whole := [place for place in clocks if re.search(r"\w[-/. ,]+\w.*\d:\d", row[place])]:
        return whole[:1]
    if clocks:
        return [place for place in stamps if place not in clocks][:1] + clocks[:1]
    named = [
        place
        for place, title in enumerate(titles[: len(row)])
        if _TIME.search(title) or (split_title(title)[1] or UNITS["1"]).base == "s"
        if is_value(row[place]) and not re.search("interval|period|duration|zone", title, re.I)
    ]
    is_unix = not sheet.titles and re.match(r"1\d{9}", row[0])
    return (named or stamps or [0] * bool(is_unix))[:1]


def _draw_columns(
    sheet: Sheet, titles: Sequence[str], units: dict[int, Unit | None], options: Options
) -> list[int]:
    """One of power or energy, or one of each."""
    choices = some_of([printable(titles[p]) or str(p + 1) for p in units], most=_MOST_NAMED)
    if wanted := (options.column or "").strip().lower():
        names = {p: (titles[p].lower(), split_title(titles[p])[0].lower()) for p in units}
        found = [place for place in units if wanted in names[place]]
        found = found or [place for place in units if wanted == str(place + 1)]
        if len(found) == 1:
            return found
        raise _fault(
            sheet,
            f"{quoted(wanted)} names no one column. Give --column a number from 1, or one of "
            f"{choices}.",
        )
    plain = {place: unit for place, unit in units.items() if not _NOT_DRAW.search(titles[place])}
    stated = {place: unit.base for place, unit in plain.items() if unit and unit.base in ("J", "W")}
    unitless = [place for place, unit in plain.items() if not unit]
    named = [place for place in unitless if _POWER.search(titles[place])]
    row = sheet.head.row(0)
    found = list(stated) or named or [p for p in unitless if p < len(row) and is_value(row[p])]
    if len(found) == 1 or sorted(stated.values()) == ["J", "W"]:
        return found
    if found:
        choices = some_of([printable(titles[p]) or str(p + 1) for p in found], most=_MOST_NAMED)
        raise _fault(sheet, f"the power could be in any of {choices}. Choose one with --column.")
    raise _fault(
        sheet,
        f"no column is of power or energy{f' among {choices}' * bool(choices)}. Choose one with "
        "--column and --unit.",
    )


def _unit(
    sheet: Sheet, titles: Sequence[str], place: int, stated: Unit | None, options: Options
) -> Unit:
    given, title = UNITS.get(options.unit or ""), quoted(titles[place] or f"column {place + 1}")
    if stated and stated.base not in ("J", "W") and not given:
        raise _fault(sheet, f"{title} is in {stated.base}. Choose another with --column.")
    if stated and stated.base in ("J", "W") and given and given != stated:
        raise _fault(sheet, f"{title} is not in {options.unit}, by the log. Leave out --unit.")
    if unit := given or stated:
        return unit
    value = quoted(sheet.head.column(place)[0].as_py())
    raise sheet.head.fault(0, f"{value} in {title} has no unit. Give one, as in --unit W.")
