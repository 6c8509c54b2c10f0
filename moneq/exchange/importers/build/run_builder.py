"""Fills an imported file, node by node, from a log and from the run that it goes into."""

import itertools
import json
import secrets
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from moneq._version import VERSION
from moneq.accounting.attribution import untagged_j
from moneq.common.diagnostics import Code, Diagnostic
from moneq.exchange.importers.build.accumulator import Readings
from moneq.exchange.importers.build.alignment import Alignment, with_recorded_gpu_names
from moneq.exchange.importers.build.attribution import Attributor, RankCalls
from moneq.exchange.importers.build.node_sensors import NodeSensors, recorded_sensors
from moneq.exchange.importers.build.regions import Regions
from moneq.exchange.importers.build.sorted_log import SortedLog
from moneq.exchange.importers.build.totals import CombinedTotal, scaled_kinds
from moneq.settings import Settings
from moneq.store.node_summary import NodeSummary
from moneq.store.read import format_1
from moneq.store.read.arrays import Table, table
from moneq.store.read.run import Run, sensors_of
from moneq.store.read.series import by_node
from moneq.store.schema import NodeRow
from moneq.store.write.job_totals import JobTotals
from moneq.store.write.run_file import BATCH_BYTES, RunFileWriter

_SKEW_INTERVALS = 1.5  # Within a log, streams start and end about an interval apart.


def _grouped(rows: Table, column: str) -> Callable[[int], Table]:
    """Returns a function that gives the rows with one value in `column`."""
    rows = rows[np.argsort(rows[column], kind="stable")]
    keys = rows[column].astype(int)
    return lambda key: rows[slice(*keys.searchsorted([key, key + 1]))]


