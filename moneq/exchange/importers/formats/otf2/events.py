"""Reads the events of a trace, one location and one batch at a time.

It uses the library's C interface. The Python one opens all locations' files at once.
"""

from collections import defaultdict
from collections.abc import Callable, Container, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from moneq.exchange.importers.log import CHUNK_ROWS
from moneq.exchange.otf2_library import api

_FIELDS = {api.TYPE_INT64.value: "signed_int", api.TYPE_UINT64.value: "unsigned_int"}
_Guard = Callable[[], AbstractContextManager[None]]


class EventBatch(NamedTuple):
    """Calls and readings, with times in ticks and with the trace's ids of regions and metrics."""

    calls: list[tuple[int, int, int]]  # Region, start and end. A record would slow each event.
    readings: dict[int, list[list[float]]]  # By metric: the time, and then each member's value.
    left_open: bool = False  # These calls have no end in the trace.


class EventReader:
    """Pairs enters with leaves, and keeps the readings of `metrics`."""

    def __init__(self, reader: Any, metrics: Container[int], guard: _Guard) -> None:
        self._reader, self._metrics, self._guard = reader, metrics, guard
        self.unstarted: set[int] = set()
        self.count = 0  # The events read from the latest location.
        self._callbacks = api.EvtReaderCallbacks_New()
        # The library turns the events of a trace with call stacks into these.
        api.EvtReaderCallbacks_SetEnterCallback(self._callbacks, self._enter)
        api.EvtReaderCallbacks_SetLeaveCallback(self._callbacks, self._leave)
        if metrics:
            api.EvtReaderCallbacks_SetMetricCallback(self._callbacks, self._metric)

    def batches(self, location: int, has_definitions: bool) -> Iterator[EventBatch]:
        reader = self._reader
        self._starts: dict[int, list[int]] = defaultdict(list)
        self._latest = self.count = 0
        with self._guard():
            events = api.Reader_GetEvtReader(reader, location)
            # They map the location's ids to the trace's, and correct its clock.
            if has_definitions:
                definitions = api.Reader_GetDefReader(reader, location)
                api.Reader_ReadAllLocalDefinitions(reader, definitions)
                api.Reader_CloseDefReader(reader, definitions)
            api.Reader_RegisterEvtCallbacks(reader, events, self._callbacks, None)
        read = CHUNK_ROWS
        while read == CHUNK_ROWS:
            self._batch = EventBatch([], defaultdict(list))
            with self._guard():
                read = api.Reader_ReadLocalEvents(reader, events, CHUNK_ROWS)
            self.count += read
            yield self._batch
        api.Reader_CloseEvtReader(reader, events)
        still = [(r, start, self._latest) for r, starts in self._starts.items() for start in starts]
        yield EventBatch(still, {}, left_open=True)

    def _enter(self, _location: int, time: int, *rest: Any) -> None:
        self._starts[rest[-1]].append(time)
        self._latest = time

    def _leave(self, _location: int, time: int, *rest: Any) -> None:
        region = rest[-1]
        if starts := self._starts[region]:
            self._batch.calls.append((region, starts.pop(), time))
        else:
            self.unstarted.add(region)
        self._latest = time

    def _metric(self, _location: int, time: int, *rest: Any) -> None:
        metric, types, cells = rest[-3:]
        if metric in self._metrics:
            fields = [_FIELDS.get(kind.value, "floating_point") for kind in types]
            self._batch.readings[metric].append([time, *map(getattr, cells, fields)])
