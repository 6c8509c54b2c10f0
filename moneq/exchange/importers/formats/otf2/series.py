"""A trace's readings of power and energy. They wait in a file until all are known.

Score-P records a synchronous metric on every thread, so a node may have many copies of one.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO

import numpy as np

from moneq.common.text import some_of
from moneq.exchange.importers.formats.otf2.metrics import Metric, sensors_of
from moneq.exchange.importers.log import Log, Samples, Stream
from moneq.store.read.arrays import Floats

_ROW_BYTES = 16
_FALLS_PER_CHANGE = 0.25  # No counter is reset so often.


@dataclass
class _Copy:
    metric: Metric
    pieces: list[tuple[int, int]] = field(default_factory=list)  # Offsets and rows in the file.
    first_live_s: float = math.inf  # Of readings above zero.
    last_live_s: float = -math.inf
    changes: int = 0
    falls: int = 0

    @property
    def is_increment(self) -> bool:
        """Plug-ins use the modes that end in LAST for counters and for increments alike."""
        is_restless = self.falls > max(1, self.changes * _FALLS_PER_CHANGE)
        is_energy = self.metric.unit.base == "J"
        return is_energy and (self.metric.is_increment or (self.is_of_interval and is_restless))

    @property
    def is_of_interval(self) -> bool:
        return self.metric.timing in ("LAST", "NEXT")


class Readings:
    def __init__(self, scratch: IO[bytes]) -> None:
        self._scratch = scratch
        self._copies: dict[str, dict[str, dict[object, _Copy]]] = {}  # By node, name and recorder.

    def add(
        self, node: str, metric: Metric, recorder: object, time_s: Floats, values: Floats
    ) -> None:
        copies = self._copies.setdefault(node, {}).setdefault(metric.name, {})
        copy = copies.setdefault(recorder, _Copy(metric))
        values = np.where(np.isfinite(values), values * metric.unit.scale, np.nan)
        if len(live_s := time_s[values > 0]):
            copy.first_live_s, copy.last_live_s = min(copy.first_live_s, live_s[0]), live_s[-1]
        copy.changes += int(np.count_nonzero(np.diff(values)))
        copy.falls += int(np.count_nonzero(np.diff(values) < 0))
        copy.pieces.append((self._scratch.tell(), len(time_s)))
        self._scratch.write(np.column_stack([time_s, values]).tobytes())

    def chunks(self, log: Log, is_asked: bool) -> Iterator[Samples]:
        warnings: dict[str, None] = {}
        repeated: dict[str, None] = {}
        for node, by_name in self._copies.items():
            kept = []
            for name, copies in by_name.items():
                # x86_energy writes zeros on all threads but one.
                kept.append(max(copies.values(), key=lambda c: c.last_live_s - c.first_live_s))
                if sum(copy.last_live_s > copy.first_live_s for copy in copies.values()) > 1:
                    repeated[name] = None
            kept.sort(key=lambda copy: copy.metric.unit.base != "J")
            sensors, doubts = sensors_of([copy.metric for copy in kept], is_asked)
            warnings |= dict.fromkeys(doubts)
            for copy, sensor in zip(kept, sensors, strict=True):
                # Watts that are an interval's mean give its joules exactly, and trapezoids do not.
                is_summed = copy.is_increment or (sensor.unit == "W" and copy.is_of_interval)
                is_summed &= sensor.is_draw
                log.streams.append(
                    Stream(node, (sensor._replace(unit="J") if is_summed else sensor,))
                )
                pieces = _summed(copy, self._pieces(copy)) if is_summed else self._pieces(copy)
                for time_s, values in _advancing(pieces):
                    yield Samples(
                        np.full(len(time_s), len(log.streams) - 1), time_s, values[:, None]
                    )
        log.warnings += warnings
        if repeated:
            log.warnings.append(
                f"several threads of a node recorded {some_of(list(repeated))}. They are taken as "
                "copies, and the longest is used."
            )

    def _pieces(self, copy: _Copy) -> Iterator[tuple[Floats, Floats]]:
        for offset, rows in copy.pieces:
            self._scratch.seek(offset)
            table = np.frombuffer(self._scratch.read(rows * _ROW_BYTES)).reshape(rows, 2)
            yield table[:, 0], table[:, 1]


def _summed(
    copy: _Copy, pieces: Iterator[tuple[Floats, Floats]]
) -> Iterator[tuple[Floats, Floats]]:
    """As a counter. The first value of LAST timing and the last of NEXT have no interval."""
    before, total_j = None, 0.0
    for time_s, values in pieces:
        before_s, before_value = before or (time_s[0], 0.0)
        steps = np.append(before_value, values[:-1]) if copy.metric.timing == "NEXT" else values
        if copy.metric.unit.base == "W":
            steps = steps * np.maximum(np.diff(time_s, prepend=before_s), 0)
        joules = total_j + np.nancumsum(steps)
        before, total_j = (time_s[-1], values[-1]), joules[-1]
        yield time_s, np.where(np.isnan(steps), np.nan, joules)


def _advancing(pieces: Iterator[tuple[Floats, Floats]]) -> Iterator[tuple[Floats, Floats]]:
    """One reading for each time. A leave and the next enter often share a tick."""
    latest_s = -math.inf
    for time_s, values in pieces:
        reached_s = np.maximum.accumulate(np.append(latest_s, time_s))
        is_new, latest_s = time_s > reached_s[:-1], reached_s[-1]
        if is_new.any():
            yield time_s[is_new], values[is_new]
