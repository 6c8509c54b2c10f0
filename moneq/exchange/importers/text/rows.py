"""What the readers of text share: rows become samples of streams, in the order of time."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from moneq.common.errors import Error
from moneq.common.text import printable
from moneq.exchange.importers.log import Log, Options, Samples, Stream
from moneq.exchange.importers.text.csv_table import Sheet
from moneq.exchange.importers.text.lines import Rows, Texts, distinct, quoted
from moneq.exchange.importers.text.numbers import Numerals
from moneq.exchange.importers.text.timestamps import Stamps, are_stamps
from moneq.exchange.importers.text.units import UNITS, Unit, split_title
from moneq.store.read.arrays import Floats, Integers

_UNIX_S = 2e8, 2e11  # From 1976. A thousand times as much is in milliseconds, and so on.
_SPREADSHEET_DAYS = 36526, 73051  # From 2000 to 2100.
_BEARABLE_REPEATS, _MOST_GPUS = 0.2, 16
_TIME, _VALUE_OR_BLANK = r"^[^#]*\pN", r"^[^#]*\pN|^(?i:[#\[]?n/?a\]?|nan|null|-*)$"


class Column(NamedTuple):
    position: int
    unit: Unit


def needs_interval(path: str) -> Error:
    return Error(
        f"{printable(path)} has no times. Give the time between samples, as in --interval 100ms."
    )


class Streams:
    """Numbers the streams that rows belong to, and keeps track of each one's time."""

    def __init__(self, log: Log, describe: Callable[..., Stream]) -> None:
        self._log, self._describe = log, describe
        self._numbers: dict[str, int] = {}
        self._hosts: dict[str, str] = {}  # As each was first spelt.
        self._counts, self._latest_s = np.zeros(0, int), np.zeros(0)

    def of(self, keys: Sequence[Texts], rows: int) -> Integers:
        """`describe` gets the cells of `keys` in a stream's first row."""
        names, places = [""], np.zeros(rows, int)
        if keys:
            names, places = distinct(pc.binary_join_element_wise(*keys, "\n"))
        for name in names:
            if name.lower() not in self._numbers:
                self._numbers[name.lower()] = len(self._numbers)
                stream = self._describe(*name.split("\n")[: len(keys)])
                host = self._hosts.setdefault(stream.node.lower(), stream.node)
                self._log.streams.append(stream._replace(node=host))
        more = (0, len(self._numbers) - len(self._counts))
        self._counts = np.pad(self._counts, more)
        self._latest_s = np.pad(self._latest_s, more, constant_values=math.nan)
        return np.array([self._numbers[name.lower()] for name in names])[places]

    def times(self, stream: Integers, interval_s: float) -> Floats:
        """For each row, by how many of its stream came before."""
        order = np.argsort(stream, kind="stable")
        before = np.empty(len(stream), int)
        before[order] = np.arange(len(stream)) - np.searchsorted(stream[order], stream[order])
        before += self._counts[stream]
        self._counts += np.bincount(stream, minlength=len(self._counts))
        return np.asarray(before * interval_s, float)

    def steps(self, stream: Integers, time_s: Floats) -> Floats:
        """For each row, the time since its stream's row before."""
        order = np.argsort(stream, kind="stable")
        stream, time_s = stream[order], time_s[order]
        is_first = np.diff(stream, prepend=-1) != 0
        steps = np.empty(len(stream))
        steps[order] = time_s - np.where(is_first, self._latest_s[stream], np.roll(time_s, 1))
        is_last = np.roll(is_first, -1)
        self._latest_s[stream[is_last]] = time_s[is_last]
        return steps


