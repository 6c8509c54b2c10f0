"""The original MonEQ's text: node cards' watts, with tags between the lines."""

import math
import re
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow.compute as pc

from moneq.accounting.sensor import Sensor
from moneq.common.hardware import DOMAINS, NODE
from moneq.common.text import some_of
from moneq.exchange.importers.log import Calls, Log, Samples, Stream
from moneq.exchange.importers.text.lines import Lines, Rows, matching, quoted
from moneq.exchange.importers.text.numbers import Numerals
from moneq.exchange.importers.text.rows import Streams
from moneq.exchange.importers.text.units import UNITS
from moneq.store.read.arrays import Floats, Integers

# The local time is not used, so a spreadsheet may have spelled it in any way.
SAMPLE = r'^\s*("[^"]*"|[^,]*),\d+,\d+,\d+\.\d{7,},\d+,\d+,\d+(,-?\d+\.?\d*){8},*\s*$'
_SAMPLE_LIKE = r"^\s*\d|,\d+,\d+,"
_TAG = r"^\s*---MonEQ_(START|END)_POWER_TAG=(.*)"
_ESTIMATED = "---MonEQ_START_POWER_TAG=estimated"  # How `moneq export` opens an estimate.
_UNIX, _ELAPSED, _PLACE, _WATTS = 1, 3, 4, 7  # Fields.
_SENSORS = (
    Sensor(
        "node-card", NODE, "W", device=NODE, limits="On Blue Gene/Q it covers 32 compute nodes."
    ),
    *(Sensor(domain, kind, "W", device=domain, part_of=NODE) for domain, kind in DOMAINS.items()),
)
_NUMERALS = Numerals(".", "")


def read(blocks: Iterable[Lines]) -> Log:
    """The files of several cards may have been joined. Each card has one rank."""
    log = Log("moneq-text")
    log.chunks = _chunks(log, blocks)
    return log


def _chunks(log: Log, blocks: Iterable[Lines]) -> Iterator[Samples | Calls]:
    def describe(*place: str) -> Stream:
        name = log.rank_nodes[len(log.streams)] = "R{}-C{}-M{}-N{}".format(*place)
        return Stream(name, _SENSORS)

    tags, streams = _Tags(log), Streams(log, describe)
    for lines in blocks:
        lines = lines._replace(texts=pc.utf8_rtrim(lines.texts, ", "))  # A spreadsheet pads rows.
        is_tag = matching(lines.texts, _TAG)
        rows = lines.where(~is_tag & matching(lines.texts, _SAMPLE_LIKE)).split(",")
        if len(rows.numbers) > 1 and rows.widths[-1] < rows.widths[-2]:
            log.warnings.append(f"skipped the log's line {rows.numbers[-1]}, which is cut short.")
            rows = rows.where(rows.numbers < rows.numbers[-1])
        card, time_s = np.empty(0, int), np.empty(0)
        if len(rows.numbers):
            card, time_s, _ = samples = _samples(log, rows, streams)
            yield samples
        yield from tags.place(lines.where(is_tag), rows.numbers, card, time_s)
    yield from tags.close()


def _samples(log: Log, rows: Rows, streams: Streams) -> Samples:
    # A comma is missing in the original, so the card's row follows the sixth decimal.
    elapsed = pc.extract_regex(rows.column(_ELAPSED), r"^(?P<time>\d+\.\d{6})(?P<row>\d+)$")
    is_wrong = np.asarray(elapsed.is_null()) | (rows.widths != _WATTS + len(_SENSORS))
    for row in np.flatnonzero(is_wrong)[:1]:
        problem = f"{quoted(','.join(rows.row(row)))} is not a sample as MonEQ writes them."
        raise rows.fault(row, f"{problem} Mend or remove the line.")
    time_s = np.asarray(pc.cast(elapsed.field("time"), "float64"))
    place = [elapsed.field("row"), *(rows.column(_PLACE + n) for n in range(3))]
    card = streams.of(place, len(time_s))
    for row in np.flatnonzero(streams.steps(card, time_s) < 0)[:1]:
        raise rows.fault(row, "another run starts here. Import each by itself.")
    if math.isnan(log.origin_unix_s):
        # The wall clock is in whole seconds, so the sample that is just past one tells the most.
        log.origin_unix_s = float(np.max(_NUMERALS.read(rows, _UNIX, UNITS["s"]) - time_s))
    watts = [_NUMERALS.read(rows, _WATTS + n, UNITS["W"]) for n in range(len(_SENSORS))]
    return Samples(card, time_s, np.column_stack(watts))


class _Tags:
    """A marker is at the time of the sample after it: a tag's first, or its last."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._regions: dict[str, int] = {}
        self._waiting: list[str] = []  # For the next sample.
        self._latest = -1, math.nan  # The card and time of the last sample so far.
        self._starts: dict[tuple[int, str], list[float]] = {}  # By card and name.
        self._ends_s: dict[int, float] = {}
        self._unstarted: dict[str, None] = {}
        self._calls: list[tuple[int, int, float, float]] = []

    def place(self, tags: Lines, lines: Integers, card: Integers, time_s: Floats) -> list[Calls]:
        """The last three are of the samples around the tags."""
        following = [0] * len(self._waiting) + np.searchsorted(lines, tags.numbers).tolist()
        texts, self._waiting = self._waiting + tags.texts.to_pylist(), []
        samples = [self._latest, *zip(card.tolist(), time_s.tolist(), strict=True)]
        for text, row in zip(texts, following, strict=True):
            if row == len(lines):
                self._waiting.append(text)
            else:
                self._mark(text.strip(), *samples[row : row + 2])
        self._ends_s.update(samples[1:])
        self._latest = samples[-1]
        return self._taken()

    def close(self) -> list[Calls]:
        for text in self._waiting:
            self._mark(text.strip(), self._latest, self._latest)
        for (card, name), starts in self._starts.items():
            for start_s in starts:
                self._log.left_open.add(self._regions[name])
                self._calls.append((card, self._regions[name], start_s, self._ends_s[card]))
        if self._unstarted:
            names = some_of(list(self._unstarted))
            self._log.warnings.append(f"the log ends tags that it never started: {names}.")
        return self._taken()

    def _mark(self, text: str, before: tuple[int, float], after: tuple[int, float]) -> None:
        edge, name = re.findall(_TAG, text)[0]
        is_first = before[0] != after[0]
        # An end between two cards' samples may be the last of one's, or the first of the other's.
        is_late = is_first and edge == "END" and not self._starts.get((after[0], name))
        card, time_s = before if is_late else after
        streams = self._log.streams
        if is_first and text == _ESTIMATED:
            sensors = tuple(sensor._replace(is_estimate=True) for sensor in _SENSORS)
            streams[card] = streams[card]._replace(sensors=sensors)
        elif edge == "START":
            if name not in self._regions:
                self._regions[name] = len(self._regions)
                self._log.regions.append(name)
            self._starts.setdefault((card, name), []).append(time_s)
        elif starts := self._starts.get((card, name)):
            self._calls.append((card, self._regions[name], starts.pop(0), time_s))
        elif name != "estimated":
            self._unstarted[name] = None

    def _taken(self) -> list[Calls]:
        if not self._calls:
            return []
        card, region, start_s, end_s = map(np.array, zip(*self._calls, strict=True))
        self._calls = []
        return [Calls(card, region, np.zeros_like(card), start_s, end_s)]
