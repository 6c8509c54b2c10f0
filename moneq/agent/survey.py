"""Finds what can be read on this node, and why the rest cannot."""

import errno
from collections.abc import Sequence
from importlib import import_module
from typing import NamedTuple

from moneq import _sampler, backends
from moneq._errors import cause
from moneq._settings import Settings
from moneq.agent import probes, totals
from moneq.backends.contract import Backend, Sensor, Unavailable
from moneq.backends.machine import Machine

_DRIVER_REMEDY = "Check the driver's messages with dmesg."


class Source(NamedTuple):
    backend: Backend
    sensor: Sensor
    reader: _sampler.Reader
    counted: bool = False


class Obstacle(NamedTuple):
    backend: str
    reason: str
    remedy: str
    sensor: Sensor | None = None  # If only this one is affected.

    def __str__(self) -> str:
        return f"{self.backend}: {self.reason}. {self.remedy}"


class Survey(NamedTuple):
    sources: list[Source]
    obstacles: list[Obstacle]  # All of them, for `moneq sensors`.
    losses: list[Obstacle]  # Those that cost this run something it should have had.

    @property
    def in_total(self) -> list[Source]:
        return [source for source in self.sources if source.counted]

    @property
    def is_estimated(self) -> bool:
        return any(source.backend.is_estimate for source in self.in_total)

    def remedy(self) -> str:
        """How to get a measurement, for a node that has none."""
        for obstacle in self.obstacles:
            if obstacle.sensor and totals.is_countable(obstacle.sensor):
                return str(obstacle)
        return "Run `moneq sensors` to see how to get a measurement."


class _Finding(NamedTuple):
    backend: Backend
    sources: list[Source]
    obstacles: list[Obstacle]

    @property
    def measures(self) -> bool:
        return any(totals.is_countable(source.sensor) for source in self.sources)

    @property
    def is_whole(self) -> bool:
        return self.measures and not any(
            obstacle.sensor and totals.is_countable(obstacle.sensor) for obstacle in self.obstacles
        )


def survey(settings: Settings, job_pids: Sequence[int]) -> Survey:
    machine = Machine(settings.sysroot, settings.estimate_watts)
    groups: dict[str, list[Backend]] = {}
    for name in settings.backends or backends.NAMES:
        backend: Backend = import_module(f"moneq.backends.{name}").BACKEND
        groups.setdefault(backend.route_to or name, []).append(backend)

    found = Survey([], [], [])
    for routes in sorted(groups.values(), key=lambda routes: routes[0].is_estimate):
        # A total is never part estimate and part measurement.
        if routes[0].is_estimate and any(totals.is_countable(s.sensor) for s in found.sources):
            continue
        best = _best_route(routes, machine, job_pids, found.obstacles)
        found.sources.extend(best.sources)
        if best.measures or settings.backends:
            found.losses.extend(best.obstacles)

    flags = totals.counted([source.sensor for source in found.sources])
    sources = [s._replace(counted=flag) for s, flag in zip(found.sources, flags, strict=True)]
    return found._replace(sources=sources)


def _best_route(
    routes: list[Backend], machine: Machine, job_pids: Sequence[int], obstacles: list[Obstacle]
) -> _Finding:
    """The first route that reads everything, or else the first that reads anything."""
    findings = []
    for backend in routes:
        findings.append(_explore(backend, machine, job_pids))
        if findings[-1].is_whole:
            break
    best = max(findings, key=lambda found: (found.is_whole, found.measures, bool(found.sources)))
    obstacles.extend(obstacle for found in findings for obstacle in found.obstacles)
    failed = [found.backend for found in findings if not found.sources]
    obstacles.extend(
        Obstacle(
            backend.name,
            f"not used, since {best.backend.name} reads the same {backend.route_to} counters",
            f"Set MONEQ_BACKENDS={backend.name},proc to try this route.",
        )
        for backend in routes
        if backend is not best.backend and backend not in failed
    )
    return best


def _explore(backend: Backend, machine: Machine, job_pids: Sequence[int]) -> _Finding:
    try:
        sensors = list(backend.discover(machine))
        if not sensors:
            raise Unavailable("it has no sensors here", _DRIVER_REMEDY)
    except Unavailable as error:
        return _Finding(backend, [], [Obstacle(backend.name, error.reason, error.remedy)])
    except Exception as error:  # A broken back end costs only itself.
        reason = f"it failed ({cause(error)})"
        return _Finding(backend, [], [Obstacle(backend.name, reason, "Please report this.")])

    sources: dict[str, Source] = {}
    obstacles: dict[str, Obstacle] = {}
    for sensor in sensors:
        if sensor.name in sources:
            continue
        try:
            sources[sensor.name] = Source(backend, sensor, probes.open_reader(sensor, job_pids))
            obstacles.pop(sensor.name, None)
        except OSError as error:
            obstacles.setdefault(sensor.name, _unreadable(backend, sensor, error))
    return _Finding(backend, list(sources.values()), list(obstacles.values()))


def _unreadable(backend: Backend, sensor: Sensor, error: OSError) -> Obstacle:
    why = "it holds no number" if error.errno in (errno.EBADMSG, errno.ENODATA) else cause(error)
    remedy = backend.access_remedy if isinstance(error, PermissionError) else _DRIVER_REMEDY
    reason = f"cannot read {sensor.name} from {sensor.probe.path} ({why})"
    return Obstacle(backend.name, reason, remedy, sensor)
