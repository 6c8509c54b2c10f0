"""What the readers of text share: rows become samples of streams, in the order of time."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from moneq.common.errors import Error
from moneq.common.text import printable
from moneq.exchange.importers.log import Log, LogSamples, LogStream, Options
from moneq.exchange.importers.text.csv_table import CsvTable
from moneq.exchange.importers.text.lines import Rows, Texts, distinct, first_true, quoted
from moneq.exchange.importers.text.numbers import NumberParser
from moneq.exchange.importers.text.timestamps import TimestampParser, are_timestamps
from moneq.exchange.importers.text.units import UNITS, Unit, split_unit
from moneq.store.read.arrays import Floats, Integers

_UNIX_S = 2e8, 2e11  # From 1976. A thousand times as much is in milliseconds, and so on.
_SPREADSHEET_DAYS = 36526, 73051  # From 2000 to 2100.
_REPEAT_TOLERANCE, _MAX_GPUS = 0.2, 16
_TIME, _VALUE_OR_BLANK = r"^[^#]*\pN", r"^[^#]*\pN|^(?i:[#\[]?n/?a\]?|nan|null|-*)$"


class ValueColumn(NamedTuple):
    position: int
    unit: Unit


def needs_interval(path: str) -> Error:
    remedy = "Give the time between samples, as in --interval 100ms."
    return Error(f"{printable(path)} has no times. {remedy}")


class StreamIndex:
    """Numbers the streams that rows belong to, and keeps track of each one's time."""

    def __init__(self, log: Log, describe: Callable[..., LogStream]) -> None:
        self._log, self._describe = log, describe
        self._numbers: dict[str, int] = {}
        self._hosts: dict[str, str] = {}  # As each was first spelt.
        self._counts, self._latest_s = np.zeros(0, int), np.zeros(0)

    def of(self, keys: Sequence[Texts], rows: int) -> Integers:
        """Returns each row's stream. `describe` gets the cells of `keys` in a new stream's row."""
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
        """Returns each row's time, going by how many rows of its stream came before."""
        order = np.argsort(stream, kind="stable")
        before = np.empty(len(stream), int)
        before[order] = np.arange(len(stream)) - np.searchsorted(stream[order], stream[order])
        before += self._counts[stream]
        self._counts += np.bincount(stream, minlength=len(self._counts))
        return np.asarray(before * interval_s, float)

    def steps(self, stream: Integers, time_s: Floats) -> Floats:
        """Returns each row's time since the row before it in its stream."""
        order = np.argsort(stream, kind="stable")
        stream, time_s = stream[order], time_s[order]
        is_first = np.diff(stream, prepend=-1) != 0
        steps = np.empty(len(stream))
        steps[order] = time_s - np.where(is_first, self._latest_s[stream], np.roll(time_s, 1))
        is_last = np.roll(is_first, -1)
        self._latest_s[stream[is_last]] = time_s[is_last]
        return steps


