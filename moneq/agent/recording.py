"""A node's spool, and the streams that fill it."""

import math
import os
import time
from itertools import groupby
from typing import NamedTuple

from moneq import _sampler
from moneq._errors import INSTEAD, Error, cause
from moneq._output import remove_folder
from moneq._settings import ALL_BACKENDS, SHORTEST_INTERVAL_S, Settings
from moneq.agent import probes
from moneq.agent.survey import Source

_SHORTEST_DEFAULT_INTERVAL_S = 0.01
# How long a sensor's read may hold up Initialize or Finalize.
_EDGE_TIMEOUT_S = 2.0


class Plan(NamedTuple):
    """How one back end is sampled."""

    sources: list[Source]
    interval_s: float
    samples_per_row: int


def plan(sources: list[Source], settings: Settings) -> Plan:
    backend = sources[0].backend
    intervals = settings.interval or {}
    default_s = max(backend.refresh_s, _SHORTEST_DEFAULT_INTERVAL_S)
    common_s = intervals.get(ALL_BACKENDS, default_s)
    if not any(source.sensor.is_energy for source in sources):
        common_s = max(common_s, default_s)  # Faster would cost time and sharpen no joule.
    row_s = intervals.get(backend.name, common_s)

    # A counter that is not read twice per wrap could wrap unseen.
    safe_s = min(
        (
            sensor.wraps_at * sensor.scale / _sampler.MAX_PLAUSIBLE_WATTS / 2
            for sensor in (source.sensor for source in sources)
            if sensor.wraps_at and sensor.is_energy
        ),
        default=row_s,
    )
    samples_per_row = math.ceil(row_s / safe_s)
    samples_per_row = min(samples_per_row, int(row_s / SHORTEST_INTERVAL_S + 1e-6))
    return Plan(sources, row_s / samples_per_row, samples_per_row)


class Recording:
    def __init__(self, folder: str, plans: list[Plan], settings: Settings, ranks: int) -> None:
        self.folder = folder
        self.plans = plans
        self.clocks_path = os.path.join(folder, "clocks")
        self.clocks = _sampler.Clocks(self.clocks_path, ranks, settings.tag_limit)
        self.start_ns = self.end_ns = 0
        self.stalled: list[_sampler.Stream] = []

        # Memory goes by bytes per second, so that all timelines fill at the same time.
        rates = [
            _sampler.bytes_per_row(len(plan.sources)) / (plan.interval_s * plan.samples_per_row)
            for plan in plans
        ]
        self.streams = [
            _sampler.Stream(
                os.path.join(folder, f"stream-{plan.sources[0].backend.name}"),
                [probes.channel(s.sensor, s.reader, s.counted) for s in plan.sources],
                self.clocks,
                interval_ns=round(plan.interval_s * 1e9),
                timeline_bytes=int(settings.memory * rate / sum(rates)),
                samples_per_row=plan.samples_per_row,
            )
            for plan, rate in zip(plans, rates, strict=True)
        ]

    def start(self) -> None:
        self.start_ns = time.monotonic_ns()
        for stream in self.streams:
            stream.start()
        deadline = time.monotonic() + _EDGE_TIMEOUT_S
        for stream in self.streams:
            stream.await_start(deadline - time.monotonic())

    def stop(self) -> None:
        if self.end_ns:
            return
        self.end_ns = time.monotonic_ns()
        for stream in self.streams:
            stream.stop()
        deadline = time.monotonic() + _EDGE_TIMEOUT_S
        self.stalled = [s for s in self.streams if not s.await_stop(deadline - time.monotonic())]


def prepare(
    sources: list[Source], settings: Settings, ranks: int, name: str, problems: list[str]
) -> Recording:
    """Makes the spool in the first place that has room for it."""
    plans = [plan(list(group), settings) for _, group in groupby(sources, lambda s: s.backend)]
    places = (settings.spool, "/dev/shm", os.environ.get("TMPDIR"), "/tmp")
    failures = []
    for place in dict.fromkeys(filter(None, places)):
        folder = os.path.join(os.path.abspath(place), name)
        try:
            if place == settings.spool:
                os.makedirs(place, 0o700, exist_ok=True)
            os.mkdir(folder, 0o700)
            try:
                recording = Recording(folder, plans, settings, ranks)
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
