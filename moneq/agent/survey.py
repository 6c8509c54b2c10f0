"""Finds what can be read on this node, and why the rest cannot."""

import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

from moneq import backends
from moneq._errors import cause
from moneq._settings import Settings
from moneq.agent.exploring import FAULT_REMEDY, Finding, Obstacle, Source, explore
from moneq.agent.health import Meter
from moneq.agent.loading import load_backend
from moneq.agent.patience import within
from moneq.agent.totals import Total
from moneq.backends.contract import Backend, Sensor
from moneq.backends.machine import Machine

# Ranks wait 30 s for the agent. A back end that hangs gets half of what is left of this.
_PATIENCE_S = 16.0
_SHORTEST_TIMEOUT_S = 1.0


class Survey(NamedTuple):
    sources: list[Source]
    obstacles: list[Obstacle]  # All of them, for `moneq sensors`.
    losses: list[Obstacle]  # Those that cost this run something it should have had.
    unread: list[tuple[str, Sensor]]  # With their back ends: sensors that the total might need.

    @property
    def in_total(self) -> list[Source]:
        """As far as is known before the run."""
        return [source for source in self.sources if source.counted]

    @property
    def is_estimated(self) -> bool:
        return any(source.backend.is_estimate for source in self.in_total)

    def remedy(self) -> str:
        """How to get a measurement, for a node that has none."""
        for obstacle in self.obstacles:
            if obstacle.sensor and obstacle.sensor.is_countable:
                return str(obstacle)
        return "Run `moneq sensors` to see how to get a measurement."


def survey(settings: Settings, job_pids: Sequence[int], plugins: Mapping[str, str]) -> Survey:
    surveyor = _Surveyor(settings, job_pids)
    names = settings.backends or [*backends.NAMES, *plugins]
    groups: dict[str, list[Backend]] = {}
    for backend in filter(None, (surveyor.load(name, plugins.get(name, "")) for name in names)):
        groups.setdefault(backend.route_to or backend.name, []).append(backend)

    chosen: list[Finding] = []
    for routes in sorted(groups.values(), key=lambda routes: routes[0].is_estimate):
        if not (routes[0].is_estimate and _first_total(chosen).is_measured):
            chosen.append(surveyor.best_route(routes))

    total = _first_total(chosen)
    sources = [source for finding in chosen for source in finding.sources]
    losses = surveyor.load_failures.copy()
    unread: list[tuple[str, Sensor]] = []
    for finding in chosen:
        is_wanted = bool(settings.backends) and not finding.sources
        for obstacle in finding.obstacles:
            sensor = obstacle.sensor
            if sensor and obstacle.is_fault and sensor.is_countable:
                is_news = all(sensor.device != other.device for _, other in unread)
                is_loss = is_news and total.is_measured and total.lacks(obstacle.backend, sensor)
                unread.append((obstacle.backend, sensor))
            else:
                is_loss = obstacle.is_fault and not sensor
            losses += [obstacle] * (is_wanted or is_loss)
    return Survey(
        [source._replace(counted=i in total.counted) for i, source in enumerate(sources)],
        surveyor.load_failures + surveyor.obstacles,
        losses,
        unread,
    )


def _first_total(findings: list[Finding]) -> Total:
    return Total([Meter(s.backend, s.sensor, s.first_value) for f in findings for s in f.sources])


class _Surveyor:
    def __init__(self, settings: Settings, job_pids: Sequence[int]) -> None:
        self._machine = Machine(settings.sysroot, settings.estimate_watts)
        self._job_pids = job_pids
        self._deadline = time.monotonic() + _PATIENCE_S
        self.load_failures: list[Obstacle] = []
        self.obstacles: list[Obstacle] = []

    def load(self, name: str, target: str) -> Backend | None:
        if name in backends.NAMES:
            return load_backend(name)
        try:
            return within(self._timeout_s(), partial(load_backend, name, target))
        except (Exception, SystemExit) as error:
            reason = f"cannot load the plug-in {target.rstrip(':')} ({cause(error)})"
            self.load_failures.append(Obstacle(name, reason, FAULT_REMEDY, is_fault=True))
            return None

    def best_route(self, routes: list[Backend]) -> Finding:
        """The first route that reads everything, or else the first that reads anything."""
        findings = []
        for backend in routes:
            findings.append(explore(backend, self._machine, self._job_pids, self._timeout_s()))
            if findings[-1].is_whole:
                break
        best = max(
            findings,
            key=lambda found: (
                *(found.is_whole, found.measures, bool(found.sources)),
                any(obstacle.sensor for obstacle in found.obstacles),
            ),
        )
        self.obstacles += (obstacle for found in findings for obstacle in found.obstacles)
        failed = [found.backend for found in findings if not found.sources]
        self.obstacles += (
            Obstacle(
                backend.name,
                f"not used, since {best.backend.name} reads the same {backend.route_to} counters",
                f"Set MONEQ_BACKENDS={backend.name},proc to try this route.",
            )
            for backend in routes
            if backend is not best.backend and backend not in failed
        )
        return best

    def _timeout_s(self) -> float:
        return max(round((self._deadline - time.monotonic()) / 2), _SHORTEST_TIMEOUT_S)
