"""A node's spool, and the streams that fill it."""

import os
import time

from moneq import _sampler
from moneq._errors import INSTEAD, Error, cause
from moneq._output import remove_folder
from moneq._settings import Settings
from moneq.agent import readers
from moneq.agent.deputy import Deputy
from moneq.agent.exploring import Source
from moneq.agent.health import Meter
from moneq.agent.planning import Plan, plans
from moneq.agent.streams import EDGE_TIMEOUT_S, Shape, Streams
from moneq.agent.totals import Total


class Recording:
    """It makes every stream's file and reads the sums there, whichever process samples."""

    def __init__(
        self, folder: str, plans: list[Plan], settings: Settings, ranks: int, spares: int
    ) -> None:
        self.folder = folder
        self.plans = plans
        self.clocks_path = os.path.join(folder, "clocks")
        self.clocks = _sampler.Clocks(self.clocks_path, ranks, settings.tag_limit, spares=spares)
        self.start_ns = self.end_ns = 0
        self._late: set[_sampler.Stream] = set()

        shapes = _shapes(folder, plans, settings.memory)
        self.streams = [
            shape.stream(
                [readers.channel(s.sensor, s.reader, s.counted) for s in plan.sources], self.clocks
            )
            for plan, shape in zip(plans, shapes, strict=True)
        ]
        self.columns = [
            (plan, stream, column)
            for plan, stream in zip(plans, self.streams, strict=True)
            for column in range(len(plan.sources))
        ]

        numbers: dict[Deputy | None, list[int]] = {None: []}
        for number, plan in enumerate(plans):
            numbers.setdefault(plan.sources[0].deputy, []).append(number)
        self.deputies = [deputy for deputy in numbers if deputy]
        self._samplers: dict[Streams | Deputy, list[_sampler.Stream]] = {}
        for deputy, own in numbers.items():
            streams = [self.streams[number] for number in own]
            self._samplers[deputy or Streams(streams)] = streams
            if deputy:
                clocks = self.clocks_path, ranks + spares, settings.tag_limit
                deputy.attach(clocks, [(shapes[number], plans[number].sources) for number in own])

    @property
    def agent_cpu_s(self) -> float:
        return sum(sampler.cpu_s for sampler in self._samplers)

    def start(self) -> None:
        self.start_ns = time.monotonic_ns()
        for sampler in self._samplers:
            sampler.start(self.start_ns)
        for sampler, streams in self._samplers.items():
            self._late.update(streams[position] for position in sampler.await_start())

    def stop(self) -> None:
        if self.end_ns:
            return
        for stream in self.streams:  # First, so that no sample is dated after the end.
            stream.announce_end()
        self.end_ns = time.monotonic_ns()
        for sampler in self._samplers:
            sampler.stop(self.end_ns)
        for sampler, streams in self._samplers.items():
            self._late.update(streams[position] for position in sampler.await_stop())

    def total(self) -> Total:
        """Its meters are in the order of `columns`."""
        return Total([self._meter(*column) for column in self.columns])

    def recount(self) -> None:
        """Has the live total leave out a sensor that has proved faulty."""
        counted = self.total().counted
        for position, (_, stream, column) in enumerate(self.columns):
            stream.set_counted(column, position in counted)

    def silence_the_dead(self) -> None:
        """The power that a dead deputy read last must not stay in the live total."""
        for deputy in self.deputies:
            if deputy.has_died():
                for stream in self._samplers[deputy]:
                    self._late.add(stream)
                    stream.silence()

    def _is_stuck(self, plan: Plan, stream: _sampler.Stream) -> bool:
        if not plan.sources[0].deputy:
            return stream.reading_times()[0] > EDGE_TIMEOUT_S
        silent_s = (time.monotonic_ns() - stream.progress()["latest_ns"]) * 1e-9
        return silent_s > plan.interval_s + EDGE_TIMEOUT_S

    def _meter(self, plan: Plan, stream: _sampler.Stream, column: int) -> Meter:
        sums, progress = stream.sums(column), stream.progress()
        span_ns = progress["latest_ns"] - progress["first_ns"]
        if stream in self._late or (not self.end_ns and self._is_stuck(plan, stream)):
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
        )
        for number, (plan, rate) in enumerate(zip(plans, rates, strict=True))
    ]


def prepare(
    sources: list[Source],
    settings: Settings,
    ranks: int,
    name: str,
    problems: list[str],
    spares: int = 0,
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
                recording = Recording(folder, plans(sources, settings), settings, ranks, spares)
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
