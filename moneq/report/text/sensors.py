"""The text of `moneq sensors`, from its JSON."""

from collections.abc import Iterable
from typing import Any

from moneq.common.text import printable, quantity, some_of
from moneq.report.text.layout import bullets, page, table

_Record = dict[str, Any]
_SMALL_PREFIXES = ("", "m", "µ", "n")


def text(coverage: str, listing: _Record, check: _Record) -> str:
    sensors = listing["sensors"]
    rows = [
        (
            _title(sensor),
            sensor["kind"],
            "yes" if sensor["counted"] else "no",
            _value(sensor["value"], sensor["unit"]),
            *(fine(sensor[key], unit) for key, unit in _figures(sensor)),
            sensor["scope"],
        )
        for sensor in sensors
    ]
    headers = ("Sensor", "Kind", "Counted", ">Now", ">Updates", ">Resolution", ">Read", "Scope")
    unavailable = (f"{o['backend']}: {o['reason']}. {o['remedy']}" for o in listing["unavailable"])
    return page(
        [
            coverage,
            table(headers, rows) if rows else "",
            bullets("Limits", limits((sensor["name"], sensor["limits"]) for sensor in sensors)),
            bullets("Unavailable", unavailable),
            _check(check) if check else "",
        ]
    )


def limits(texts_by_name: Iterable[tuple[str, str]]) -> list[str]:
    """Each text once, after the sensors that it is about."""
    names: dict[str, dict[str, None]] = {}
    for name, limit in texts_by_name:
        if limit:
            names.setdefault(limit, {})[name] = None
    return [f"{some_of(list(own), quote='')}: {limit}" for limit, own in names.items()]


def fine(value: float | None, unit: str) -> str:
    """A small quantity to three figures, such as `61 µJ`."""
    if value is None:
        return "-"
    if unit == "1":
        return f"{value:.1g}"
    if value >= 1e6:
        return f"{value / 1e6:.3g} M{unit}"
    step = 0
    while value < 0.9995 and step < len(_SMALL_PREFIXES) - 1 and unit != "degC":
        value, step = value * 1000, step + 1
    return f"{value:.{3 if value < 999.5 else 6}g} {_SMALL_PREFIXES[step]}{unit}"


def _figures(sensor: _Record) -> list[tuple[str, str]]:
    return [("refresh_s", "s"), ("resolution", sensor["unit"]), ("read_cost_s", "s")]


def _title(sensor: _Record) -> str:
    return f"{sensor['backend']}/{sensor['name']}"


def _value(value: float | None, unit: str) -> str:
    return "-" if value is None else quantity(value, unit)


def _check(check: _Record) -> str:
    rows = [
        (
            _title(sensor),
            *(_value(sensor[key], "W") for key in ("rest_w", "load_w")),
            sensor["gaps"],
            "FAILED" if sensor["failures"] else "passed" if sensor["tested"] else "only shown",
        )
        for sensor in check["sensors"]
    ]
    failures = (f"{_title(s)}: {failure}" for s in check["sensors"] for failure in s["failures"])
    return page(
        [
            printable(f"Check of {check['machine']}"),
            table(("Sensor", ">At rest", ">CPUs busy", ">Gaps", "Result"), rows) if rows else "",
            bullets("Failures", failures),
            f"{check['summary']} Please send all of this output to moneq's maintainers.",
        ]
    )
