"""Cells as times: dates in any spelling, seconds since 1970, or the time since a log began."""

import math
import re
from contextlib import suppress
from datetime import datetime, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from moneq.exchange.importers.log import Options
from moneq.exchange.importers.text.lines import Rows, Texts, distinct, first_true, matching, quoted
from moneq.store.read.arrays import Flags, Floats

_TIMESTAMP = (
    r"^(?P<date>(?:[^:]*?[^\d:])?)(?P<hour>\d\d?):(?P<minute>[0-5]\d)"
    r"(?::(?P<second>[0-6]\d(?:[.,]\d+)?))?(?P<rest>(?:[^\d:].*)?)$"
)
_REST = re.compile(
    r"\s*(?:(?P<half>[AaPp])\.?[Mm]\.?)?\s*(?P<zone>[A-Z]{1,5})?\s*"
    r"(?:(?P<sign>[-+])(?P<hours>\d\d):?(?P<minutes>\d\d)?)?\s*(?P<year>\d{4})?"
)
_WEEKDAY = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*", re.I)
_UNMISTAKABLE = ("%Y %m %d", "%d %b %Y", "%b %d %Y", "%d %B %Y", "%B %d %Y", "%d %b %y", "%Y %b %d")
_FORMATS = {"dmy": ("%d %m %Y", "%d %m %y"), "mdy": ("%m %d %Y", "%m %d %y"), "ymd": ("%y %m %d",)}
_EPOCH = datetime(1970, 1, 1)
_DAY_S, _HOUR_S = 86400, 3600
_ZONE_STEP_S = 900  # Clocks change only at multiples of this.


def _midnight(date: str, order: str) -> float | None:
    """Returns the start of a day in seconds since 1970, as if it were in UTC."""
    words = re.findall(r"\d+|[A-Za-z]{3,}", _WEEKDAY.sub("", date))
    text = re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1 \2 \3", " ".join(words))
    for form in (*_UNMISTAKABLE, *_FORMATS[order]):
        with suppress(ValueError):
            return (datetime.strptime(text, form) - _EPOCH).total_seconds()
    return None


def _floats(texts: Texts) -> Floats:
    texts = pc.replace_substring(pc.if_else(pc.equal(texts, ""), "0", texts), ",", ".")
    return np.asarray(pc.cast(texts, pa.float64()))


class TimestampParser:
    """Reads dates and times of day as seconds since 1970. With no date, the first day is 0."""

    def __init__(self, options: Options) -> None:
        self._order, self._zone = options.dates, options.timezone
        self.has_dates: bool | None = None
        self.is_local = False  # Whether this machine's zone had to be assumed.
        self._latest_s, self._set_back_at_s, self._days = math.nan, -math.inf, 0

    def read(self, rows: Rows, texts: Texts) -> Floats:
        def refuse(is_wrong: Flags, problem: str) -> None:
            if (row := first_true(is_wrong)) is not None:
                raise rows.error(row, f"{quoted(texts[row].as_py())} {problem}")

        unreadable = "is not a date and time, such as 2026-03-01 14:02:07.5. Mend the line"
        parts = pc.extract_regex(texts, _TIMESTAMP)
        refuse(np.asarray(parts.is_null()), f"{unreadable}.")
        hour, minute, second = (_floats(parts.field(f)) for f in ("hour", "minute", "second"))
        days, places = distinct(
            pc.binary_join_element_wise(parts.field("date"), parts.field("rest"), "\n")
        )
        rests = [_REST.fullmatch(day.partition("\n")[2]) for day in days]
        refuse(np.array([not rest for rest in rests])[places] | (hour > 24), f"{unreadable}.")
        ends = [rest for rest in rests if rest]
        halves = np.array([(end["half"] or "").lower() for end in ends])[places]
        hour = np.where(halves == "", hour, hour % 12 + 12 * (halves == "p"))
        time_s = hour * _HOUR_S + minute * 60 + second

        pairs = zip((day.partition("\n")[0] for day in days), ends, strict=True)
        dates = [f"{date} {end['year'] or ''}".strip() for date, end in pairs]
        if self.has_dates is None:
            self.has_dates = bool(dates[0])
        if not self.has_dates and not any(dates):
            days_on = self._days + np.cumsum(self._steps(time_s) < -_DAY_S / 2)
            self._days = days_on[-1]
            return time_s + _DAY_S * days_on

        readings = self._readings(dates)
        midnights = np.array(next(iter(readings.values())), float)
        refuse(np.isnan(midnights)[places], f"{unreadable}, or give --dates.")
        for other in readings.values():
            options = " or ".join(f"--dates {order}" for order in readings)
            refuse((midnights != other)[places], f"could be more than one day. Give {options}.")
        if len(readings) == 1:
            (self._order,) = readings
        time_s += midnights[places]

        offsets_s = np.array([_stated_offset(end) for end in ends])[places]
        if (is_local := np.isnan(offsets_s)).any():
            is_named = np.array([bool(end["zone"]) and not self._zone for end in ends])[places]
            refuse(is_local & is_named, "is in a zone that only --timezone can tell.")
            self.is_local = not self._zone
            offsets_s[is_local] = self._local_offsets(time_s[is_local])
        return np.asarray(time_s - offsets_s)

    def _readings(self, dates: list[str]) -> dict[str, list[float | None]]:
        """Returns the dates' midnights in each order of day, month and year that reads the most."""
        # With dots the day is always first, and a short year is first only with dashes.
        if self._order or "." in dates[0]:
            orders = [self._order or "dmy"]
        else:
            orders = ["dmy", "mdy", "ymd"] if "-" in dates[0] else ["dmy", "mdy"]
        readings = {order: [_midnight(date, order) for date in dates] for order in orders}
        fewest = min(days.count(None) for days in readings.values())
        return {order: days for order, days in readings.items() if days.count(None) == fewest}

    def _steps(self, time_s: Floats) -> Floats:
        steps = np.diff(time_s, prepend=self._latest_s)
        self._latest_s = time_s[-1]
        return steps

    def _local_offsets(self, time_s: Floats) -> Floats:
        """Returns offsets from UTC. An hour that comes twice is the second after a step back."""
        quarters, places = np.unique(time_s // _ZONE_STEP_S * _ZONE_STEP_S, return_inverse=True)
        clocks = [(_EPOCH + timedelta(seconds=s)).replace(tzinfo=self._zone) for s in quarters]
        first, second = (
            (quarters - [clock.replace(fold=fold).timestamp() for clock in clocks])[places]
            for fold in (0, 1)
        )
        set_back = np.where(self._steps(time_s) < -_ZONE_STEP_S, time_s, self._set_back_at_s)
        set_back = np.maximum.accumulate(set_back)
        self._set_back_at_s = set_back[-1]
        return np.where(time_s - set_back < _HOUR_S, second, first)


def _stated_offset(end: re.Match[str]) -> float:
    if end["sign"]:
        offset_s = int(end["hours"]) * _HOUR_S + int(end["minutes"] or 0) * 60
        return -offset_s if end["sign"] == "-" else offset_s
    return 0.0 if end["zone"] in ("Z", "UTC", "GMT") else math.nan


def are_timestamps(texts: Texts) -> bool:
    return bool(matching(texts[:1], r"\d:\d|^\d+[-/]\d+[-/]|^\d+\.\d\d?\.\d").any())
