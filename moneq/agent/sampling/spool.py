"""A node's spool: its files, and the sums that are in them, whichever process samples."""

import fcntl
import math
import os
from typing import NamedTuple

from moneq import _sampler
from moneq.accounting.sensor import Sensor, SensorStats
from moneq.accounting.totals import NodeTotal
from moneq.agent.reading import readers
from moneq.agent.reading.streams import EDGE_TIMEOUT_S, StreamConfig
from moneq.agent.reading.trial import OpenSensor
from moneq.agent.sampling.schedule import StreamPlan
from moneq.common import files

USUAL_PLACES = ("/dev/shm", "/tmp")
MANIFEST = "manifest"
# Raise it with any change to the manifest, or to the layout of the spool's other files.
VERSION = 6


class SpoolSizes(NamedTuple):
    ranks: int
    spares: int  # Slots for ranks that come late.
    tag_limit: int
    memory: int


class SensorColumn(NamedTuple):
    """Where one sensor is in the spool."""

    plan: StreamPlan
    stream: _sampler.Stream
    number: int  # Among the stream's sensors.


class StreamState(NamedTuple):
    """A stream's plan as the manifest keeps it, and whether the stream was given up."""

    sensors: list[Sensor]
    interval_s: float
    samples_per_row: int
    longest_rest: int
    reusable_s: float
    is_late: bool


class SpoolState(NamedTuple):
    """All that another process needs to reopen a spool, besides its files."""

    sizes: SpoolSizes
    streams: list[StreamState]
    start_ns: int
    end_ns: int
    agent_cpu_s: float
    exit_reasons: dict[str, str]


def places(wanted: str | None) -> list[str]:
    """Returns the folders where a spool may be, in order of preference."""
    first, last = USUAL_PLACES
    return list(dict.fromkeys(filter(None, (wanted, first, os.environ.get("TMPDIR"), last))))


def remove(folder: str) -> None:
    """Removes a spool. If this is cut short, what is left does not pass for a run's data."""
    files.remove(os.path.join(folder, MANIFEST))
    files.remove_folder(folder)