class RunBuilder:
    def __init__(
        self, file: RunFileWriter, log: SortedLog, alignment: Alignment, run: Run | None
    ) -> None:
        self._file, self._log, self._alignment, self._run = file, log, alignment, run

        def recorded(name: str) -> Table:
            return getattr(run, name) if run else table(name, 0)

        self._sums = _grouped(recorded("node_sensors"), "node")
        self._sensor_regions = _grouped(recorded("sensor_regions"), "node")
        self._counter_regions = _grouped(recorded("counter_regions"), "node")
        self._calls = _grouped(recorded("calls"), "rank")
        self._rank_regions = _grouped(recorded("rank_regions"), "rank")
        self._ranks = _grouped(alignment.rank_nodes, "node")
        self._sensors = sensors_of(run) if run else []
        self._timelines = by_node(run) if run else iter(())

        backend, taken = log.log.backend, {sensor.backend for sensor in self._sensors}
        names = itertools.chain([backend], (f"{backend}-{n}" for n in itertools.count(2)))
        self._backend = next(name for name in names if name not in taken)
        self._longest_s = max(node.duration_s for node in alignment.nodes)
        self._totals = JobTotals("Sample more often")
        self._regions = Regions(log.log, run, self._totals)
        if run:
            file.copy_samples(run)
            self._totals.by_kind_j.update(run.by_kind_j)
        self._node_diagnostics: list[Diagnostic] = []  # Of the node that is being added.

    def write(self, command: str, track: Callable[[range], Iterable[int]]) -> None:
        run, log, totals = self._run, self._log.log, self._totals
        for number in track(range(len(self._alignment.nodes))):
            self._add_node(number)
            if self._file.pending_bytes >= BATCH_BYTES:
                self._file.flush()
        self._file.add_rows("rank_nodes", self._alignment.rank_nodes)
        sums = totals.attributes()
        attributes = sums._replace(
            moneq_version=VERSION,
            run_id=secrets.token_hex(6),
            command=run.command if run else command,
            settings=json.dumps(run.settings if run else Settings()._asdict()),
            ranks=run.ranks if run else len(self._alignment.rank_nodes),
            complete=run.complete if run else log.is_complete,
        )
        by_kind_j = scaled_kinds(totals.by_kind_j, sums.energy_j)
        diagnostics = self._diagnostics(sums.estimated)
        self._file.finish(attributes, totals.nodes, self._regions.rows(), by_kind_j, diagnostics)

    def _add_node(self, number: int) -> None:
        node, sums, run = self._alignment.nodes[number], self._sums(number), self._run
        self._node_diagnostics = []
        ranks = self._ranks(number)["rank"].tolist()
        # The log's calls change who shares the node, and which region is a rank's latest.
        has_new_calls = any(rank in self._alignment.ranks for rank in ranks)
        attributor = self._add_calls(number, ranks, has_new_calls)
        sensors = NodeSensors(number, node, attributor)
        self._import_streams(sensors, sums)
        recorded = list(recorded_sensors(self._sensors, sums, node))
        kept = self._sensor_regions(number)
        if has_new_calls:
            node, kept = node._replace(tagging_ranks=len(attributor.ranks)), kept[:0]
        if has_new_calls and recorded:
            timelines = next(own for own in self._timelines if own.number == number).series
            numbers = {one.number for one in recorded}
            sensors.attribute_again(series for series in timelines if series.number in numbers)

        total = CombinedTotal(recorded, sensors.imported, node.duration_s)
        counted = [one.number for one in total.counted]
        sums = np.concatenate([sums, *sensors.sums])
        sums["counted"] = np.isin(sums["sensor"], counted)
        self._file.add_rows("node_sensors", sums)
        self._file.add_rows("counter_regions", self._counter_regions(number))
        tagged_j = self._add_energies(sensors, counted, kept)
        node = node._replace(
            estimated=total.is_estimated,
            energy_j=total.energy_j,
            untagged_j=untagged_j(total.energy_j, tagged_j),
        )

        self._node_diagnostics += total.diagnostics(0 if run else _SKEW_INTERVALS)
        missing = total.missing(run.missing if run else ())
        if not run:
            self._node_diagnostics += self._shortfall(node, total)
            missing += self._log.log.missing
        summary = NodeSummary(
            node,
            [],  # Its regions are in the sums already.
            total.added_by_kind_j,
            missing,
            self._node_diagnostics,
            is_metered=total.is_metered,
            origin_unix_s=self._alignment.start_unix_s,
        )
        self._totals.add_node(summary)

    def _shortfall(self, node: NodeRow, total: CombinedTotal) -> Iterator[Diagnostic]:
        """Reports a node with few samples. With no run it lasts as they do, so none seem lost."""
        if not total.counted:
            text = "the log gives no energy: that takes two good readings of power or energy."
            yield Diagnostic(Code.LOG, text)
            return
        slack_s = 2 * _SKEW_INTERVALS * total.counted[0].stats.interval_s
        if self._longest_s - node.duration_s > slack_s:
            text = (
                f"the log has samples for only {node.duration_s:.6g} s, against "
                f"{self._longest_s:.6g} s on another node, and the total lacks the rest."
            )
            yield Diagnostic(Code.LOG, text, subject="the node's samples")

    def _add_calls(self, number: int, ranks: list[int], has_new_calls: bool) -> Attributor:
        """Writes the calls and times of a node's ranks. Returns what attributes energy to them."""
        node, tagging = self._alignment.nodes[number], []
        for rank in ranks:
            logged = map(self._log.calls, self._alignment.ranks.get(rank, ()))
            new = (self._aligned(calls, rank, number) for calls in logged)
            calls = np.concatenate([self._calls(rank), *new])
            self._file.add_rows("calls", calls)
            if len(calls) or len(self._rank_regions(rank)):
                tagging.append(RankCalls(rank, calls, self._rank_regions(rank)))
        is_needed = has_new_calls or number in self._alignment.streams
        end_s = node.start_s + node.duration_s
        attributor = Attributor(tagging if is_needed else [], node.start_s, end_s)
        if has_new_calls:
            self._file.add_rows("rank_regions", times := attributor.rank_regions())
            of_log = times[np.isin(times["region"], self._regions.numbers)]
            for region, count, time_s in of_log[["region", "calls", "time_s"]].tolist():
                self._regions.add(region, calls=count, time_s=time_s)
            return attributor
        for rank in ranks:
            self._file.add_rows("rank_regions", self._rank_regions(rank))
        if is_needed and node.tagging_ranks > len(tagging):
            text = "processes that tagged as one rank share that rank's part of the log's energy."
            self._node_diagnostics.append(Diagnostic(Code.CALLS_APPROXIMATE, text))
        return attributor

    def _aligned(self, calls: Table, rank: int, number: int) -> Table:
        """Returns a log's calls with the file's numbers and times."""
        node, shift_s = self._alignment.nodes[number], self._alignment.shifts_s[number]
        calls["rank"], calls["region"] = rank, self._regions.numbers[calls["region"]]
        calls = calls[calls["region"] >= 0]
        start_s, end_s = node.start_s, node.start_s + node.duration_s
        early_s, late_s = calls["start_s"] + shift_s, calls["end_s"] + shift_s
        calls["start_s"], calls["end_s"] = early_s.clip(start_s, end_s), late_s.clip(start_s, end_s)
        if not self._run:
            return calls
        if (early_s < start_s).any() or (late_s > end_s).any():
            text = "the log has calls outside the run, and only their time within it is charged."
            self._node_diagnostics.append(Diagnostic(Code.LOG, text))
        return np.compress((late_s >= start_s) & (early_s <= end_s), calls)

    def _import_streams(self, sensors: NodeSensors, recorded: Table) -> None:
        log, streams = self._log, self._alignment.streams.get(sensors.node_number, [])
        logged = [[s._replace(backend=self._backend) for s in log.sensors(own)] for own in streams]
        declared = with_recorded_gpu_names(logged, [self._sensors[n] for n in recorded["sensor"]])
        shift_s = self._alignment.shifts_s[sensors.node_number]
        for stream, own in zip(streams, declared, strict=True):
            pieces = (Readings(p.time_s + shift_s, p.values) for p in log.samples(stream))
            sensors.import_stream(self._file, own, pieces)
        if len(sensors.sums) < len(streams):
            text = "the log has sensors with no sample during the run, which are left out."
            self._node_diagnostics.append(Diagnostic(Code.LOG, text))

    def _add_energies(self, sensors: NodeSensors, counted: list[int], kept: Table) -> float:
        """Writes the regions' joules, with the run's rows in `kept`. Returns those of all."""
        if not len(kept) and not sensors.attributions:
            return 0.0
        node, regions, own = sensors.node_number, self._regions, sensors.attributor.regions
        regions.keep(kept["region"][np.isin(kept["sensor"], counted)])
        parts = [kept]
        for sensor, attribution in sensors.attributions.items():
            rows = table("sensor_regions", len(own), node=node, sensor=sensor, region=own)
            rows["energy_j"], rows["self_j"] = attribution.energy_j, attribution.self_j
            parts.append(rows)
            regions.is_cut[sensors.attributor.cut_regions] = True
            if sensor in counted:
                regions.is_attributed[own] = True
                self._totals.add_errors(own, attribution.errors)
                for region in own[attribution.is_too_short].tolist():
                    regions.add(region, too_short=True)
        self._file.add_rows("sensor_regions", rows := np.concatenate(parts))

        rows = rows[np.isin(rows["sensor"], counted)]
        numbers, places = np.unique(rows["region"], return_inverse=True)
        sums = table("node_regions", len(numbers), node=node, region=numbers)
        for column in ("energy_j", "self_j"):
            sums[column] = np.bincount(places, rows[column])
        self._file.add_rows("node_regions", sums)
        for region, energy_j, self_j in sums[["region", "energy_j", "self_j"]].tolist():
            regions.add(region, energy_j=energy_j, self_j=self_j)
        return float(sums["self_j"].sum())

    def _diagnostics(self, is_estimated: bool) -> Iterable[Diagnostic]:
        log = self._log.log
        outdated = {Code.TOO_SHORT, Code.PARTLY_METERED}  # They are said again if they still hold.
        if not is_estimated:
            outdated.add(Code.ESTIMATED)
        earlier = [*(self._run.warnings if self._run else ()), *log.run_warnings]
        diagnostics = [one for one in map(format_1.diagnostic, earlier) if one.code not in outdated]
        diagnostics += (Diagnostic(Code.LOG, text) for text in log.warnings)
        diagnostics += self._totals.diagnostics(self._regions.diagnostics())
        return {diagnostic.text: diagnostic for diagnostic in diagnostics}.values()
