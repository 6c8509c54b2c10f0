"""Turns a finished recording into the node's bundle: its total, its regions and its doubts."""

import math
import sys

from moneq import _bundle, _sampler
from moneq._bundle import Document
from moneq.agent import doubts
from moneq.agent.health import Meter
from moneq.agent.recording import Recording
from moneq.agent.survey import Survey
from moneq.agent.totals import Total
from moneq.backends.probes import JobCpuTime

_RegionTime = tuple[int, int, int, int, bool]  # As Clocks.times gives them.

# With fewer samples than this in a call, most of its energy is interpolated.
_SAMPLES_PER_CALL = 2


def make_bundle(identity: Document, survey: Survey, recording: Recording) -> bytes:
    """`identity` is what the rank said of the run and of this node."""
    clocks = recording.clocks
    indexes = range(clocks.rank_count)
    times = [clocks.times(index, recording.end_ns) for index in indexes]
    slots = list(dict.fromkeys(clock[0] for rank in times for clock in rank))
    sharers = sum(map(bool, times))

    total = recording.total()
    counted = [total.meters[position] for position in total.counted]
    sensors: dict[_sampler.Stream, list[Document]] = {stream: [] for stream in recording.streams}
    for position, (_, stream, column) in enumerate(recording.columns):
        meter = total.meters[position]
        facts = _facts(meter) | {"counted": position in total.counted}
        if meter.sensor.is_energy:
            charges = [stream.charge(slot, column) for slot in slots]
            facts["charges"] = _shares(charges, sharers, meter.integral)
        sensors[stream].append(facts)

    lacks_guests = bool(identity["guest_ranks"]) and not any(m.backend.spans_hosts for m in counted)
    document = {
        **identity,
        "ranks": identity["ranks"] + [clocks.number(i) for i in indexes[len(identity["ranks"]) :]],
        "byte_order": "<" if sys.byteorder == "little" else ">",
        "start_ns": recording.start_ns,
        "end_ns": recording.end_ns,
        "complete": not identity["shortcomings"] and not lacks_guests,
        "estimate": f"{counted[0].sensor.limits} {survey.remedy()}" if total.is_estimated else "",
        "missing": total.missing(survey.unread),
        "by_kind_j": total.by_kind_j(),
        "cpu_time_s": _cpu_time_s(total),
        "tagging_ranks": sharers,
        "short_slots": _short_slots(times, counted),
        "region_slots": slots,
        "region_names": [clocks.name(slot).decode(errors="backslashreplace") for slot in slots],
        "rank_times": times,
        "streams": [{**stream.progress(), "sensors": own} for stream, own in sensors.items()],
        "shown": identity["shown"] + clocks.faults(),
        "losses": [
            *(
                f"{d.backend.name}: {d.fate}, so its sensors stopped."
                for d in recording.deputies
                if d.fate
            ),
            *doubts.losses(total),
        ]
        + ["the node card's meter is not in use, so only one of its hosts is measured."]
        * lacks_guests,
        "warnings": [
            *identity["doubts"],
            *doubts.doubts(total),
            *(text for meter in counted for text in survey.doubts.get(meter.sensor.device, ())),
            *doubts.shared_node(total, recording.agent_cpu_s),
            *identity["shortcomings"],
        ],
    }
    rows = [stream.rows() for stream in recording.streams]
    calls = [clocks.calls(index) for index in indexes]
    return _bundle.encode(document, rows + calls)


def _facts(meter: Meter) -> Document:
    sensor = meter.sensor
    declared = ("name", "kind", "unit", "device", "part_of", "limits", "resolution", "refresh_s")
    read = ("integral", "mean", "peak", "gaps", "resets", "covered_s", "lost_s")
    return {
        "backend": meter.backend.name,
        "wraps_at": sensor.wraps_at * sensor.scale if sensor.wraps_at else math.nan,
        **{name: getattr(sensor, name) for name in declared},
        **{name: getattr(meter, name) for name in read},
    }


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


def _short_slots(times: list[list[_RegionTime]], counted: list[Meter]) -> list[int]:
    """Regions whose mean call is too short for the slowest sensor in the total."""
    shortest_ns = _SAMPLES_PER_CALL * max((meter.step_s for meter in counted), default=0.0) * 1e9
    spare_ns: dict[int, float] = {}
    for rank in times:
        for slot, calls, inside_ns, _, _ in rank:
            spare_ns[slot] = spare_ns.get(slot, 0.0) + inside_ns - calls * shortest_ns
    return [slot for slot, spare in spare_ns.items() if spare < 0]


def _cpu_time_s(total: Total) -> float:
    for meter in total.meters:
        if isinstance(meter.sensor.probe, JobCpuTime):
            return meter.integral / meter.sensor.scale * 1e-9
    return math.nan
