"""The original MonEQ's text: a node card's watts, with tags between the lines."""

import math
import re
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow.compute as pc

from moneq.backends.contract import NODE
from moneq.backends.emon import DOMAINS
from moneq.exchange.lines import Lines, Rows, distinct, matching, quoted
from moneq.exchange.log import Calls, Floats, Log, Samples, Sensor, Stream
from moneq.exchange.numerals import Numerals
from moneq.exchange.units import UNITS
from moneq.store.wording import some_of

SAMPLE = r"^\s*\d{4}-\d\d-\d\d \d\d:\d\d:\d\d,\d+,\d+,\d+\.\d{7,},\d+,\d+,\d+,"
_TAG = r"^\s*---MonEQ_(START|END)_POWER_TAG=(.*)"
_UNIX, _ELAPSED, _PLACE, _WATTS = 1, 3, 4, 7  # Fields.
_SENSORS = (
    Sensor("node-card", NODE, "W", NODE, limits="It covers 32 compute nodes."),
    *(Sensor(domain, kind, "W", domain, NODE) for domain, kind in DOMAINS.items()),
)


def read(blocks: Iterable[Lines]) -> Log:
    log = Log("moneq-text")
    log.chunks = _chunks(log, blocks)
    return log


def _chunks(log: Log, blocks: Iterable[Lines]) -> Iterator[Samples | Calls]:
    tags, latest_s, numerals = _Tags(log), -math.inf, Numerals(".", "")
    for lines in blocks:
        is_tag = matching(lines.texts, _TAG)
        is_sample = ~is_tag & matching(lines.texts, r"^\s*\d")
        rows = lines.where(is_sample).split(",")
        if len(rows.numbers) > 1 and rows.widths[-1] < rows.widths[-2] and is_sample[-1]:
            log.warnings.append(f"skipped the log's line {rows.numbers[-1]}, which is cut short.")
            rows = rows.where(rows.numbers < rows.numbers[-1])
        time_s = _times(log, rows, latest_s, numerals)
        if len(time_s):
            latest_s = time_s[-1]
            watts = [numerals.read(rows, _WATTS + n, UNITS["W"]) for n in range(len(_SENSORS))]
            yield Samples(np.zeros(len(time_s), int), time_s, np.column_stack(watts))
        yield from tags.place(lines.where(is_tag), rows, time_s)
    yield from tags.close(latest_s)


def _times(log: Log, rows: Rows, latest_s: float, numerals: Numerals) -> Floats:
    # A comma is missing in the original, so the card's row follows the sixth decimal.
    elapsed = pc.extract_regex(rows.column(_ELAPSED), r"^(?P<time>\d+\.\d{6})(?P<row>\d+)$")
    is_wrong = np.asarray(elapsed.is_null()) | (rows.widths != _WATTS + len(_SENSORS))
    for row in np.flatnonzero(is_wrong)[:1]:
        problem = f"{quoted(','.join(rows.row(row)))} is not a sample as MonEQ writes them."
        raise rows.fault(row, f"{problem} Mend or remove the line.")
    time_s = np.asarray(pc.cast(elapsed.field("time"), "float64"))
    place = [elapsed.field("row"), *(rows.column(_PLACE + n) for n in range(3))]
    cards, card = distinct(pc.binary_join_element_wise(*place, " "))
    names = ["R{}-C{}-M{}-N{}".format(*numbers.split(" ")) for numbers in cards]
    if names and not log.streams:
        log.streams.append(Stream(names[0], _SENSORS))
        log.rank_nodes[0] = names[0]
        # The wall clock is in whole seconds, so the sample that is just past one tells the most.
        log.origin_unix_s = np.max(numerals.read(rows, _UNIX, UNITS["s"]) - time_s)
    is_other = np.array([name != log.streams[0].node for name in names], bool)[card]
    for row in np.flatnonzero(is_other | (np.diff(time_s, prepend=latest_s) < 0))[:1]:
        raise rows.fault(row, "another run or node card starts here. Import each by itself.")
    return time_s


class _Tags:
    """A marker is at the time of the sample after it: a tag's first, or its last."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._regions: dict[str, int] = {}
        self._waiting: list[str] = []
        self._starts: dict[str, list[float]] = {}
        self._unstarted: dict[str, None] = {}

    def place(self, tags: Lines, rows: Rows, time_s: Floats) -> Iterator[Calls]:
        following = [0] * len(self._waiting) + np.searchsorted(rows.numbers, tags.numbers).tolist()
        markers = list(zip(self._waiting + tags.texts.to_pylist(), following, strict=True))
        self._waiting = [text for text, row in markers if row == len(time_s)]
        return self._calls([(text, time_s[row]) for text, row in markers if row < len(time_s)])

    def close(self, end_s: float) -> Iterator[Calls]:
        yield from self._calls([(text, end_s) for text in self._waiting])
        still = [name for name, starts in self._starts.items() for _ in starts]
        self._log.left_open.update(self._regions[name] for name in still)
        yield from self._calls([(f"---MonEQ_END_POWER_TAG={name}", end_s) for name in still])
        if self._unstarted:
            names = some_of(list(self._unstarted))
            self._log.warnings.append(f"the log ends tags that it never started: {names}.")

    def _calls(self, markers: list[tuple[str, float]]) -> Iterator[Calls]:
        calls = []
        for text, time_s in markers:
            edge, name = re.findall(_TAG, text.rstrip())[0]
            if edge == "START":
                if name not in self._regions:
                    self._regions[name] = len(self._regions)
                    self._log.regions.append(name)
                self._starts.setdefault(name, []).append(time_s)
            elif self._starts.get(name):
                calls.append((self._regions[name], self._starts[name].pop(0), time_s))
            else:
                self._unstarted[name] = None
        if calls:
            region, start_s, end_s = map(np.array, zip(*calls, strict=True))
            yield Calls(np.zeros_like(region), region, np.zeros_like(region), start_s, end_s)
