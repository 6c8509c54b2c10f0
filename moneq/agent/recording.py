"""A node's spool, and the streams that fill it."""

import os
import time
from collections.abc import Callable

from moneq import _sampler
from moneq._errors import INSTEAD, Error, cause
from moneq._output import remove_folder
from moneq._settings import Settings
from moneq.agent import job, readers
from moneq.agent.exploring import Source
from moneq.agent.health import Meter
from moneq.agent.planning import Plan, plans
from moneq.agent.totals import Total

# A read is taken as blocked once it has slept this long, and twice as long as any before.
_BLOCKED_S = 0.1
# The most that Initialize or Finalize waits for a stream that is awake.
_EDGE_TIMEOUT_S = 2.0
_LOOK_S = 0.01


class Recording:
    def __init__(self, folder: str, plans: list[Plan], settings: Settings, ranks: int) -> None:
        self.folder = folder
        self.plans = plans
        self.clocks_path = os.path.join(folder, "clocks")
        self.clocks = _sampler.Clocks(self.clocks_path, ranks, settings.tag_limit)
        self.start_ns = self.end_ns = 0
        self.agent_cpu_s = 0.0
        self._late: set[_sampler.Stream] = set()

        # Memory goes by bytes per second, so that all timelines fill at the same time.
        rates = [
            _sampler.bytes_per_row(len(plan.sources)) / (plan.interval_s * plan.samples_per_row)
            for plan in plans
        ]
        self.streams = [
            _sampler.Stream(
                os.path.join(folder, f"stream-{number}"),
                [readers.channel(s.sensor, s.reader, s.counted) for s in plan.sources],
                self.clocks,
                interval_ns=round(plan.interval_s * 1e9),
                timeline_bytes=int(settings.memory * rate / sum(rates)),
                samples_per_row=plan.samples_per_row,
                longest_rest=plan.longest_rest,
                reusable_ns=round(plan.reusable_s * 1e9),
            )
            for number, (plan, rate) in enumerate(zip(plans, rates, strict=True))
        ]
        self.columns = [
            (plan, stream, column)
            for plan, stream in zip(plans, self.streams, strict=True)
            for column in range(len(plan.sources))
        ]

    def start(self) -> None:
        self.start_ns, self.agent_cpu_s = time.monotonic_ns(), -time.process_time()
        for stream in self.streams:
            stream.start(self.start_ns)
        self._await_edge(_sampler.Stream.await_start)

    def stop(self) -> None:
        if self.end_ns:
            return
        self.end_ns = time.monotonic_ns()
        self.agent_cpu_s += time.process_time()
        for stream in self.streams:
            stream.stop(self.end_ns)
        self._await_edge(_sampler.Stream.await_stop)

    def total(self) -> Total:
        """Its meters are in the order of `columns`."""
        return Total([self._meter(*column) for column in self.columns])

    def recount(self) -> None:
        """Has the live total leave out a sensor that has proved faulty."""
        counted = self.total().counted
        for position, (_, stream, column) in enumerate(self.columns):
            stream.set_counted(column, position in counted)

    def _await_edge(self, is_done: Callable[[_sampler.Stream, float], bool]) -> None:
        deadline = time.monotonic() + _EDGE_TIMEOUT_S
        for stream in self.streams:
            while not is_done(stream, _LOOK_S):
                if _is_blocked(stream) or time.monotonic() > deadline:
                    self._late.add(stream)
                    break

    def _meter(self, plan: Plan, stream: _sampler.Stream, column: int) -> Meter:
        sums, progress = stream.sums(column), stream.progress()
        span_ns = progress["latest_ns"] - progress["first_ns"]
        if stream in self._late or (
            not self.end_ns and stream.reading_times()[0] > _EDGE_TIMEOUT_S
        ):
            span_ns = (self.end_ns or time.monotonic_ns()) - self.start_ns
        return Meter(
            plan.sources[column].backend,
            plan.sources[column].sensor,
            sums["latest"],
            sums["integral"],
            sums["peak"],
            covered_s=sums["covered_ns"] * 1e-9,
            lost_s=max(span_ns - sums["covered_ns"], 0) * 1e-9,
            gaps=sums["gaps"],
            resets=sums["resets"],
            still_s=sums["still_ns"] * 1e-9,
            resumed=sums["resumed"],
            stale_s=progress["stale_ns"] * 1e-9,
            interval_s=plan.interval_s,
        )


def _is_blocked(stream: _sampler.Stream) -> bool:
    """A thread that only waits for a core is not, however long that takes on a busy node."""
    reading_s, usual_s = stream.reading_times()
    if reading_s > _EDGE_TIMEOUT_S:
        return True
    return reading_s > max(_BLOCKED_S, 2 * usual_s) and job.is_asleep(stream.thread_id)


def prepare(
    sources: list[Source], settings: Settings, ranks: int, name: str, problems: list[str]
) -> Recording:
    """Makes the spool in the first place that has room for it."""
    places = (settings.spool, "/dev/shm", os.environ.get("TMPDIR"), "/tmp")
    failures = []
    for place in dict.fromkeys(filter(None, places)):
        folder = os.path.join(os.path.abspath(place), name)
        try:
            if place == settings.spool:
                os.makedirs(place, 0o700, exist_ok=True)
            os.mkdir(folder, 0o700)
            try:
                recording = Recording(folder, plans(sources, settings), settings, ranks)
            except BaseException:
                remove_folder(folder)
                raise
        except OSError as error:
            failures.append(f"{place} ({cause(error)})")
            continue
        if settings.spool not in (None, place):
            problems.append(
                f"cannot put the spool in {failures[0]}. Set MONEQ_SPOOL to a node-local folder "
                f"that you can write to.{INSTEAD}{place} is used."
            )
        return recording
    raise Error(
        f"cannot put the spool in {' or '.join(failures)}. Set MONEQ_SPOOL to a folder with "
        "room, or lower MONEQ_MEMORY and MONEQ_TAG_LIMIT"
    )
