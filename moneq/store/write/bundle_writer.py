"""Writes bundles to a run's file, one node at a time."""

import json
import math
import sys
from contextlib import suppress
from typing import NamedTuple

import h5py

from moneq.accounting.job_totals import Tally
from moneq.common import private_files
from moneq.common.files import remove
from moneq.store import schema, staging
from moneq.store.bundle import TABLES, Bundle, Document
from moneq.store.read.run import Run
from moneq.store.summary import brief
from moneq.store.write import run_names
from moneq.store.write.datasets import Numbering, PackedRows, Table, table_array, to_attribute
from moneq.store.write.sink import Sink
from moneq.store.write.timelines import Timelines
from moneq.store.write.uncertainty import Errors

_BATCH_BYTES = 2**23
_MOST_FAILURES = 8
_BYTE_ORDER = "<" if sys.byteorder == "little" else ">"
_LOST_NODE = {
    **{column.name: math.nan for column in schema.TABLES["nodes"]},
    "complete": False,
    "estimated": False,
    "shared": False,
    "tagging_ranks": 0,
}


class Published(NamedTuple):
    path: str
    summary: str
    failures: list[str]
    is_complete: bool
    is_new: bool  # False if the run already had a file with as much.


class Writer:
    """Bundles must have been checked, and come in the order of their nodes."""

    def __init__(self, output: str, parts: str, run: Document) -> None:
        self._output, self._run = output, run
        private_files.make_folder(parts)
        self._draft = staging.draft_name(parts)
        self._sink = Sink(self._draft, "x+")
        # Version 1.8 has checksums for its own records, and every cluster can read it.
        file = self._file = h5py.File(self._sink, "w", libver=("v108", "v108"), rdcc_nbytes=0)
        self._packed = {name: PackedRows(name) for name in TABLES}
        self._arrays = {n: table_array(file, n) for n in TABLES if n in schema.TABLES}
        self._errors = Errors()
        self._tables = {n: Table(file, n) for n in schema.TABLES if n not in TABLES}
        self._timelines = Timelines(file, self._tables["sensors"], self._tables["streams"])
        self._tally = Tally(
            shortcoming=run.get("shortcoming", ""), complete="shortcoming" not in run
        )
        self._begin_batch()

    def add(self, bundle: Bundle) -> None:
        node, tally = bundle.document, self._tally
        if "lost" in node:
            sensors, regions = [], []
            tally.add_loss(node["name"], node["lost"])
            ranks = schema.pack("rank_nodes", ((rank, 0) for rank in node["ranks"]))
            arrays = [ranks, *[b""] * (len(self._packed) - 1)]
            bundle = bundle._replace(arrays=arrays)
            node = _LOST_NODE | {"name": node["name"], "byte_order": _BYTE_ORDER}
        else:
            sensors, regions = self._timelines.add(tally.nodes, bundle), tally.add(node)
        tally.ranks += len(bundle.arrays[0]) // schema.row_layout("rank_nodes").size
        self._tables["nodes"].add(node)
        self._numberings["sensor"].add(sensors)
        self._numberings["region"].add(regions)
        for table, rows in zip(self._packed.values(), bundle.arrays, strict=False):
            table.add(rows, node["byte_order"])
        self._batch_bytes += sum(map(len, bundle.arrays)) + len(bundle.sensors)
        if self._batch_bytes >= _BATCH_BYTES:
            self._flush(is_last=False)

    def publish(self) -> Published:
        tally = self._tally
        try:
            self._finish()
            # Reading it back shows that it is whole.
            run, path, is_new = run_names.place(Run(self._draft), self._output)
        except BaseException:
            self.abandon()
            raise
        if not is_new:
            return Published(path, brief(run, run.warnings, path), [], run.complete, False)
        failures = tally.losses.worded(tally.nodes)[:_MOST_FAILURES]
        summary = brief(run, tally.news(), path)
        return Published(path, summary, failures, tally.complete, True)

    def abandon(self) -> None:
        with suppress(Exception):
            self._file.close()
        with suppress(OSError):
            self._sink.close()
        remove(self._draft)

    def _begin_batch(self) -> None:
        self._first_node, self._batch_bytes = self._tally.nodes, 0
        self._numberings = {"sensor": Numbering(), "region": Numbering()}

    def _flush(self, is_last: bool) -> None:
        rows = {n: t.take(self._first_node, self._numberings) for n, t in self._packed.items()}
        self._errors.add(rows["errors"])
        for name, array in self._arrays.items():
            array.write([rows[name].view("u1").data], is_last)
        self._timelines.flush(is_last)
        self._begin_batch()
        self._sink.write_back()

    def _finish(self) -> None:
        tally, run = self._tally, self._run
        self._flush(is_last=True)
        for text in tally.shown.worded(tally.nodes) + tally.news():
            self._tables["warnings"].add({"text": text})
        for kind, energy_j in tally.by_kind_j.items():
            self._tables["kinds"].add({"kind": kind, "energy_j": energy_j})
        for region in tally.regions.values():
            self._tables["regions"].add(vars(region) | self._errors.columns(region))
        for table in self._tables.values():
            table.close()
        self._file.attrs.update(
            format=schema.FORMAT,
            format_version=schema.FORMAT_VERSION,
            moneq_version=to_attribute(run["version"]),
            run_id=to_attribute(run["id"]),
            command=to_attribute(run["command"]),
            settings=json.dumps(run["settings"]),
            ranks=max(run["ranks"], tally.ranks),
            complete=tally.complete,
            estimated=tally.estimated,
            missing=to_attribute(",".join(sorted(tally.missing))),
            start_unix_s=tally.start_unix_s,
            duration_s=tally.duration_s,
            energy_j=tally.energy_j,
            untagged_j=tally.untagged_j,
        )
        self._file.close()
        self._sink.finish()
