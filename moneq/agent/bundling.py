"""Turns a finished recording into the node's bundle: its total, its regions and its doubts."""

import math
import sys
from typing import NamedTuple

from moneq import _bundle, _sampler
from moneq._bundle import Document
from moneq.agent import totals
from moneq.agent.recording import Plan, Recording
from moneq.agent.survey import Source, Survey

_RegionTime = tuple[int, int, int, int, bool]  # As Clocks.times gives them.

# With fewer samples than this in a call, most of its energy is interpolated.
_SAMPLES_PER_CALL = 2
# How long a counter must have stood still before that is suspect.
_STILL_S = 2.0


class _Sampled(NamedTuple):
    source: Source
    facts: Document


def make_bundle(identity: Document, survey: Survey, recording: Recording) -> bytes:
    """`identity` is what the rank said of the run and of this node."""
    clocks = recording.clocks
    times = [clocks.times(rank, recording.end_ns) for rank in range(clocks.rank_count)]
    slots = list(dict.fromkeys(clock[0] for rank in times for clock in rank))
    sharers = sum(map(bool, times))

    streams = []
    sampled: list[_Sampled] = []
    for plan, stream in zip(recording.plans, recording.streams, strict=True):
        sensors = [
            _sensor(source, recording, stream, column, slots, sharers)
            for column, source in enumerate(plan.sources)
        ]
        streams.append({**stream.progress(), "sensors": sensors})
        sampled += map(_Sampled, plan.sources, sensors)

    in_total = [sensor for sensor in sampled if sensor.source.counted]
    unread = [loss.sensor for loss in survey.losses if loss.sensor and not survey.is_estimated]
    unread += [sensor.source.sensor for sensor in in_total if _is_mostly_lost(sensor.facts)]
    losses = [text for sensor in in_total if (text := _loss(sensor))]
    unfinished = sum(not clocks.has_finalized(rank) for rank in range(clocks.rank_count))
    document = {
        **identity,
        "byte_order": "<" if sys.byteorder == "little" else ">",
        "start_ns": recording.start_ns,
        "end_ns": recording.end_ns,
        "complete": not unfinished,
        "estimate": _estimate(survey),
        "missing": totals.missing_kinds([sensor.source.sensor for sensor in in_total], unread),
        "cpu_time_s": _cpu_time_s(sampled),
        "tagging_ranks": sharers,
        "short_slots": _short_slots(times, recording.plans),
        "region_slots": slots,
        "region_names": [clocks.name(slot).decode(errors="backslashreplace") for slot in slots],
        "rank_times": times,
        "streams": streams,
        "shown": identity["shown"] + clocks.faults(),
        "losses": losses,
        "warnings": [text for sensor in in_total if (text := _doubt(sensor))]
        + ["the program ended without Finalize."] * bool(unfinished),
    }
    rows = [stream.rows() for stream in recording.streams]
    calls = [clocks.calls(rank) for rank in range(clocks.rank_count)]
    return _bundle.encode(document, rows + calls)


def _sensor(
    source: Source,
    recording: Recording,
    stream: _sampler.Stream,
    column: int,
    slots: list[int],
    sharers: int,
) -> Document:
    sensor, sums, progress = source.sensor, stream.sums(column), stream.progress()
    span_ns = progress["latest_ns"] - progress["first_ns"]
    if stream in recording.stalled:
        span_ns = recording.end_ns - recording.start_ns
    covered_s = sums["covered_ns"] * 1e-9
    facts = {
        "backend": source.backend.name,
        "name": sensor.name,
        "kind": sensor.kind,
        "unit": sensor.unit,
        "device": sensor.device,
        "part_of": sensor.part_of,
        "limits": sensor.limits,
        "resolution": sensor.resolution or sensor.scale,
        "refresh_s": source.backend.refresh_s,
        "wraps_at": sensor.wraps_at * sensor.scale if sensor.wraps_at else math.nan,
        "counted": source.counted,
        "integral": sums["integral"],
        "mean": sums["integral"] / covered_s if covered_s else math.nan,
        "peak": sums["peak"],
        "gaps": sums["gaps"],
        "resets": sums["resets"],
        "covered_s": covered_s,
        "lost_s": (span_ns - sums["covered_ns"]) * 1e-9,
    }
    if sensor.is_energy:
        facts["charges"] = _shares(
            [stream.charge(slot, column) for slot in slots], sharers, sums["integral"]
        )
    return facts


def _shares(
    charges: list[tuple[float, float]], sharers: int, total_j: float
) -> list[tuple[float, float]]:
    """Each region's joules and own joules, as a rank's equal share of the sensor's."""
    # A tag that raced with a sample can leave a sum a hair outside what is possible.
    own = [max(self_j, 0.0) / sharers for _, self_j in charges]
    fit = min(total_j / sum(own), 1.0) if sum(own) else 1.0
    return [
        (min(max(energy_j / sharers, self_j * fit), total_j), self_j * fit)
        for (energy_j, _), self_j in zip(charges, own, strict=True)
    ]


def _short_slots(times: list[list[_RegionTime]], plans: list[Plan]) -> list[int]:
    """Regions whose mean call is too short for the slowest sensor in the total."""
    steps_s = [
        max(plan.interval_s, source.backend.refresh_s)
        for plan in plans
        for source in plan.sources
        if source.counted
    ]
    shortest_ns = _SAMPLES_PER_CALL * max(steps_s, default=0.0) * 1e9
    spare_ns: dict[int, float] = {}
    for rank in times:
        for slot, calls, inside_ns, _, _ in rank:
            spare_ns[slot] = spare_ns.get(slot, 0.0) + inside_ns - calls * shortest_ns
    return [slot for slot, spare in spare_ns.items() if spare < 0]


def _cpu_time_s(sampled: list[_Sampled]) -> float:
    for source, facts in sampled:
        if isinstance(source.reader, _sampler.JobCpuReader):
            return float(facts["integral"] / source.sensor.scale * 1e-9)
    return math.nan


def _estimate(survey: Survey) -> str:
    if not survey.is_estimated:
        return ""
    return f"{survey.in_total[0].sensor.limits} {survey.remedy()}"


def _is_mostly_lost(facts: Document) -> bool:
    return bool(facts["lost_s"] > facts["covered_s"])


def _loss(sensor: _Sampled) -> str:
    facts = sensor.facts
    if facts["lost_s"] <= 0:
        return ""
    why = "was reset" if facts["resets"] else "could not be read"
    return (
        f"{facts['backend']}: {facts['name']} {why}, so the total lacks "
        f"{facts['lost_s']:.3g} s of its energy."
    )


def _doubt(sensor: _Sampled) -> str:
    facts = sensor.facts
    if facts["integral"] or facts["covered_s"] < _STILL_S or sensor.source.backend.is_estimate:
        return ""
    return (
        f"{facts['backend']}: {facts['name']} never moved, so it adds 0 J. Virtual machines "
        "often show such counters. Set MONEQ_BACKENDS=estimate,proc for an estimate."
    )
