"""Fills an imported file, node by node, from a log and from the run that it goes into."""

import json
import math
import secrets
from collections import Counter
from collections.abc import Callable, Iterable

import numpy as np

from moneq._version import VERSION
from moneq.accounting.job_totals import Warnings
from moneq.common.errors import ESTIMATED, PARTLY_METERED, TOO_SHORT
from moneq.exchange.importers.build import alignment, node_sensors
from moneq.exchange.importers.build.alignment import Frame
from moneq.exchange.importers.build.attribution import Charger, Rank
from moneq.exchange.importers.build.node_sensors import Importer, Metered
from moneq.exchange.importers.build.region_totals import Ledger
from moneq.exchange.importers.build.sorted_log import Gathered
from moneq.exchange.importers.build.totals import Count, settled
from moneq.settings import Settings
from moneq.store.read.run import Run, Table
from moneq.store.summary import partly_metered
from moneq.store.write.run_file import Draft, table

_SKEW_STEPS = 1.5  # Within a log, streams start and end about an interval apart.


def _by(rows: Table, column: str) -> Callable[[int], Table]:
    rows = rows[np.argsort(rows[column], kind="stable")]
    keys = rows[column].astype(int)
    return lambda key: rows[slice(*keys.searchsorted([key, key + 1]))]