class Clock:
    """The time of each row. `positions` are a column of times, one of dates before it, or none."""

    def __init__(self, sheet: Sheet, positions: Sequence[int], options: Options, log: Log) -> None:
        self.positions, self._log, self._interval_s = positions, log, options.interval_s
        self._stamps: Stamps | None = None
        self._origin_s: float | None = None
        self._is_counted = not positions
        if not positions and not options.interval_s:
            raise needs_interval(sheet.path)
        if positions and are_stamps(sheet.head.column(positions[-1])):
            self._stamps = Stamps(options)
        self.numeric = [] if self._stamps else positions[-1:]
        self._title = sheet.titles[positions[-1]] if positions and sheet.titles else ""
        self._scale, self._has_dates = 0.0, False

    def read(self, rows: Rows, numerals: Numerals, streams: Streams, stream: Integers) -> Floats:
        if not self._is_counted:
            time_s = self._stated(rows, numerals)
            is_first = self._origin_s is None
            if self._origin_s is None:
                self._origin_s = float(time_s[0])
                self._log.origin_unix_s = self._origin_s if self._has_dates else math.nan
            if self._are_usable(rows, streams.steps(stream, time_s), is_first):
                return time_s - self._origin_s
            self._is_counted = True
        return streams.times(stream, self._interval_s or math.nan)

    def _are_usable(self, rows: Rows, steps: Floats, is_first: bool) -> bool:
        def fault(row: np.intp, problem: str) -> Error:
            cell = quoted(rows.row(int(row))[self.positions[-1]])
            return rows.fault(row, f"the time {cell} {problem}")

        for row in np.flatnonzero(steps < 0)[:1]:
            raise fault(
                row,
                f"is {-steps[row]:.6g} s before that of the sample above it. Sort the log by "
                "time, or give --timezone if the clocks went back.",
            )
        if not is_first:
            return True
        # A row that is only there twice does no harm. Most rows doing so is another matter.
        known = steps[~np.isnan(steps)]
        is_close = steps <= (np.quantile(known, 0.95) / 20 if len(known) > 2 else -1)
        if is_close.sum() > max(_BEARABLE_REPEATS * len(known), 1) and self._repeat(known):
            if self._interval_s:
                return False
            raise fault(
                np.argmax(is_close),
                "hardly differs from the one above it. If the rows are of several devices, log "
                "each one's index or host too. If the times are too coarse, give --interval.",
            )
        if self._interval_s:
            self._log.warnings.append("the log has its own times, so --interval was not used.")
        return True

    def _repeat(self, steps: Floats) -> bool:
        """Whether rows share times, or come in bunches of one size as those of several GPUs do."""
        sizes = np.diff(np.flatnonzero(steps > np.quantile(steps, 0.95) / 20))
        is_regular = len(sizes) and np.mean(sizes == min(np.median(sizes), _MOST_GPUS)) > 0.8
        return bool(is_regular or np.mean(steps == 0) > _BEARABLE_REPEATS)

    def _stated(self, rows: Rows, numerals: Numerals) -> Floats:
        if self._stamps:
            texts = pc.binary_join_element_wise(*map(rows.column, self.positions), " ")
            time_s = self._stamps.read(rows, texts)
            self._has_dates = bool(self._stamps.has_dates)
            self._log.is_in_local_time = self._stamps.is_local
            return time_s
        numbers = numerals.read(rows, self.positions[-1], UNITS["s"])
        for row in np.flatnonzero(np.isnan(numbers))[:1]:
            raise rows.fault(row, "it has no time. Mend or remove the line.")
        self._scale = self._scale or self._scale_of(rows, numbers[0])
        return numbers * self._scale

    def _scale_of(self, rows: Rows, first: float) -> float:
        unit = split_title(self._title)[1]
        for scale in [unit.scale] if unit and unit.base == "s" else [1.0, 1e-3, 1e-6, 1e-9]:
            if _UNIX_S[0] < first * scale < _UNIX_S[1]:
                self._has_dates = True
                return scale
        if unit and unit.base == "s":
            return unit.scale
        if _SPREADSHEET_DAYS[0] < first < _SPREADSHEET_DAYS[1]:
            raise rows.fault(
                0,
                f"the time {first:.12g} may be in seconds or in a spreadsheet's days. Name the "
                'column "time [s]", or save it as dates and times.',
            )
        self._log.warnings.append("the log's times have no unit, and are taken as seconds.")
        return 1.0


def sign_of_data(times: Sequence[int], value: int) -> tuple[int, str]:
    """For `Sheet.rows`. Where rows are counted for their times, a blank one is a sample too."""
    return (times[0], _TIME) if times else (value, _VALUE_OR_BLANK)


def samples(
    log: Log,
    sheet: Sheet,
    options: Options,
    times: Sequence[int],
    keys: Sequence[int],
    columns: Sequence[Column],
    describe: Callable[..., Stream],
) -> Iterator[Samples]:
    """`times` and `keys` are the columns that tell a row's time and its stream."""
    clock, streams = Clock(sheet, times, options, log), Streams(log, describe)
    numerals = Numerals(options.decimal, ",." if sheet.separator == ";" else ",")
    values = [column.position for column in columns]
    sign = sign_of_data(times, values[0])
    for rows in sheet.rows(*sign, max([*times, *keys, *values]), log.warnings):
        numerals.settle(rows, [*values, *clock.numeric])
        stream = streams.of([rows.column(key) for key in keys], len(rows.numbers))
        time_s = clock.read(rows, numerals, streams, stream)
        yield Samples(stream, time_s, np.column_stack([numerals.read(rows, *c) for c in columns]))