class _RowTimes:
    """Reads rows' times from `positions`: a column of times, maybe after one of dates, or none."""

    def __init__(self, table: CsvTable, positions: list[int], options: Options, log: Log) -> None:
        self.positions, self._log, self._interval_s = positions, log, options.interval_s
        self._timestamps: TimestampParser | None = None
        self._origin_s = math.nan
        self._is_counted = not positions
        if not positions and not options.interval_s:
            raise needs_interval(table.path)
        if positions and are_timestamps(table.head.column(positions[-1])):
            self._timestamps = TimestampParser(options)
        self.numeric = [] if self._timestamps else positions[-1:]
        self._name = table.names[positions[-1]] if positions and table.names else ""
        self._scale, self._has_dates = 0.0, False

    def read(self, rows: Rows, parser: NumberParser, index: StreamIndex, own: Integers) -> Floats:
        """Returns seconds since the log's first row. `own` has each row's stream."""
        if not self._is_counted:
            time_s = self._stated(rows, parser)
            if is_first := math.isnan(self._origin_s):
                self._origin_s = float(time_s[0])
                self._log.origin_unix_s = self._origin_s if self._has_dates else math.nan
            if self._are_usable(rows, index.steps(own, time_s), is_first):
                return time_s - self._origin_s
            self._is_counted = True
        return index.times(own, self._interval_s or math.nan)

    def _are_usable(self, rows: Rows, steps: Floats, is_first: bool) -> bool:
        def error(row: int, problem: str) -> Error:
            cell = quoted(rows.row(row)[self.positions[-1]])
            return rows.error(row, f"the time {cell} {problem}")

        if (row := first_true(steps < 0)) is not None:
            raise error(
                row,
                f"is {-steps[row]:.6g} s before that of the sample above it. Sort the log by "
                "time, or give --timezone if the clocks went back.",
            )
        if not is_first:
            return True
        # A row that is only there twice does no harm. Most rows doing so is another matter.
        known = steps[~np.isnan(steps)]
        is_close = steps <= (np.quantile(known, 0.95) / 20 if len(known) > 2 else -1)
        if is_close.sum() > max(_REPEAT_TOLERANCE * len(known), 1) and self._repeat(known):
            if self._interval_s:
                return False
            raise error(
                int(is_close.argmax()),
                "hardly differs from the one above it. If the rows are of several devices, log "
                "each one's index or host too. If the times are too coarse, give --interval.",
            )
        if self._interval_s:
            self._log.warnings.append("the log has its own times, so --interval was not used.")
        return True

    def _repeat(self, steps: Floats) -> bool:
        """Returns whether rows share times, or come in bunches of one size, as several GPUs' do."""
        sizes = np.diff(np.flatnonzero(steps > np.quantile(steps, 0.95) / 20))
        is_regular = len(sizes) and np.mean(sizes == min(np.median(sizes), _MAX_GPUS)) > 0.8
        return bool(is_regular or np.mean(steps == 0) > _REPEAT_TOLERANCE)

    def _stated(self, rows: Rows, parser: NumberParser) -> Floats:
        if self._timestamps:
            texts = pc.binary_join_element_wise(*map(rows.column, self.positions), " ")
            time_s = self._timestamps.read(rows, texts)
            self._has_dates = bool(self._timestamps.has_dates)
            self._log.is_in_local_time = self._timestamps.is_local
            return time_s
        numbers = parser.read(rows, self.positions[-1], UNITS["s"])
        if (row := first_true(np.isnan(numbers))) is not None:
            raise rows.error(row, "it has no time. Mend or remove the line.")
        self._scale = self._scale or self._scale_of(rows, numbers[0])
        return numbers * self._scale

    def _scale_of(self, rows: Rows, first: float) -> float:
        unit = split_unit(self._name)[1]
        for scale in [unit.scale] if unit and unit.base == "s" else [1.0, 1e-3, 1e-6, 1e-9]:
            if _UNIX_S[0] < first * scale < _UNIX_S[1]:
                self._has_dates = True
                return scale
        if unit and unit.base == "s":
            return unit.scale
        if _SPREADSHEET_DAYS[0] < first < _SPREADSHEET_DAYS[1]:
            raise rows.error(
                0,
                f"the time {first:.12g} may be in seconds or in a spreadsheet's days. Name the "
                'column "time [s]", or save it as dates and times.',
            )
        self._log.warnings.append("the log's times have no unit, and are taken as seconds.")
        return 1.0


def data_pattern(times: Sequence[int], value: int) -> tuple[int, str]:
    """Returns a column, and what a sample has there. Without times, a blank is a sample too."""
    return (times[0], _TIME) if times else (value, _VALUE_OR_BLANK)


def samples(
    log: Log,
    table: CsvTable,
    options: Options,
    times: list[int],
    keys: list[int],
    columns: Sequence[ValueColumn],
    describe: Callable[..., LogStream],
) -> Iterator[LogSamples]:
    """Yields a table's samples. The columns `times` and `keys` tell a row's time and stream."""
    row_times, streams = _RowTimes(table, times, options, log), StreamIndex(log, describe)
    parser = NumberParser(options.decimal, ",." if table.separator == ";" else ",")
    values = [column.position for column in columns]
    key_column, pattern = data_pattern(times, values[0])
    for rows in table.rows(key_column, pattern, max(times + keys + values), log.warnings):
        parser.find_decimal(rows, values + row_times.numeric)
        stream = streams.of([rows.column(key) for key in keys], len(rows.numbers))
        time_s = row_times.read(rows, parser, streams, stream)
        yield LogSamples(stream, time_s, np.column_stack([parser.read(rows, *c) for c in columns]))
