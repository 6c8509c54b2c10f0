"""Turns a spool into the node's bundle: its total, its regions and its diagnostics."""

import math
import os
from collections.abc import Iterable, Iterator, Sequence

from moneq import _sampler
from moneq.accounting import attribution, checks
from moneq.accounting.attribution import RegionEnergy
from moneq.accounting.power_fit import StreamSteps
from moneq.accounting.sampling_error import RegionUsage, SamplingErrors, StreamSums
from moneq.agent.discovery.inventory import InventoryNotes
from moneq.agent.reading.readers import probe_name
from moneq.agent.redaction import redact
from moneq.agent.sampling.spool import Spool
from moneq.agent.saving import downsampling
from moneq.backends.probes import JobCpuTime
from moneq.common import typed_json
from moneq.common.diagnostics import Code, Diagnostic
from moneq.store import bundle, schema
from moneq.store.bundle import Bundle, StreamRate
from moneq.store.node_summary import NodeSummary, sensor_row
from moneq.store.run_info import NodeInfo


class BundleBuilder:
    """Reads the spool's sums once, as they are now."""

    def __init__(self, node: NodeInfo, notes: InventoryNotes, spool: Spool) -> None:
        self._node, self._notes, self._spool = node, notes, spool
        self._total = total = spool.total()
        end_ns, timers = spool.reach_ns(total), spool.timers
        self.duration_s = (end_ns - spool.start_ns) / 1e9

        indices = range(timers.rank_count)
        self._ranks = node.ranks + [timers.number(i) for i in indices[len(node.ranks) :]]
        self._by_rank = [timers.times(i, end_ns) for i in indices]
        self._tagging_ranks = sum(map(bool, self._by_rank))
        # The bundle numbers its regions in this order.
        self._by_slot: dict[int, list[_sampler.TimerTotals]] = {}
        for rank in self._by_rank:
            for times in rank:
                self._by_slot.setdefault(times.region, []).append(times)

        # By the sensor's position, and then by the bundle's number for the region.
        self._shares = {
            position: attribution.region_shares(
                [
                    RegionEnergy(*own.stream.region_energy(slot, own.number))
                    for slot in self._by_slot
                ],
                self._tagging_ranks,
                total.stats[position].integral,
            )
            for position, own in enumerate(spool.columns)
            if total.sensors[position].is_energy or total.sensors[position].is_events
        }
        self._energies = list(map(self._counted_energy, range(len(self._by_slot))))
        self._errors = list(self._sampling_errors()) if self._by_slot else []

    def build(self, ending: Sequence[Diagnostic] = (), has_timelines: bool = True) -> bytes:
        """Returns the bundle. `ending` says why it is not that of a whole run, if it is not."""
        spool, origin_ns = self._spool, self._node.clock.origin_ns
        has_gaps = [
            any(stream.sums(column)["gaps"] for column in range(len(plan.sensors)))
            for plan, stream in zip(spool.plans, spool.streams, strict=True)
        ]
        limit = downsampling.node_limit(self._node) if has_timelines else 0
        budget = downsampling.budget(spool, limit, len(self._ranks), has_gaps)
        timelines, rates = [], []
        for stream, stride, is_gapped in zip(spool.streams, budget.strides, has_gaps, strict=True):
            *dense, gaps = stream.export(origin_ns, stride)
            timelines += [*dense, gaps if is_gapped else b""]
            progress = stream.progress()
            rate = StreamRate(progress["samples_per_row"] * stride, progress["interval_ns"] / 1e9)
            rates.append(rate)

        tables = {name: schema.pack(bundle.TABLES[name], rows) for name, rows in self._tables()}
        tables["calls"] = b"".join(
            spool.timers.calls(index, limit, rank, list(self._by_slot), origin_ns)
            for index, (limit, rank) in enumerate(zip(budget.calls, self._ranks, strict=True))
        )
        diagnostics = [*self._diagnostics(ending)]
        if has_timelines and not budget.is_whole:
            diagnostics.append(downsampling.DOWNSAMPLED)
        sensors = [list(map(sensor_row, plan.sensors)) for plan in spool.plans]
        return bundle.encode(
            Bundle(
                self._node.run,
                self._summary([d._replace(text=redact(d.text)) for d in diagnostics]),
                typed_json.dumps(sensors).encode(),
                rates,
                [tables.get(name, b"") for name in bundle.TABLES] + timelines,
            )
        )

    def _counted_energy(self, region: int) -> RegionEnergy:
        shares = [self._shares[position][region] for position in self._total.counted]
        if not shares:
            return RegionEnergy(math.nan, math.nan)
        return RegionEnergy(sum(s.energy_j for s in shares), sum(s.self_j for s in shares))

    def _sampling_errors(self) -> Iterator[SamplingErrors]:
        """Yields those of each stream that has a counted sensor."""
        spool, total, usages = self._spool, self._total, self._usages()
        for plan, stream in zip(spool.plans, spool.streams, strict=True):
            if not (own := [i for i in total.counted if spool.columns[i].stream is stream]):
                continue
            step_s = max(plan.interval_s, plan.refresh_s)
            sums = StreamSums(
                steps=StreamSteps(step_s, plan.refresh_s, plan.resolution_j),
                mean_w=sum(total.stats[i].mean for i in own if total.stats[i].covered_s),
                energies_j={
                    slot: sum(self._shares[i][region].energy_j for i in own)
                    for region, slot in enumerate(usages)
                },
                regions={slot: stream.region_error_sums(slot) for slot in usages},
                regression=stream.regression_sums(),
            )
            yield SamplingErrors(sums, usages, self._tagging_ranks)

    def _usages(self) -> dict[int, RegionUsage]:
        parents: dict[int, int] = {}
        for index in range(len(self._by_rank)):
            parents = self._spool.timers.parents(index) | parents
        children: dict[int, list[int]] = {}
        for child, parent in parents.items():
            children.setdefault(parent, []).append(child)
        return {
            slot: RegionUsage(
                calls=sum(times.calls for times in ranks),
                inside_s=sum(times.inside_ns * 1e-9 for times in ranks),
                self_s=sum(times.self_ns * 1e-9 for times in ranks),
                children=children.get(slot, ()),
            )
            for slot, ranks in self._by_slot.items()
        }

    def _seconds(self, ns: int) -> float:
        """Converts a timer's reading, which goes on after an agent has died as samples do not."""
        return min(ns / 1e9, self.duration_s)

    def _tables(self) -> Iterator[tuple[str, Iterable[Sequence[object]]]]:
        """Yields the name and rows of each table but `calls`. The writer fills in the node."""
        total = self._total
        # Under `moneq run`, several processes may stand for one rank.
        ranks = sorted({*self._ranks, *self._node.guest_ranks})
        yield "rank_nodes", map(schema.RankNodeRow, ranks)
        yield "rank_regions", self._rank_region_rows()
        yield "node_sensors", map(self._sensor_row, range(len(total.stats)))
        energies = enumerate(self._energies if total.counted else ())
        yield "node_regions", (schema.NodeRegionRow(0, i, *energy) for i, energy in energies)
        sensor_rows, counter_rows = [], []
        for position, shares in self._shares.items():
            for region, share in enumerate(shares):
                if not total.sensors[position].is_events:
                    sensor_rows.append(schema.SensorRegionRow(0, position, region, *share))
                elif total.stats[position].covered_s:
                    counter_rows.append(schema.CounterRegionRow(0, position, region, *share))
        yield "sensor_regions", sensor_rows
        yield "counter_regions", counter_rows
        yield "errors", self._error_rows()

    def _rank_region_rows(self) -> Iterator[schema.RankRegionRow]:
        regions = {slot: region for region, slot in enumerate(self._by_slot)}
        for rank, own in zip(self._ranks, self._by_rank, strict=True):
            for times in own:
                yield schema.RankRegionRow(
                    rank=rank,
                    region=regions[times.region],
                    calls=times.calls,
                    time_s=self._seconds(times.inside_ns),
                    self_s=self._seconds(times.self_ns),
                )

    def _error_rows(self) -> Iterator[Sequence[object]]:
        for region, slot in enumerate(self._by_slot if self._errors else ()):
            errors = [stream.error(slot) for stream in self._errors]
            yield region, *map(sum, zip(*errors, strict=True))

    def _sensor_row(self, position: int) -> schema.NodeSensorRow:
        stats = self._total.stats[position]
        progress = self._spool.columns[position].stream.progress()
        return schema.NodeSensorRow(
            sensor=position,
            counted=position in self._total.counted,
            energy_j=stats.integral if stats.sensor.is_energy else math.nan,
            mean=stats.mean,
            peak=stats.peak,
            samples=progress["samples"],
            missed_ticks=progress["missed_ticks"],
            gaps=stats.gaps,
            resets=stats.resets,
            lost_s=stats.lost_s,
        )

    def _region_row(self, slot: int, energy: RegionEnergy) -> schema.RegionRow:
        ranks = self._by_slot[slot]
        return schema.RegionRow(
            name=self._spool.timers.name(slot).decode(errors="backslashreplace"),
            calls=sum(times.calls for times in ranks),
            time_s=self._seconds(max(times.inside_ns for times in ranks)),
            energy_j=energy.energy_j,
            self_j=energy.self_j,
            too_short=any(stream.is_too_short(slot) for stream in self._errors),
            left_open=any(times.left_open for times in ranks),
        )

    def _summary(self, diagnostics: list[Diagnostic]) -> NodeSummary:
        total, clock = self._total, self._node.clock
        tagged_j = sum(energy.self_j for energy in self._energies)
        row = schema.NodeRow(
            name=self._node.name,
            complete=not any(diagnostic.means_incomplete for diagnostic in diagnostics),
            estimated=total.is_estimated,
            tagging_ranks=self._tagging_ranks,
            start_s=(self._spool.start_ns - clock.origin_ns) / 1e9,
            duration_s=self.duration_s,
            energy_j=total.energy_j,
            untagged_j=attribution.untagged_j(total.energy_j, tagged_j),
            cpu_time_s=self._cpu_time_s(),
            clock_offset_s=clock.offset_s,
            clock_error_s=clock.error_s,
            shared=any(diagnostic.code == Code.NODE_SHARED for diagnostic in diagnostics),
        )
        return NodeSummary(
            row,
            regions=list(map(self._region_row, self._by_slot, self._energies)),
            by_kind_j=total.by_kind_j(),
            missing=total.missing(self._notes.unread),
            diagnostics=diagnostics,
            is_metered=total.is_metered,
            origin_unix_s=clock.origin_unix_s,
        )

    def _cpu_time_s(self) -> float:
        for stats in self._total.stats:
            if probe_name(stats.sensor) == JobCpuTime.__name__:
                return stats.integral / stats.sensor.scale * 1e-9
        return math.nan

    def _diagnostics(self, ending: Sequence[Diagnostic]) -> Iterator[Diagnostic]:
        total, spool = self._total, self._spool
        counted = [total.sensors[position] for position in total.counted]
        if total.is_estimated:
            text = f"no power was measured. {counted[0].limits} {self._notes.remedy}"
            yield Diagnostic(Code.ESTIMATED, text)
        yield from self._node.diagnostics
        for text in spool.timers.faults():
            yield Diagnostic(Code.TAG_MISUSE, text, is_shown=True)
        for backend, why in spool.exit_reasons.items():
            yield Diagnostic(Code.BACKEND_LOST, f"{backend}: {why}, so its sensors stopped.")
        yield from checks.gaps(total)
        if self._node.guest_ranks and not any(sensor.spans_hosts for sensor in counted):
            text = "the node card's meter is not in use, so only one of its hosts is measured."
            yield Diagnostic(Code.HOSTS_UNMEASURED, text)
        yield from checks.faulty_sensors(total)
        yield from checks.contradicted_counters(total, checks.SELF_TEST_REMEDY)
        yield from checks.contradicted_whole(total, checks.SELF_TEST_REMEDY)
        yield from checks.extrapolation(total)
        for sensor in counted:
            for text in self._notes.device_warnings.get(sensor.device, ()):
                yield Diagnostic(Code.DEVICE_SHARED, text)
        yield from checks.shared_node(total, spool.agent_cpu_s, os.cpu_count() or 1)
        yield from ending
