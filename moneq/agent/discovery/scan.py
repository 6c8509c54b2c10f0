"""Looks for sensors: first as this agent sees the node, and then through any further agents."""

import threading
import time
from collections.abc import Mapping, Sequence
from functools import partial

from moneq import _sampler, backends
from moneq.agent.discovery import cgroup_helper, trial
from moneq.agent.discovery.gpu_assignment import Allotments
from moneq.agent.discovery.inventory import Survey, first_total, summed_up
from moneq.agent.discovery.trial import FAULT_REMEDY, Finding, Obstacle
from moneq.agent.sampling import worker_main
from moneq.agent.sampling.worker import Deputy, Starter
from moneq.backends import detection
from moneq.backends.contract import Backend, load_backend
from moneq.backends.machine import Machine, NeedsOwnProcess
from moneq.common.errors import cause
from moneq.common.gpu_visibility import View, own_view
from moneq.common.timeout import within
from moneq.settings import Settings

# Ranks wait 30 s for the agent. A back end that hangs gets half of what is left of this.
_PATIENCE_S = 16.0
_SHORTEST_TIMEOUT_S = 1.0


def survey(settings: Settings, job_pids: Sequence[int], plugins: Mapping[str, str]) -> Survey:
    """For this process alone. It tries every back end, so that each can say why it has nothing."""
    views = [own_view(settings.sysroot)]
    return Surveyor(settings, job_pids, plugins, views, is_thorough=True).conclude({})