class Composer:
    def __init__(self, draft: Draft, gathered: Gathered, frame: Frame, run: Run | None) -> None:
        self._draft, self._gathered, self._frame, self._run = draft, gathered, frame, run

        def recorded(name: str) -> Table:
            return getattr(run, name) if run else table(name, 0)

        self._sensors = recorded("sensors")
        self._sums = _by(recorded("node_sensors"), "node")
        self._charges = _by(recorded("sensor_regions"), "node")
        self._counts = _by(recorded("counter_regions"), "node")
        self._ranks = _by(frame.rank_nodes, "node")
        self._calls = _by(recorded("calls"), "rank")
        self._clocks = _by(recorded("rank_regions"), "rank")
        self._importer = Importer(gathered, draft, set(self._sensors["backend"]))
        self._ledger, self._doubts = Ledger(gathered.log, run), Warnings()
        self._by_kind_j: Counter[str] = Counter(run.by_kind_j if run else {})
        self._missing = set() if run else set(gathered.log.missing)
        self._metered_nodes, self._longest_s = 0, frame.nodes["duration_s"].max()

    def write(self, command: str, track: Callable[[range], Iterable[int]]) -> None:
        frame, draft, run, nodes = self._frame, self._draft, self._run, self._frame.nodes
        for number in track(range(len(nodes))):
            self._add_node(number)
        has_energy = ~np.isnan(nodes["energy_j"])
        energy_j, untagged_j = (
            nodes[column][has_energy].sum() if has_energy.any() else math.nan
            for column in ("energy_j", "untagged_j")
        )
        kinds, warnings = settled(dict(self._by_kind_j), energy_j), self._warnings()
        draft.add("nodes", nodes)
        draft.add("rank_nodes", frame.rank_nodes)
        draft.add("regions", self._ledger.regions())
        draft.add("kinds", table("kinds", len(kinds), kind=[*kinds], energy_j=[*kinds.values()]))
        draft.add("warnings", table("warnings", len(warnings), text=warnings))
        draft.finish(
            {
                "moneq_version": VERSION,
                "run_id": secrets.token_hex(6),
                "command": run.command if run else command,
                "settings": json.dumps(run.settings if run else Settings()._asdict()),
                "ranks": run.ranks if run else len(frame.rank_nodes),
                "complete": run.complete if run else self._gathered.log.is_complete,
                "estimated": nodes["estimated"].any(),
                "missing": ",".join(sorted(self._missing)),
                "start_unix_s": frame.start_unix_s,
                "duration_s": run.duration_s if run else self._longest_s,
                "energy_j": energy_j,
                "untagged_j": untagged_j,
            }
        )

    def _add_node(self, number: int) -> None:
        node, sums = self._frame.nodes[number], self._sums(number)
        ranks = self._ranks(number)["rank"].tolist()
        # The log's calls change who shares the node, and which region is a rank's latest.
        has_new_calls = any(rank in self._frame.ranks for rank in ranks)
        metered = Metered(number, node, self._charger(number, ranks, has_new_calls))
        self._import_streams(metered, sums)
        recorded = list(node_sensors.recorded(self._run, sums)) if self._run else []
        if self._run and has_new_calls:
            node_sensors.charge_again(metered, self._run, recorded)

        before = [r for r in recorded if r.number in sums["sensor"][sums["counted"]]]
        count = Count(recorded, before, node["estimated"], metered.readings, node["duration_s"])
        counted = [reading.number for reading in count.counted]
        sums = np.concatenate([sums, *metered.sums])
        sums["counted"] = np.isin(sums["sensor"], counted)
        self._draft.add("node_sensors", sums)
        tagged_j = self._add_charges(
            metered, counted, self._charges(number)[: 0 if has_new_calls else None]
        )
        self._draft.add("counter_regions", self._counts(number))
        node["energy_j"], node["estimated"] = count.energy_j, count.is_estimated
        node["untagged_j"] = np.maximum(count.energy_j - tagged_j, 0)

        self._by_kind_j.update(count.by_kind_j)
        self._missing |= count.missing(set(self._run.missing if self._run else ()))
        self._metered_nodes += count.is_metered
        self._doubts.add(list(count.doubts(0 if self._run else _SKEW_STEPS)), node["name"])
        if not self._run:
            self._doubts.add(list(self._shortfall(metered, count)), node["name"])

    def _shortfall(self, metered: Metered, count: Count) -> Iterable[str]:
        """With no run, a node lasts as long as its samples do, so no sensor would lack time."""
        if not count.counted:
            yield "the log gives no energy: that takes two good readings of power or energy."
        elif self._longest_s - metered.duration_s > 2 * _SKEW_STEPS * count.counted[0].interval_s:
            yield (
                f"the log has samples for only {metered.duration_s:.6g} s, against "
                f"{self._longest_s:.6g} s on another node, and the total lacks the rest."
            )

    def _charger(self, number: int, ranks: list[int], has_new_calls: bool) -> Charger:
        """Also writes the calls and clocks of the node's ranks."""
        node = self._frame.nodes[number]
        start_s, end_s = node["start_s"], node["start_s"] + node["duration_s"]
        tagging = []
        for rank in ranks:
            new = [self._gathered.calls(own) for own in self._frame.ranks.get(rank, ())]
            calls = np.concatenate(
                [self._calls(rank), *(self._placed(c, rank, number) for c in new)]
            )
            self._draft.add("calls", calls)
            if len(calls) or len(self._clocks(rank)):
                tagging.append(Rank(rank, calls, self._clocks(rank)))
        is_needed = has_new_calls or number in self._frame.streams
        charger = Charger(tagging * is_needed, start_s, end_s)
        if has_new_calls:
            node["tagging_ranks"] = len(tagging)
            self._draft.add("rank_regions", clocks := charger.rank_regions())
            self._ledger.add_clocks(clocks[np.isin(clocks["region"], self._ledger.numbers)])
            return charger
        for rank in ranks:
            self._draft.add("rank_regions", self._clocks(rank))
        if is_needed and node["tagging_ranks"] > len(tagging):
            text = "processes that tagged as one rank share that rank's part of the log's energy."
            self._doubts.add([text], node["name"])
        return charger

    def _placed(self, calls: Table, rank: int, number: int) -> Table:
        """The log's, with the file's numbers and times."""
        node, shift_s = self._frame.nodes[number], self._frame.shifts_s[number]
        calls["rank"], calls["region"] = rank, self._ledger.numbers[calls["region"]]
        calls = calls[calls["region"] >= 0]
        start_s, end_s = node["start_s"], node["start_s"] + node["duration_s"]
        early_s, late_s = calls["start_s"] + shift_s, calls["end_s"] + shift_s
        calls["start_s"], calls["end_s"] = early_s.clip(start_s, end_s), late_s.clip(start_s, end_s)
        if not self._run:
            return calls
        if (early_s < start_s).any() or (late_s > end_s).any():
            text = "the log has calls outside the run, and only their time within it is charged."
            self._doubts.add([text], node["name"])
        return np.compress((late_s >= start_s) & (early_s <= end_s), calls)

    def _import_streams(self, metered: Metered, recorded: Table) -> None:
        gathered, streams = self._gathered, self._frame.streams.get(metered.number, [])
        sensors = [
            tuple(gathered.log.streams[stream].sensors[c] for c in gathered.columns(stream))
            for stream in streams
        ]
        sensors = alignment.renamed(sensors, self._sensors[recorded["sensor"]])
        for stream, own in zip(streams, sensors, strict=True):
            self._importer.add(metered, stream, own, self._frame.shifts_s[metered.number])
        if len(metered.sums) < len(streams):
            text = "the log has sensors with no sample during the run, which are left out."
            self._doubts.add([text], self._frame.nodes["name"][metered.number])

    def _add_charges(self, metered: Metered, counted: list[int], kept: Table) -> float:
        """`kept` are the run's rows of `sensor_regions`. Returns the joules that are tagged."""
        charger, ledger, node = metered.charger, self._ledger, metered.number
        ledger.keep(kept["region"][np.isin(kept["sensor"], counted)])
        parts, regions = [kept], charger.regions
        if not len(kept) and not metered.charges:
            return 0.0
        for sensor, charge in metered.charges.items():
            energies = {"energy_j": charge.energy, "self_j": charge.own}
            parts.append(
                table(
                    "sensor_regions",
                    len(regions),
                    node=node,
                    sensor=sensor,
                    region=regions,
                    **energies,
                )
            )
            ledger.add_cut(charger.cut_regions)
            if sensor in counted:
                ledger.add_errors(regions, charge, charger.too_short(metered.intervals_s[sensor]))
        self._draft.add("sensor_regions", rows := np.concatenate(parts))

        rows = rows[np.isin(rows["sensor"], counted)]
        regions, places = np.unique(rows["region"], return_inverse=True)
        totals = table("node_regions", len(regions), node=node, region=regions)
        for column in ("energy_j", "self_j"):
            totals[column] = np.bincount(places, rows[column])
        self._draft.add("node_regions", totals)
        ledger.add_energies(totals)
        return float(totals["self_j"].sum())

    def _warnings(self) -> list[str]:
        nodes = self._frame.nodes
        # The first two are said again if they still hold.
        stale = (TOO_SHORT, PARTLY_METERED, *[ESTIMATED] * (not nodes["estimated"].any()))
        earlier = [*(self._run.warnings if self._run else ()), *self._gathered.log.warnings]
        warnings = [text for text in dict.fromkeys(earlier) if not any(s in text for s in stale)]
        warnings += self._doubts.worded(len(nodes))
        warnings += partly_metered(self._metered_nodes, len(nodes))
        return [*warnings, *self._ledger.warnings()]
