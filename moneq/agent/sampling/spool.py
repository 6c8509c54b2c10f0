"""A node's spool: its files, and the sums that are in them, whichever process samples."""

import fcntl
import math
import os
from typing import NamedTuple

from moneq import _sampler
from moneq.accounting.sensor import SensorStats
from moneq.accounting.totals import NodeTotal
from moneq.agent.discovery import sensor_json
from moneq.agent.discovery.trial import Source
from moneq.agent.sampling import readers
from moneq.agent.sampling.schedule import Plan
from moneq.agent.sampling.streams import EDGE_TIMEOUT_S, Shape
from moneq.backends.contract import Backend
from moneq.common import files
from moneq.common.protocol import Json

USUAL_PLACES = ("/dev/shm", "/tmp")
MANIFEST = "manifest"
# Raise it with any change to the manifest, or to the layout of the spool's other files.
VERSION = 5


class Sizes(NamedTuple):
    ranks: int
    spares: int
    tag_limit: int
    memory: int


def places(wanted: str | None) -> list[str]:
    """Where a spool may be, in order of preference."""
    first, last = USUAL_PLACES
    return list(dict.fromkeys(filter(None, (wanted, first, os.environ.get("TMPDIR"), last))))


def remove(folder: str) -> None:
    """If this is cut short, what is left does not pass for a run's data."""
    files.remove(os.path.join(folder, MANIFEST))
    files.remove_folder(folder)


def lock(folder: str, is_new: bool = False) -> int | None:
    """A descriptor that shows the spool to be in use until it closes. None if it is already."""
    flags = os.O_RDWR | os.O_NOFOLLOW | os.O_CREAT * is_new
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
    def __init__(self, folder: str, plans: list[Plan], sizes: Sizes, exists: bool = False) -> None:
        self.folder, self.plans, self.sizes = folder, plans, sizes
        self.clocks_path = os.path.join(folder, "clocks")
        self.clocks = _sampler.Clocks(
            self.clocks_path, sizes.ranks, sizes.tag_limit, exists, sizes.spares
        )
        self.start_ns = self.end_ns = 0
        self.agent_cpu_s = math.nan  # Known at the end.
        self.fates: dict[str, str] = {}  # Of the back ends whose deputies were lost.
        self._late: set[_sampler.Stream] = set()
        self._shapes = _shapes(folder, plans, sizes.memory)
        self.streams = [
            shape.stream(
                [readers.channel(s.sensor, s.reader, s.counted) for s in plan.sources],
                self.clocks,
                exists,
            )
            for plan, shape in zip(plans, self._shapes, strict=True)
        ]
        self.columns = [
            (plan, stream, column)
            for plan, stream in zip(plans, self.streams, strict=True)
            for column in range(len(plan.sources))
        ]

    def describe(self) -> Json:
        """All that `reopen` needs."""
        return {
            "sizes": self.sizes,
            "plans": [
                ([sensor_json.to_json(s.sensor) for s in plan.sources], *plan[1:])
                for plan in self.plans
            ],
            "state": [self.start_ns, self.end_ns, self.agent_cpu_s, self.fates],
            "late": [stream in self._late for stream in self.streams],
        }

    @classmethod
    def reopen(cls, folder: str, described: Json) -> "Spool":

        def source(sensor: Json) -> Source:
            return Source(Backend(), sensor_json.from_json(sensor), _sampler.Reader(), 0.0)

        plans = [Plan([source(s) for s in own], *pace) for own, *pace in described["plans"]]
        spool = cls(folder, plans, Sizes(*described["sizes"]), exists=True)
        spool.start_ns, spool.end_ns, spool.agent_cpu_s, spool.fates = described["state"]
        spool._late = {s for s, late in zip(spool.streams, described["late"], strict=True) if late}
        return spool

    def total(self) -> NodeTotal:
        """Its meters are in the order of `columns`."""
        now_ns = self.end_ns or self._now_ns()
        return NodeTotal([self._meter(*column, now_ns) for column in self.columns])

    def reach_ns(self, total: NodeTotal) -> int:
        """The run's end, or else the latest sample that is in the total."""
        streams = [self.columns[position][1] for position in total.counted] or self.streams
        return self.end_ns or self._latest_ns(streams)

    def _latest_ns(self, streams: list[_sampler.Stream]) -> int:
        return max([self.start_ns, *(stream.progress()["latest_ns"] for stream in streams)])

    def _now_ns(self) -> int:
        """With nothing sampling, time stands at the last sample."""
        return self._latest_ns(self.streams)

    def _is_stuck(self, plan: Plan, stream: _sampler.Stream, now_ns: int) -> bool:
        return (now_ns - stream.progress()["latest_ns"]) * 1e-9 > plan.interval_s + EDGE_TIMEOUT_S

    def _meter(self, plan: Plan, stream: _sampler.Stream, column: int, now_ns: int) -> SensorStats:
        # In this order, a sample between the two reads does not look like time that was lost.
        progress, sums = stream.progress(), stream.sums(column)
        span_ns = progress["latest_ns"] - progress["first_ns"]
        if stream in self._late or (not self.end_ns and self._is_stuck(plan, stream, now_ns)):
            span_ns = now_ns - self.start_ns
        return SensorStats(
            plan.sources[column].sensor,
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


def _shapes(folder: str, plans: list[Plan], memory: int) -> list[Shape]:
    # Memory goes by bytes per second, so that all timelines fill at the same time.
    rates = [
        _sampler.bytes_per_row(len(plan.sources)) / (plan.interval_s * plan.samples_per_row)
        for plan in plans
    ]
    return [
        Shape(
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