class Surveyor:
    def __init__(
        self,
        settings: Settings,
        job_pids: Sequence[int],
        plugins: Mapping[str, str],
        views: Sequence[View],
        is_thorough: bool = False,
    ) -> None:
        self._settings, self._job_pids, self._views = settings, job_pids, views
        self._machine = Machine(settings)
        self._deadline = time.monotonic() + _PATIENCE_S
        distinct = {tuple(view.variables.items()): view.variables for view in views}
        self._environments = list(distinct.values())
        self._deputies: list[Deputy] = []
        self._load_failures: list[Obstacle] = []
        self._obstacles: list[Obstacle] = []

        self._routes: dict[str, list[Backend]] = {}
        names = settings.backends or [
            name
            for name in (*backends.NAMES, *plugins)
            if is_thorough or detection.is_promising(name, self._machine, _sampler.is_loadable)
        ]
        for name in dict.fromkeys([*names, *detection.switched_on(settings)]):
            if backend := self._load(name, plugins.get(name, "")):
                self._routes.setdefault(backend.route, []).append(backend)
        self._found = {
            route: self._best_route(members)
            for route, members in self._routes.items()
            if not members[0].is_estimate
        }
        with_library = {d.backend.route for d in self._deputies}
        self._confined = [r for r in with_library if self._routes[r][0].is_gpu_vendor]
        self._spokesmen: list[int | None] = [0] * len(views)
        if self._confined or any(any(found.allotments) for found in self._found.values()):
            has_gpus = any(self._found[route].sources for route in self._confined)
            self._spokesmen = cgroup_helper.spokesmen(views, has_gpus)

    @property
    def further_ranks(self) -> list[int]:
        """The ranks that should each start a further agent."""
        return sorted({rank for rank in self._spokesmen if rank})

    def conclude(self, starters: Mapping[int, Starter]) -> Survey:
        """`starters` are the further agents that came, by rank."""
        self._deadline = time.monotonic() + _PATIENCE_S
        sights = {0: self._found, **self._look_through(starters)}
        allotments, findings = Allotments(), []
        for route in self._found:
            own = {rank: sight[route] for rank, sight in sights.items() if route in sight}
            for rank, finding in own.items():
                allotments.add(route, self._of_ranks_behind(rank, finding))
            findings.append(_joined(list(own.values())))
        findings = [_marked(finding, allotments) for finding in findings]
        if not first_total(findings).is_measured:
            findings += map(
                self._best_route, (m for m in self._routes.values() if m[0].is_estimate)
            )

        in_use = {source.deputy for finding in findings for source in finding.sources}
        for deputy in set(self._deputies) - in_use:
            deputy.dismiss()
        return summed_up(
            findings,
            self._obstacles,
            self._load_failures,
            allotments.doubts(),
            chosen=self._settings.backends or (),
            lacks_agents=not starters.keys() >= set(self.further_ranks),
        )

    def _of_ranks_behind(self, spokesman: int, finding: Finding) -> list[trial.Allotted]:
        pairs = zip(self._views, self._spokesmen, strict=True)
        theirs = [view.variables for view, rank in pairs if rank == spokesman]
        each = zip(self._environments, finding.allotments, strict=False)
        return [allotted for variables, allotted in each if variables in theirs]

    def _look_through(self, starters: Mapping[int, Starter]) -> dict[int, dict[str, Finding]]:
        """All at once, since a vendor's library can take a second to start."""
        sights: dict[int, dict[str, Finding]] = {rank: {} for rank in sorted(starters)}

        def look(rank: int) -> None:
            for route, found in self._found.items():
                if route in self._confined:
                    sights[rank][route] = self._best_route(self._routes[route], starters[rank])
                elif any(found.allotments):  # This agent reads them all, from sysfs.
                    sights[rank][route] = self._delegate(found.backend, starters[rank], True)

        threads = [threading.Thread(target=look, args=(rank,)) for rank in sights]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        return sights

    def _load(self, name: str, target: str) -> Backend | None:
        if name in backends.NAMES:
            return load_backend(name)
        from moneq.agent.discovery import plugin_loader as plugins

        try:
            return within(self._timeout_s(), partial(plugins.load, name, target))
        except (Exception, SystemExit) as error:
            reason = f"cannot load the plug-in {target.rstrip(':')} ({cause(error)})"
            self._load_failures.append(Obstacle(name, reason, FAULT_REMEDY, is_fault=True))
            return None

    def _explore(self, backend: Backend, starter: Starter | None) -> Finding:
        if starter:
            return self._delegate(backend, starter)
        try:
            return trial.explore(
                backend, self._machine, self._environments, self._job_pids, self._timeout_s()
            )
        except NeedsOwnProcess:
            return self._delegate(backend, worker_main.fork)

    def _delegate(self, backend: Backend, starter: Starter, only_allot: bool = False) -> Finding:
        try:
            deputy = Deputy(backend, starter)
        except OSError as error:
            return trial.failed(backend, error)
        self._deputies.append(deputy)
        return deputy.explore(self._settings, self._environments, self._timeout_s(), only_allot)

    def _best_route(self, routes: list[Backend], starter: Starter | None = None) -> Finding:
        """The first route that reads everything, or else the first that reads anything."""
        findings = []
        for backend in routes:
            findings.append(self._explore(backend, starter))
            if findings[-1].is_whole:
                break
        best = max(
            findings,
            key=lambda found: (
                *(found.is_whole, found.measures, bool(found.sources)),
                any(obstacle.sensor for obstacle in found.obstacles),
                any(obstacle.is_fault for obstacle in found.obstacles),
            ),
        )
        self._obstacles += [obstacle for found in findings for obstacle in found.obstacles]
        failed = [found.backend for found in findings if not found.sources]
        self._obstacles += [
            Obstacle(
                backend.name,
                f"not used, since {best.backend.name} reads the same {backend.route_to} counters",
                f"Set MONEQ_BACKENDS={backend.name},proc to try this route.",
            )
            for backend in routes
            if backend is not best.backend and backend not in failed
        ]
        return best

    def _timeout_s(self) -> float:
        return max(round((self._deadline - time.monotonic()) / 2), _SHORTEST_TIMEOUT_S)


def _joined(findings: list[Finding]) -> Finding:
    """What several agents found by one route. Each device goes to the first that reads it."""
    joined = findings[0]
    for more in findings[1:]:
        taken = {s.sensor.device for s in joined.sources}
        names = {s.sensor.name for s in joined.sources}
        joined = joined._replace(
            sources=joined.sources
            + [
                s
                for s in more.sources
                if s.sensor.device not in taken and s.sensor.name not in names
            ],
            obstacles=joined.obstacles
            + [o for o in more.obstacles if not o.sensor or o.sensor.device not in taken],
        )
    return joined


def _marked(finding: Finding, allotments: Allotments) -> Finding:
    return finding._replace(
        sources=[s._replace(sensor=allotments.marked(s.sensor)) for s in finding.sources],
        obstacles=[
            o._replace(sensor=o.sensor and allotments.marked(o.sensor)) for o in finding.obstacles
        ],
    )
