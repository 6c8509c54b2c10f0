"""Writes bundles to a run's file, one node at a time."""

import json
import math
import os
from contextlib import suppress
from typing import NamedTuple

import h5py
import numpy as np

from moneq import _output
from moneq._bundle import Bundle, Document
from moneq.store import schema, wording
from moneq.store.datasets import Table, to_utf8
from moneq.store.run import Run
from moneq.store.sink import Sink
from moneq.store.tally import Region, Tally, add_known
from moneq.store.timelines import Timelines

# The layout of moneq_call, in native/clocks.h.
_CALL = np.dtype([("start_ns", "i8"), ("end_ns", "i8"), ("region", "u4"), ("thread", "u4")])
_MOST_FAILURES = 8
_LOST_NODE = {
    **{column.name: math.nan for column in schema.TABLES["nodes"]},
    "complete": False,
    "estimated": False,
    "tagging_ranks": 0,
}


class Published(NamedTuple):
    path: str
    summary: str
    failures: list[str]
    is_complete: bool


class Writer:
    """Bundles must come in the order of their nodes."""

    def __init__(self, output: str, run: Document) -> None:
        self._output, self._run = output, run
        self._temporary = _output.temporary_name(output, run["id"])
        self._sink = Sink(self._temporary, "w+")
        # Version 1.8 has checksums for its own records, and every cluster can read it.
        self._file = h5py.File(self._sink, "w", libver=("v108", "v108"))
        self._tables = {name: Table(self._file, name) for name in schema.TABLES}
        self._timelines = Timelines(self._file, self._tables["sensors"])
        self._tally = Tally(
            shortcoming=run.get("shortcoming", ""), complete="shortcoming" not in run
        )

    def add(self, bundle: Bundle) -> None:
        self._sink.check()
        node, tally = bundle.document, self._tally
        number, name = tally.nodes, node["name"]
        tally.nodes += 1
        # Under `moneq run`, several processes may stand for one rank.
        for rank in sorted({*node["ranks"], *node.get("guest_ranks", [])}):
            tally.ranks += 1
            self._tables["rank_nodes"].add(rank=rank, node=number)
        if "lost" in node:
            tally.complete = False
            tally.losses.add([node["lost"]], name)
            self._tables["nodes"].add(**_LOST_NODE | {"name": name})
            return

        regions = [tally.region(region) for region in node["region_names"]]
        counted = self._add_streams(number, bundle, regions)
        self._add_ranks(bundle, regions)
        self._add_total(number, node, counted, regions)
        tally.shown.add(node["shown"], name)
        for text in node["unshown"]:
            (tally.shown if text in tally.shown else tally.doubts).add([text], name)
        tally.losses.add(node["losses"], name)
        estimate = [f"no power was measured. {node['estimate']}"] if node["estimate"] else []
        tally.doubts.add(estimate + node["warnings"], name)

    def publish(self) -> Published:
        tally = self._tally
        try:
            self._finish()
            run = Run(self._temporary)  # Reading it back shows that it is whole.
            path = _output.move_to_free_name(self._temporary, self._output)
        except BaseException:
            self.abandon()
            raise
        summary = wording.brief(run, tally.news(), path)
        failures = tally.losses.worded(tally.nodes)[:_MOST_FAILURES]
        return Published(path, summary, failures, tally.complete)

    def abandon(self) -> None:
        with suppress(Exception):
            self._file.close()
        with suppress(OSError), self._sink:
            os.unlink(self._temporary)

    def _add_streams(self, number: int, bundle: Bundle, regions: list[Region]) -> list[Document]:
        """Returns the sensors that make up the node's total."""
        node, counted = bundle.document, []
        for stream, rows in zip(node["streams"], bundle.arrays, strict=False):
            placed = self._timelines.add(
                stream["sensors"], rows, node["byte_order"], node["clock"]["origin_ns"]
            )
            self._tables["streams"].add(
                **stream, **placed._asdict(), node=number, interval_s=stream["interval_ns"] / 1e9
            )
            for sensor, facts in enumerate(stream["sensors"], placed.first_sensor):
                self._tables["node_sensors"].add(
                    **stream,
                    **facts,
                    node=number,
                    sensor=sensor,
                    energy_j=facts["integral"] if "charges" in facts else math.nan,
                )
                charges = facts.get("charges", ())
                for region, (energy_j, self_j) in zip(regions, charges, strict=False):
                    self._tables["sensor_regions"].add(
                        node=number,
                        sensor=sensor,
                        region=region.number,
                        energy_j=energy_j,
                        self_j=self_j,
                    )
            counted += [facts for facts in stream["sensors"] if facts["counted"]]
        return counted

    def _add_ranks(self, bundle: Bundle, regions: list[Region]) -> None:
        node = bundle.document
        by_slot = dict(zip(node["region_slots"], regions, strict=True))
        numbers = np.zeros(max(by_slot, default=0) + 1, "i4")
        numbers[list(by_slot)] = [region.number for region in regions]
        logs = bundle.arrays[len(node["streams"]) :]
        for rank, times, log in zip(node["ranks"], node["rank_times"], logs, strict=True):
            for slot, calls, inside_ns, self_ns, left_open in times:
                region, time_s = by_slot[slot], inside_ns / 1e9
                region.calls += calls
                region.time_s = max(region.time_s, time_s)
                region.left_open |= left_open
                self._tables["rank_regions"].add(
                    rank=rank,
                    region=region.number,
                    calls=calls,
                    time_s=time_s,
                    self_s=self_ns / 1e9,
                )
            if len(log):
                rows = np.frombuffer(log, _CALL.newbyteorder(node["byte_order"]))
                self._tables["calls"].add_columns(
                    len(rows),
                    rank=rank,
                    region=numbers[rows["region"]],
                    thread=rows["thread"],
                    start_s=(rows["start_ns"] - node["clock"]["origin_ns"]) * 1e-9,
                    end_s=(rows["end_ns"] - node["clock"]["origin_ns"]) * 1e-9,
                )
        for slot in node["short_slots"]:
            by_slot[slot].too_short = True

    def _add_total(
        self, number: int, node: Document, counted: list[Document], regions: list[Region]
    ) -> None:
        tally, clock = self._tally, node["clock"]
        total_j = untagged_j = sum(facts["integral"] for facts in counted) if counted else math.nan
        for index, region in enumerate(regions if counted else ()):
            energy_j, self_j = map(sum, zip(*(s["charges"][index] for s in counted), strict=True))
            region.energy_j = add_known(region.energy_j, energy_j)
            region.self_j = add_known(region.self_j, self_j)
            untagged_j = max(untagged_j - self_j, 0.0)
            self._tables["node_regions"].add(
                node=number, region=region.number, energy_j=energy_j, self_j=self_j
            )
        for kind, energy_j in node["by_kind_j"].items():
            tally.by_kind_j[kind] = tally.by_kind_j.get(kind, 0.0) + energy_j
        tally.metered_nodes += any(facts["kind"] == "node" for facts in counted)

        duration_s = (node["end_ns"] - node["start_ns"]) / 1e9
        self._tables["nodes"].add(
            **node,
            estimated=bool(node["estimate"]),
            start_s=(node["start_ns"] - clock["origin_ns"]) / 1e9,
            duration_s=duration_s,
            energy_j=total_j,
            untagged_j=untagged_j,
            clock_offset_s=clock["offset_s"],
            clock_error_s=clock["error_s"],
        )
        tally.energy_j = add_known(tally.energy_j, total_j)
        tally.untagged_j = add_known(tally.untagged_j, untagged_j)
        tally.duration_s = max(tally.duration_s, duration_s)
        tally.start_unix_s = clock["origin_unix_s"]
        tally.complete &= node["complete"]
        tally.estimated |= bool(node["estimate"])
        tally.missing.update(node["missing"])

    def _finish(self) -> None:
        tally, run = self._tally, self._run
        for text in tally.shown.worded(tally.nodes) + tally.news():
            self._tables["warnings"].add(text=text)
        for kind, energy_j in tally.by_kind_j.items():
            self._tables["kinds"].add(kind=kind, energy_j=energy_j)
        for region in tally.regions.values():
            self._tables["regions"].add(**vars(region))
        for table in self._tables.values():
            table.close()
        self._timelines.close()
        self._file.attrs.update(
            format=schema.FORMAT,
            format_version=schema.FORMAT_VERSION,
            moneq_version=run["version"],
            run_id=run["id"],
            command=to_utf8(run["command"]).decode(),
            settings=json.dumps(run["settings"]),
            ranks=max(run["ranks"], tally.ranks),
            complete=tally.complete,
            estimated=tally.estimated,
            missing=",".join(sorted(tally.missing)),
            start_unix_s=tally.start_unix_s,
            duration_s=tally.duration_s,
            energy_j=tally.energy_j,
            untagged_j=tally.untagged_j,
        )
        self._file.close()
        self._sink.finish()
