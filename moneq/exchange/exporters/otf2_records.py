"""A run as OTF2 records: calls as regions on ranks' threads, and sensors as metrics of nodes.

It uses the library's C interface. The Python one keeps every location's buffer until the end, and
dates a trace by when it was written.
"""

import json
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from heapq import merge
from itertools import count, groupby, repeat
from typing import Any

import numpy as np

from moneq._version import VERSION
from moneq.exchange.exporters.trace import Trace, Track
from moneq.exchange.otf2_library import CREATOR, FLAGS_PROPERTY, WARNING_PROPERTY, api
from moneq.store.read.run import Run
from moneq.store.read.series import Node, Series

_CHUNK_BYTES = 2**18  # The least that OTF2 allows. It clears two for each location.
_MOST_WARNINGS = 50  # They must fit in the anchor file, which is one chunk.

_Reading = tuple[int, int, tuple[float, ...]]  # When, which metric, and its members' values.


class Archive:
    def __init__(self, path: str, run: Run, trace: Trace, summary: dict[str, Any]) -> None:
        folder, name = os.path.split(os.path.splitext(path)[0])
        self._trace = trace
        self._handle = handle = api.Archive_Open(
            *(folder, name, api.FILEMODE_WRITE, _CHUNK_BYTES, _CHUNK_BYTES),
            *(api.SUBSTRATE_POSIX, api.COMPRESSION_NONE),
        )
        self._flushing = api.FlushCallbacks(pre_flush=lambda *_: api.FLUSH, post_flush=None)
        api.Archive_SetFlushCallbacks(handle, self._flushing, None)
        api.Archive_SetSerialCollectiveCallbacks(handle)
        api.Archive_SetCreator(handle, f"{CREATOR} {VERSION}")
        api.Archive_SetDescription(handle, summary["headline"])
        if flags := ["incomplete"] * (not run.complete) + run.missing:
            api.Archive_SetProperty(handle, FLAGS_PROPERTY, ",".join(flags), False)
        for number, warning in enumerate(summary["warnings"][:_MOST_WARNINGS]):
            api.Archive_SetProperty(handle, f"{WARNING_PROPERTY}{number}", warning, False)
        api.Archive_OpenEvtFiles(handle)
        api.Archive_OpenDefFiles(handle)

        self._definitions = api.Archive_GetGlobalDefWriter(handle)
        self._ids: dict[str, Iterator[int]] = defaultdict(count)
        self._strings: dict[str, int] = {}
        self._classes: dict[tuple[Any, ...], int] = {}
        start_s = run.start_unix_s + trace.origin_s
        date = round(start_s * 1e9) if start_s >= 0 else api.UNDEFINED_TIMESTAMP
        self._write("ClockProperties", 10**9, 0, trace.length_ns, date)
        self._string("")
        self._root = self._define(
            "SystemTreeNode", summary["headline"], "machine", api.UNDEFINED_SYSTEM_TREE_NODE
        )
        self._write("SystemTreeNodeDomain", self._root, api.SYSTEM_TREE_DOMAIN_MACHINE)
        for name, calls, energy_j in run.regions[["name", "calls", "energy_j"]].tolist():
            about = f"calls: {calls}, joules: {energy_j}" + " (estimated)" * run.estimated
            role = api.REGION_ROLE_CODE, api.PARADIGM_USER, api.REGION_FLAG_NONE
            self._define("Region", name, name, about, *role, "", 0, 0)

    def add(self, node: Node) -> None:
        place = self._define("SystemTreeNode", node.name, "node", self._root)
        self._write("SystemTreeNodeDomain", place, api.SYSTEM_TREE_DOMAIN_SHARED_MEMORY)
        for rank, tracks in groupby(self._trace.tracks(node.number), lambda track: track.rank):
            group = self._group(f"MPI Rank {rank}", place)
            for track in tracks:
                self._add_track(track, group)
        # Even a lost node has this location, since readers refuse an archive with none.
        self._add_sensors(node, self._group(f"sensors of {node.name}", place), place)

    def close(self) -> None:
        api.Archive_CloseEvtFiles(self._handle)
        api.Archive_CloseDefFiles(self._handle)
        api.Archive_Close(self._handle)

    def _add_track(self, track: Track, group: int) -> None:
        kind, events = api.LOCATION_TYPE_CPU_THREAD, 2 * len(track.calls)
        with self._writer(self._define("Location", track.name, kind, events, group)) as writer:
            for time_ns, is_start, region in track.edges():
                record = api.EvtWriter_Enter if is_start else api.EvtWriter_Leave
                record(writer, None, time_ns, region)

    def _add_sensors(self, node: Node, group: int, place: int) -> None:
        found = [(series, *_members(series)) for series in node.series]
        events = sum(len(rows) for _, rows, _ in found)
        location = self._define("Location", "sensors", api.LOCATION_TYPE_METRIC, events, group)
        readings: list[Iterator[_Reading]] = []
        for series, rows, members in found:
            scope = location, api.SCOPE_SYSTEM_TREE_NODE, place
            metric = self._define("MetricInstance", self._class_of(series, *members), *scope)
            times_ns = map(int, self._trace.ns(series.timeline.time_s[rows]))
            readings.append(zip(times_ns, repeat(metric), zip(*members.values(), strict=True)))
        with self._writer(location) as writer:
            for time_ns, metric, values in merge(*readings):
                cells = [api.MetricValue(floating_point=value) for value in values]
                types = [api.TYPE_DOUBLE] * len(cells)
                api.EvtWriter_Metric(writer, None, time_ns, metric, types, cells)

    def _class_of(self, series: Series, *units: str) -> int:
        facts = {key: series.sensor[key] for key in ("kind", "device", "part_of", "limits")}
        about = json.dumps({"counted": series.counted, "estimated": series.estimated} | facts)
        key = series.name, about, *units
        if key not in self._classes:
            members = []
            for unit in units:
                name = series.name + " (W)" * (unit != units[0])
                mode = api.METRIC_ACCUMULATED_START if unit == "J" else api.METRIC_ABSOLUTE_LAST
                form = api.METRIC_TYPE_OTHER, mode, api.TYPE_DOUBLE, api.BASE_DECIMAL, 0
                members.append(self._define("MetricMember", name, about, *form, unit))
            self._classes[key] = self._define(
                "MetricClass", members, api.METRIC_ASYNCHRONOUS, api.RECORDER_KIND_ABSTRACT
            )
        return self._classes[key]

    def _group(self, name: str, place: int) -> int:
        kind = api.LOCATION_GROUP_TYPE_PROCESS
        return self._define("LocationGroup", name, kind, place, api.UNDEFINED_LOCATION_GROUP)

    @contextmanager
    def _writer(self, location: int) -> Iterator[Any]:
        writer = api.Archive_GetEvtWriter(self._handle, location)
        yield writer
        api.Archive_CloseEvtWriter(self._handle, writer)
        # Readers warn of a location that has no file of its own definitions.
        api.Archive_CloseDefWriter(self._handle, api.Archive_GetDefWriter(self._handle, location))

    def _define(self, record: str, *fields: Any) -> int:
        number = next(self._ids["MetricClass" if record == "MetricInstance" else record])
        self._write(record, number, *(self._string(f) if isinstance(f, str) else f for f in fields))
        return number

    def _string(self, text: str) -> int:
        if text not in self._strings:
            self._strings[text] = len(self._strings)
            self._write("String", self._strings[text], text.replace("\0", "\\x00"))
        return self._strings[text]

    def _write(self, record: str, *fields: Any) -> None:
        getattr(api, f"GlobalDefWriter_Write{record}")(self._definitions, *fields)


def _members(series: Series) -> tuple[Any, dict[str, Any]]:
    """The rows that have a value, and by unit what each holds. Watts come with their joules."""
    line = series.timeline
    rows, joules = series.joules_so_far()
    if not len(rows):
        rows = np.flatnonzero(~np.isnan(line.value))
        return rows, {line.unit: line.value[rows]}
    if line.unit == "J":
        return rows, {"J": joules}
    watts = line.value[rows]
    watts[0] = watts[1] if np.isnan(watts[0]) else watts[0]  # The start of a merged row.
    return rows, {"J": joules, "W": watts}
