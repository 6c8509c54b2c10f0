"""Writes the nodes' bundles to a run's file, and publishes it."""

import json
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from moneq.accounting.uncertainty import RegionError
from moneq.common import files, private_files
from moneq.common.diagnostics import Diagnostic, Severity, messages
from moneq.common.errors import Error
from moneq.common.protocol import Bytes
from moneq.store import schema, staging
from moneq.store.bundle import DAMAGED, TABLES, Bundle, sensors_by_stream
from moneq.store.publish import Conflict, publish
from moneq.store.read.run import Run
from moneq.store.run_info import RunInfo
from moneq.store.summary import brief
from moneq.store.write import run_file
from moneq.store.write.job_totals import JobTotals
from moneq.store.write.run_file import RunFileWriter, TimelineWriter

_MAX_FAILURES = 8
_TOO_SHORT_REMEDY = "Go by the fitted power if the report has one. Otherwise lower MONEQ_INTERVAL"
_ROW_TYPES = {name: np.dtype([(c.name, c.type) for c in own]) for name, own in TABLES.items()}
_TIMELINE_TYPES = [np.dtype(dtype) for dtype in schema.TIMELINE_ARRAYS.values()]


class Published(NamedTuple):
    path: str
    summary: str
    failures: list[str]  # What makes Finalize fail in strict mode.
    is_complete: bool
    is_new: bool  # False if the run already had a file with as much.


class BundleWriter:
    """Takes bundles in the order of their nodes. `diagnostics` are those of the job as a whole."""

    def __init__(
        self, output: str, drafts: str, run: RunInfo, diagnostics: Sequence[Diagnostic] = ()
    ) -> None:
        self._output, self._run, self._diagnostics = output, run, diagnostics
        private_files.make_folder(drafts)
        self._draft = staging.draft_name(drafts)
        self._file = RunFileWriter(self._draft)
        self._totals, self._ranks = JobTotals(_TOO_SHORT_REMEDY), 0
        self._batch = _Batch(first_node=0)
        self._latest_sensors = b""
        self._latest_timelines: list[TimelineWriter] = []

    def add(self, bundle: Bundle) -> None:
        arrays = _little_endian(bundle)
        sensors = self._add_timelines(bundle, arrays[len(TABLES) :])
        regions = self._totals.add_node(bundle.node)
        self._file.add_node(bundle.node.row)
        self._batch.add(arrays[: len(TABLES)], sensors, regions)
        if self._batch.size + self._file.pending_bytes >= run_file.BATCH_BYTES:
            self._add_batch()
            self._file.flush()

    def publish(self) -> Published:
        diagnostics = self._totals.diagnostics(self._diagnostics)
        try:
            self._finish(diagnostics)
            run = Run(self._draft)  # Reading it back shows that it is whole.
            placed = publish(self._draft, self._output, partial(_keep_the_fuller, run))
        except BaseException:
            self.abandon()
            raise
        if not placed.is_new:
            run = Run(placed.path)
            return Published(run.path, brief(run, run.warnings, run.path), [], run.complete, False)
        unseen = [one for one in diagnostics if not one.is_shown]
        failures = messages(one for one in unseen if one.severity == Severity.ERROR)
        summary = brief(run, messages(unseen), placed.path)
        return Published(placed.path, summary, failures[:_MAX_FAILURES], run.complete, True)

    def abandon(self) -> None:
        self._file.abandon()
        files.remove(self._draft)

    def _add_timelines(self, bundle: Bundle, arrays: Sequence[Bytes]) -> list[int]:
        """Adds the node's samples, and returns the file's number for each of its sensors."""
        if bundle.sensors != self._latest_sensors:
            found = map(self._file.timeline, sensors_by_stream(bundle.sensors))
            self._latest_sensors, self._latest_timelines = bundle.sensors, list(found)
        sensors: list[int] = []
        start, count = 0, len(_TIMELINE_TYPES)
        for timeline, rate in zip(self._latest_timelines, bundle.streams, strict=True):
            first_row = timeline.rows
            self._file.add_samples(timeline, arrays[start : start + count])
            stream = schema.StreamRow(
                node=self._totals.nodes,
                timeline=timeline.number,
                first_row=first_row,
                rows=timeline.rows - first_row,
                samples_per_row=rate.samples_per_row,
                interval_s=rate.interval_s,
            )
            self._file.add_stream(stream)
            sensors += timeline.sensor_numbers
            start += count
        return sensors

    def _add_batch(self) -> None:
        tables = self._batch.renumbered()
        self._batch = _Batch(first_node=self._totals.nodes)
        errors = tables.pop("errors")
        self._totals.add_errors(errors["region"], {n: errors[n] for n in RegionError._fields})
        self._ranks += len(tables["rank_nodes"])
        for name, rows in tables.items():
            self._file.add_rows(name, rows)

    def _finish(self, diagnostics: list[Diagnostic]) -> None:
        self._add_batch()
        run, sums = self._run, self._totals.attributes()
        attributes = sums._replace(
            moneq_version=run.version,
            run_id=run.id,
            command=run.command,
            settings=json.dumps(run.settings),
            ranks=max(run.ranks, self._ranks),
            complete=sums.complete and not any(d.means_incomplete for d in self._diagnostics),
        )
        self._file.finish(attributes, self._totals.regions(), self._totals.by_kind_j, diagnostics)


