"""Turns a spool into the node's bundle: its total, its regions and its doubts."""

import math
import os
import sys
from typing import Any

from moneq.accounting import checks
from moneq.accounting.sensor import Sensor
from moneq.accounting.totals import NodeTotal
from moneq.agent.discovery.inventory import Caveats
from moneq.agent.redaction import redact
from moneq.agent.sampling.spool import Spool
from moneq.agent.saving import downsampling, region_errors
from moneq.backends.probes import JobCpuTime
from moneq.common.diagnostics import messages
from moneq.common.errors import ESTIMATED
from moneq.store import schema
from moneq.store.bundle import TABLES, Bundle, Document, as_json, encode

_Row = tuple[Any, ...]
_Charge = tuple[float, float]  # A region's joules or events, and its own.

_DECLARED = ("name", "kind", "unit", "device", "part_of", "limits", "model")
_LACKS_GUESTS = "the node card's meter is not in use, so only one of its hosts is measured."


class Bundler:
    """It reads the sums once, as they are now. `identity` says what run and node they are of."""

    def __init__(self, identity: Document, caveats: Caveats, spool: Spool) -> None:
        self._identity, self._caveats, self._spool = identity, caveats, spool
        self._total = total = spool.total()
        self._counted = [total.stats[position] for position in total.counted]
        end_ns, clocks = spool.reach_ns(total), spool.clocks
        self.duration_s = (end_ns - spool.start_ns) / 1e9

        self._times = [clocks.times(index, end_ns) for index in range(clocks.rank_count)]
        known = identity["ranks"]
        self._ranks = known + [clocks.number(i) for i in range(len(known), len(self._times))]
        self._slots = list(dict.fromkeys(clock[0] for rank in self._times for clock in rank))
        self._sharers = sum(map(bool, self._times))
        self._charges = {
            position: self._shares([stream.charge(s, column) for s in self._slots], meter.integral)
            for position, (_, stream, column) in enumerate(spool.columns)
            if (meter := total.stats[position]).sensor.is_energy or meter.sensor.is_events
        }
        self._errors = region_errors.by_region(
            spool,
            total,
            self._times,
            {
                position: dict(
                    zip(self._slots, (j for j, _ in self._charges[position]), strict=True)
                )
                for position in total.counted
            },
        )

    def bundle(self, notes: dict[str, list[str]], has_timelines: bool = True) -> bytes:
        """`notes` has more `shortcomings`, `losses` or `shown` warnings, none of them harmless."""
        spool, identity = self._spool, self._identity
        has_gaps = [
            any(stream.sums(column)["gaps"] for column in range(len(plan.sources)))
            for plan, stream in zip(spool.plans, spool.streams, strict=True)
        ]
        fit = downsampling.fit(
            spool, downsampling.share(identity) * has_timelines, len(self._ranks), has_gaps
        )
        origin_ns, timelines, streams = identity["clock"]["origin_ns"], [], []
        for stream, stride, is_gapped in zip(spool.streams, fit.strides, has_gaps, strict=True):
            *dense, gaps = stream.export(origin_ns, stride)
            timelines += [*dense, gaps if is_gapped else b""]
            progress = stream.progress()
            streams.append((progress["samples_per_row"] * stride, progress["interval_ns"] / 1e9))

        energies = [self._energy_of(region) for region in range(len(self._slots))]
        tables = {name: schema.pack(name, rows) for name, rows in self._rows(energies).items()}
        tables["calls"] = b"".join(
            spool.clocks.calls(index, most, rank, self._slots, origin_ns)
            for index, (most, rank) in enumerate(zip(fit.calls, self._ranks, strict=True))
        )
        document = self._sums(energies) | self._texts(notes) | {"streams": streams}
        document["warnings"] += [downsampling.THINNED] * (has_timelines and not fit.is_whole)
        sensors = [[_declared(s.sensor.backend, s.sensor) for s in p.sources] for p in spool.plans]
        arrays = [tables[name] for name in TABLES] + timelines
        return encode(Bundle(document, identity["run"], as_json(sensors), arrays))

    def _shares(self, charges: list[_Charge], total_j: float) -> list[_Charge]:
        """As a rank's equal share of the sensor's."""
        # A tag that raced with a sample can leave a sum a hair outside what is possible.
        own = [max(self_j, 0.0) / self._sharers for _, self_j in charges]
        fit = min(total_j / sum(own), 1.0) if sum(own) else 1.0
        return [
            (min(max(energy_j / self._sharers, self_j * fit), total_j), self_j * fit)
            for (energy_j, _), self_j in zip(charges, own, strict=True)
        ]

    def _energy_of(self, region: int) -> _Charge:
        charges = [self._charges[position][region] for position in self._total.counted]
        energy_j, self_j = map(sum, zip(*charges, strict=True)) if charges else (math.nan,) * 2
        return energy_j, self_j

    def _seconds(self, ns: int) -> float:
        """Tags go on after an agent has died, and samples do not."""
        return min(ns / 1e9, self.duration_s)

    def _rows(self, energies: list[_Charge]) -> dict[str, list[_Row]]:
        """In the order of the schema's columns. The writer fills in the node."""
        places = {slot: place for place, slot in enumerate(self._slots)}
        # Under `moneq run`, several processes may stand for one rank.
        ranks = sorted({*self._ranks, *self._identity["guest_ranks"]})
        return {
            "rank_nodes": [(rank, 0) for rank in ranks],
            "node_sensors": [self._sensor_row(i) for i in range(len(self._total.stats))],
            "node_regions": [(0, *row) for row in _numbered(energies) if self._counted],
            "sensor_regions": self._charge_rows(of_events=False),
            "counter_regions": self._charge_rows(of_events=True),
            "errors": [(places[slot], *error[:-1]) for slot, error in self._errors.items()],
            "rank_regions": [
                (rank, places[slot], calls, self._seconds(inside_ns), self._seconds(self_ns))
                for rank, times in zip(self._ranks, self._times, strict=True)
                for slot, calls, inside_ns, self_ns, _ in times
            ],
        }

    def _charge_rows(self, of_events: bool) -> list[_Row]:
        return [
            (0, position, *row)
            for position, charges in self._charges.items()
            if self._total.stats[position].sensor.is_events == of_events
            if not of_events or self._total.stats[position].covered_s
            for row in _numbered(charges)
        ]

    def _sensor_row(self, position: int) -> _Row:
        meter, progress = self._total.stats[position], self._spool.columns[position][1].progress()
        return (
            *(0, position, position in self._total.counted),
            *(meter.integral if meter.sensor.is_energy else math.nan, meter.mean, meter.peak),
            *(progress["samples"], progress["missed_ticks"], meter.gaps, meter.resets),
            meter.lost_s,
        )

    def _regions(self, energies: list[_Charge]) -> list[_Row]:
        by_slot: dict[int, list[_Row]] = {slot: [] for slot in self._slots}
        for rank in self._times:
            for slot, *clock in rank:
                by_slot[slot].append(tuple(clock))
        rows = []
        for (slot, clocks), energy in zip(by_slot.items(), energies, strict=True):
            name = self._spool.clocks.name(slot).decode(errors="backslashreplace")
            calls, inside_ns, _, left_open = zip(*clocks, strict=True)
            is_short = slot in self._errors and self._errors[slot].is_short
            time_s = self._seconds(max(inside_ns))
            rows.append((name, sum(calls), time_s, *energy, is_short, any(left_open)))
        return rows

    def _sums(self, energies: list[_Charge]) -> Document:
        total, clock = self._total, self._identity["clock"]
        energy_j = total.joules(total.counted) if self._counted else math.nan
        return {
            "name": self._identity["name"],
            "byte_order": "<" if sys.byteorder == "little" else ">",
            "estimated": total.is_estimated,
            "is_metered": not total.is_estimated
            and any(m.sensor.kind == "node" for m in self._counted),
            "tagging_ranks": self._sharers,
            "origin_unix_s": clock["origin_unix_s"],
            "start_s": (self._spool.start_ns - clock["origin_ns"]) / 1e9,
            "duration_s": self.duration_s,
            "energy_j": energy_j,
            "untagged_j": max(energy_j - sum(self_j for _, self_j in energies), 0.0),
            "cpu_time_s": _cpu_time_s(total),
            "clock_offset_s": clock["offset_s"],
            "clock_error_s": clock["error_s"],
            "missing": total.missing(self._caveats.unread),
            "by_kind_j": total.by_kind_j(),
            "regions": self._regions(energies),
        }

    def _texts(self, notes: dict[str, list[str]]) -> Document:
        identity, caveats = self._identity, self._caveats
        total, counted = self._total, self._counted
        lacks_guests = identity["guest_ranks"] and not any(m.sensor.spans_hosts for m in counted)
        estimate = counted[:1] if total.is_estimated else []
        sharing = messages(checks.shared_node(total, self._spool.agent_cpu_s, os.cpu_count() or 1))
        texts = {
            "shown": [*identity["shown"], *self._spool.clocks.faults(), *notes.get("shown", ())],
            "unshown": identity["unshown"],
            "losses": [
                *notes.get("losses", ()),
                *(
                    f"{name}: {why}, so its sensors stopped."
                    for name, why in self._spool.fates.items()
                ),
                *messages(checks.gaps(total)),
                *[_LACKS_GUESTS] * bool(lacks_guests),
            ],
            "warnings": [
                *(f"{ESTIMATED} {m.sensor.limits} {caveats.remedy}" for m in estimate),
                *identity["doubts"],
                *messages(
                    [
                        *checks.faulty_sensors(total),
                        *checks.contradicted_counters(total, checks.SELF_TEST_REMEDY),
                        *checks.contradicted_whole(total, checks.SELF_TEST_REMEDY),
                    ]
                ),
                *messages(checks.extrapolation(total)),
                *(text for m in counted for text in caveats.doubts.get(m.sensor.device, ())),
                *sharing,
                *identity["shortcomings"],
                *notes.get("shortcomings", ()),
            ],
        }
        is_complete = not (identity["shortcomings"] or any(notes.values()) or lacks_guests)
        return {key: list(map(redact, own)) for key, own in texts.items()} | {
            "complete": is_complete,
            "shared": bool(sharing),
        }


def _numbered(charges: list[_Charge]) -> list[_Row]:
    return [(region, *charge) for region, charge in enumerate(charges)]


def _declared(backend: str, sensor: Sensor) -> Document:
    return {
        "backend": backend,
        "wraps_at": float(sensor.wraps_at * sensor.scale) if sensor.wraps_at else math.nan,
        "resolution": float(sensor.resolution),
        "refresh_s": float(sensor.refresh_s),
        "includes": ",".join(sensor.includes),
        **{name: getattr(sensor, name) for name in _DECLARED},
    }


def _cpu_time_s(total: NodeTotal) -> float:
    for meter in total.stats:
        if isinstance(meter.sensor.probe, JobCpuTime):
            return meter.integral / meter.sensor.scale * 1e-9
    return math.nan