def lock(folder: str, is_new: bool = False) -> int | None:
    """Returns a descriptor that marks the spool as in use until it closes, or None if it is."""
    flags = os.O_RDWR | os.O_NOFOLLOW | (os.O_CREAT if is_new else 0)
    descriptor = os.open(os.path.join(folder, "lock"), flags, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    except OSError:
        pass  # Where there are no locks, only its ranks show that.
    return descriptor


class Spool:
    """Maps the files of a spool, which it creates unless it `exists`."""

    def __init__(
        self, folder: str, plans: list[StreamPlan], sizes: SpoolSizes, exists: bool = False
    ) -> None:
        self.folder, self.plans, self.sizes = folder, plans, sizes
        self.timers_path = os.path.join(folder, "clocks")
        self.timers = _sampler.RegionTimers(
            self.timers_path, sizes.ranks, sizes.tag_limit, exists, sizes.spares
        )
        self.start_ns = self.end_ns = 0
        self.agent_cpu_s = math.nan  # Known at the end.
        self.exit_reasons: dict[str, str] = {}  # Of the back ends whose workers were lost.
        self._late: set[_sampler.Stream] = set()
        self._stream_configs = _stream_configs(folder, plans, sizes.memory)
        self.streams: list[_sampler.Stream] = []
        self.columns: list[SensorColumn] = []
        for plan, config in zip(plans, self._stream_configs, strict=True):
            channels = [readers.channel(s.sensor, s.reader, s.counted) for s in plan.sources]
            stream = config.open(channels, self.timers, exists)
            self.streams.append(stream)
            self.columns += [SensorColumn(plan, stream, n) for n in range(len(channels))]

    def state(self) -> SpoolState:
        streams = [
            StreamState(
                [readers.without_probe(source.sensor) for source in plan.sources],
                plan.interval_s,
                plan.samples_per_row,
                plan.longest_rest,
                plan.reusable_s,
                stream in self._late,
            )
            for plan, stream in zip(self.plans, self.streams, strict=True)
        ]
        return SpoolState(
            self.sizes, streams, self.start_ns, self.end_ns, self.agent_cpu_s, self.exit_reasons
        )

    @classmethod
    def reopen(cls, folder: str, state: SpoolState) -> "Spool":
        """Opens a spool that another process has filled."""
        plans = []
        for own in state.streams:
            sources = [OpenSensor(sensor, _sampler.Reader(), 0.0) for sensor in own.sensors]
            pace = own.interval_s, own.samples_per_row, own.longest_rest, own.reusable_s
            plans.append(StreamPlan(sources, *pace))
        spool = cls(folder, plans, state.sizes, exists=True)
        spool.start_ns, spool.end_ns = state.start_ns, state.end_ns
        spool.agent_cpu_s, spool.exit_reasons = state.agent_cpu_s, state.exit_reasons
        streams = zip(spool.streams, state.streams, strict=True)
        spool._late = {stream for stream, own in streams if own.is_late}
        return spool

    def total(self) -> NodeTotal:
        """Returns the node's total so far. Its sensors are in the order of `columns`."""
        now_ns = self.end_ns or self._now_ns()
        return NodeTotal([self._stats(column, now_ns) for column in self.columns])

    def reach_ns(self, total: NodeTotal) -> int:
        """Returns the run's end, or else the time of the latest sample that is in the total."""
        streams = [self.columns[position].stream for position in total.counted] or self.streams
        return self.end_ns or self._latest_ns(streams)

    def _latest_ns(self, streams: list[_sampler.Stream]) -> int:
        return max([self.start_ns, *(stream.progress()["latest_ns"] for stream in streams)])

    def _now_ns(self) -> int:
        """Returns the last sample's time, where time stands when nothing is sampling."""
        return self._latest_ns(self.streams)

    def _is_stuck(self, plan: StreamPlan, stream: _sampler.Stream, now_ns: int) -> bool:
        return (now_ns - stream.progress()["latest_ns"]) * 1e-9 > plan.interval_s + EDGE_TIMEOUT_S

    def _stats(self, column: SensorColumn, now_ns: int) -> SensorStats:
        plan, stream = column.plan, column.stream
        # In this order, a sample between the two reads does not look like time that was lost.
        progress, sums = stream.progress(), stream.sums(column.number)
        span_ns = progress["latest_ns"] - progress["first_ns"]
        if stream in self._late or (not self.end_ns and self._is_stuck(plan, stream, now_ns)):
            span_ns = now_ns - self.start_ns
        return SensorStats(
            plan.sources[column.number].sensor,
            sums["latest"],
            sums["integral"],
            sums["peak"],
            covered_s=sums["covered_ns"] * 1e-9,
            lost_s=max(span_ns - sums["covered_ns"] - sums["deferred_ns"], 0) * 1e-9,
            gaps=sums["gaps"],
            resets=sums["resets"],
            still_s=sums["still_ns"] * 1e-9,
            resumed=sums["resumed"],
            stale_s=progress["stale_ns"] * 1e-9,
            interval_s=plan.interval_s,
        )


def _stream_configs(folder: str, plans: list[StreamPlan], memory: int) -> list[StreamConfig]:
    # Memory goes by bytes per second, so that all timelines fill at the same time.
    rates = [
        _sampler.bytes_per_row(len(plan.sources)) / (plan.interval_s * plan.samples_per_row)
        for plan in plans
    ]
    return [
        StreamConfig(
            os.path.join(folder, f"stream-{number}"),
            interval_ns=round(plan.interval_s * 1e9),
            timeline_bytes=int(memory * rate / sum(rates)),
            samples_per_row=plan.samples_per_row,
            longest_rest=plan.longest_rest,
            reusable_ns=round(plan.reusable_s * 1e9),
            slot=number,
            refresh_ns=round(plan.refresh_s * 1e9),
            resolution_j=plan.resolution_j,
        )
        for number, (plan, rate) in enumerate(zip(plans, rates, strict=True))
    ]
