"""Takes each sensor of a node through its samples: a log's into the file, and a run's again."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from moneq.accounting.sensor import Sensor
from moneq.exchange.importers.build.accumulator import Account, clipped
from moneq.exchange.importers.build.attribution import Charge, Charger
from moneq.exchange.importers.build.sorted_log import Gathered
from moneq.exchange.importers.build.totals import Reading
from moneq.store.read.run import Run, Table
from moneq.store.read.samples import samples
from moneq.store.write.run_file import Draft, table


class Metered:
    """What a node's sensors gave. `charges` and `intervals_s` are by their numbers in the file."""

    def __init__(self, number: int, node: np.void, charger: Charger) -> None:
        self.number, self.charger = number, charger
        self.start_s, self.duration_s = float(node["start_s"]), float(node["duration_s"])
        self.sums: list[Table] = []
        self.readings: list[Reading] = []
        self.charges: dict[int, Charge] = {}
        self.intervals_s: dict[int, float] = {}


class Importer:
    """Writes a log's streams to the file. Those with the same sensors share a timeline."""

    def __init__(self, gathered: Gathered, draft: Draft, taken: set[str]) -> None:
        self._gathered, self._draft = gathered, draft
        backend = gathered.log.backend
        names = itertools.chain([backend], (f"{backend}-{n}" for n in itertools.count(2)))
        self._backend = next(name for name in names if name not in taken)
        self._timelines: dict[tuple[Sensor, ...], tuple[int, range]] = {}

    def add(self, node: Metered, stream: int, sensors: tuple[Sensor, ...], shift_s: float) -> None:
        pieces = ((time_s + shift_s, values) for time_s, values in self._gathered.samples(stream))
        first = next(pieces)
        steps_s = np.diff(np.unique(first[0]))
        interval_s = float(np.median(steps_s)) if len(steps_s) else math.nan
        end_s = node.start_s + node.duration_s
        inside = clipped(itertools.chain([first], pieces), node.start_s, end_s)
        if not (piece := next(inside, None)):
            return

        timeline, numbers = self._timeline(sensors, interval_s)
        first_row, account = self._draft.timeline_rows[timeline], Account(sensors)
        energies = [column for column, sensor in enumerate(sensors) if sensor.is_energy]
        curves = {
            column: node.charger.curve(interval_s, sensors[column].unit == "W")
            for column in energies * bool(len(node.charger.regions))
        }
        for time_s, values in itertools.chain([piece], inside):
            advance = account.add(time_s, values)
            self._draft.add_samples(timeline, advance.timeline)
            for column, curve in curves.items():
                curve.add(time_s, advance.joules[:, column])
        rows = self._draft.timeline_rows[timeline] - first_row
        place = {"node": node.number, "timeline": timeline, "first_row": first_row, "rows": rows}
        self._draft.add(
            "streams", table("streams", 1, **place, samples_per_row=1, interval_s=interval_s)
        )

        sums = account.sums(node.duration_s)
        sums["node"], sums["sensor"] = node.number, numbers
        node.sums.append(sums)
        for column in energies:
            energy_j, lost_s, *faults = sums[["energy_j", "lost_s", "gaps", "resets"]][
                column
            ].item()
            if math.isnan(energy_j):
                continue
            number, longest_s = numbers[column], account.longest_s[column]
            node.readings.append(
                Reading(number, sensors[column], energy_j, lost_s, interval_s, longest_s, *faults)
            )
            if column in curves:
                node.charges[number] = node.charger.charge(curves[column].finish())
                node.intervals_s[number] = interval_s

    def _timeline(self, sensors: tuple[Sensor, ...], interval_s: float) -> tuple[int, range]:
        if sensors not in self._timelines:
            columns = dict(zip(Sensor._fields, zip(*sensors, strict=True), strict=True))
            rows = table(
                "sensors",
                len(sensors),
                **{
                    k: v
                    for k, v in columns.items()
                    if k in ("name", "kind", "unit", "device", "part_of", "limits")
                },
                backend=self._backend,
            )
            rows["resolution"], rows["refresh_s"] = 0.0, interval_s
            self._timelines[sensors] = self._draft.add_timeline(rows)
        return self._timelines[sensors]


def recorded(run: Run, sums: Table) -> Iterator[Reading]:
    for number, energy_j, lost_s in sums[["sensor", "energy_j", "lost_s"]].tolist():
        if not math.isnan(energy_j):
            name, kind, unit, device, part_of = run.sensors[
                ["name", "kind", "unit", "device", "part_of"]
            ][number].item()
            sensor = Sensor(name, kind, unit, device=device, part_of=part_of)
            yield Reading(number, sensor, energy_j, lost_s)


def charge_again(node: Metered, run: Run, readings: list[Reading]) -> None:
    """From the run's timelines, which are scaled to its sums since thinning moves them a little."""
    energies_j = {reading.number: reading.energy_j for reading in readings}
    streams = run.streams[run.streams["node"] == node.number]
    for stream in samples(run, [node.number]):
        (own,) = streams[streams["timeline"] == run.sensors["timeline"][stream.sensors[0]]]
        for column, number in enumerate(stream.sensors.tolist()):
            is_good = ~np.isnan(stream.value[:, column])
            if number not in energies_j or not is_good.any():
                continue
            time_s, joules = stream.time_s[is_good], stream.value[is_good, column]
            if is_gauge := stream.units[column] == "W":
                # A row of several samples has their mean, and any other has a reading.
                watts = joules[1:] if own["samples_per_row"] > 1 else (joules[1:] + joules[:-1]) / 2
                joules = np.append(0, np.cumsum(watts * np.diff(time_s)))
            if span_j := joules[-1] - joules[0]:
                joules = joules * (energies_j[number] / span_j)
            step_s = own["interval_s"] * own["samples_per_row"]
            node.intervals_s[number] = max(step_s, run.sensors["refresh_s"][number])
            curve = node.charger.curve(node.intervals_s[number], is_gauge)
            for piece in clipped([(time_s, joules[:, None])], -math.inf, math.inf):
                curve.add(piece[0], piece[1][:, 0])
            node.charges[number] = node.charger.charge(curve.finish())