class _Batch:
    """Rows as several nodes have packed them. They get the file's numbers all at once."""

    def __init__(self, first_node: int) -> None:
        self._first_node, self.size = first_node, 0
        self._tables: list[Sequence[Bytes]] = []
        # For each node, the file's number for each of its own.
        self._numbers: dict[str, list[list[int]]] = {"sensor": [], "region": []}

    def add(self, tables: Sequence[Bytes], sensors: list[int], regions: list[int]) -> None:
        self._tables.append(tables)
        self._numbers["sensor"].append(sensors)
        self._numbers["region"].append(regions)
        self.size += sum(map(len, tables))

    def renumbered(self) -> dict[str, NDArray[np.void]]:
        lookups = {
            column: (
                np.array([number for own in by_node for number in own], int),
                np.array(list(map(len, by_node)), int),
            )
            for column, by_node in self._numbers.items()
        }
        tables = {}
        for position, (name, dtype) in enumerate(_ROW_TYPES.items()):
            blocks = [own[position] for own in self._tables]
            rows = tables[name] = np.frombuffer(bytearray().join(blocks), dtype)
            counts = np.array(list(map(len, blocks)), int) // dtype.itemsize
            nodes = np.repeat(np.arange(len(blocks)), counts)
            for column in dtype.names or ():
                if column == "node":
                    rows[column] = self._first_node + nodes
                elif column in lookups:
                    rows[column] = self._translate(rows[column], nodes, *lookups[column])
        return tables

    def _translate(
        self, own: NDArray[Any], nodes: NDArray[Any], numbers: NDArray[Any], counts: NDArray[Any]
    ) -> Any:
        if len(wrong := nodes[(own < 0) | (own >= counts[nodes])]):
            raise Error(f"on node {self._first_node + wrong[0]}, {DAMAGED}")
        return numbers[(np.cumsum(counts) - counts)[nodes] + own]


def _little_endian(bundle: Bundle) -> Sequence[Bytes]:
    if not bundle.is_big_endian:
        return bundle.arrays
    types = [*_ROW_TYPES.values(), *_TIMELINE_TYPES * len(bundle.streams)]
    pairs = zip(bundle.arrays, types, strict=True)
    return [np.frombuffer(array, dtype).byteswap().tobytes() for array, dtype in pairs]


class _Coverage(NamedTuple):
    """How much a file has of one node. A fuller one compares as greater."""

    duration_s: float = -1.0
    is_complete: bool = False
    rows: int = 0


def _keep_the_fuller(draft: Run, path: str) -> Conflict:
    """Replaces only a file of the same run that has no more of any node, since merges may race."""
    try:
        earlier = Run(path)
        if earlier.run_id != draft.run_id:
            return Conflict.TAKE_NEXT_NAME
        old, new = _coverage(earlier), _coverage(draft)
    except Error:
        return Conflict.TAKE_NEXT_NAME
    if all(old.get(rank, _Coverage()) >= own for rank, own in new.items()):
        return Conflict.DROP_DRAFT
    if all(new.get(rank, _Coverage()) >= own for rank, own in old.items()):
        return Conflict.REPLACE_IT
    return Conflict.TAKE_NEXT_NAME


def _coverage(run: Run) -> dict[int, _Coverage]:
    """Returns that of each node by its lowest rank, as two files may number their nodes apart."""
    rows = np.bincount(run.streams["node"], run.streams["rows"], len(run.nodes))
    lowest = {node: rank for rank, node in sorted(run.rank_nodes.tolist(), reverse=True)}
    nodes = run.nodes[["duration_s", "complete"]].tolist()
    return {
        lowest[number]: _Coverage(duration_s, is_complete, int(rows[number]))
        for number, (duration_s, is_complete) in enumerate(nodes)
        if number in lowest and duration_s >= 0
    }
