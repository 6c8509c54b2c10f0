"""Finds the node's power limits, and which of them are this job's to set."""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from moneq.backends.contract import WHOLE, Allotment, Backend, Limit, Unavailable, load_backend
from moneq.backends.machine import Machine
from moneq.common.errors import cause
from moneq.common.gpu_visibility import own_view
from moneq.common.timeout import within
from moneq.settings import Settings

_BACKENDS = ("powercap", "nvml", "rocm_smi", "amd_smi")
_TIMEOUT_S = 15.0


class Found(NamedTuple):
    backend: str
    limit: Limit
    is_ours: bool  # False for a GPU that this process may not use.
    is_shared: bool

    @property
    def title(self) -> str:
        return f"{self.backend}/{self.limit.name}"

    def watts(self, counts: int | None) -> float | None:
        return None if counts is None else round(counts * self.limit.watts_per_count, 6)


class Search(NamedTuple):
    found: list[Found]
    unavailable: dict[str, Unavailable]  # By back end.


def search(settings: Settings) -> Search:
    machine, result = Machine(settings), Search([], {})
    machine.may_load_libraries = True
    variables = own_view(settings.sysroot).variables
    routes = set()
    for name in _BACKENDS:
        backend = load_backend(name)
        if backend.route in routes or name not in (settings.backends or _BACKENDS):
            continue
        try:
            result.found.extend(within(_TIMEOUT_S, partial(_limits, backend, machine, variables)))
            routes.add(backend.route)
        except Unavailable as error:
            result.unavailable[name] = error
        except OSError as error:
            result.unavailable[name] = Unavailable(
                cause(error), backend.failure_remedy, is_fault=True
            )
    return result


def _limits(backend: Backend, machine: Machine, variables: Mapping[str, str]) -> list[Found]:
    limits = list(backend.power_limits(machine))
    if not limits:
        raise Unavailable("its devices show no power limit", "Not every model has one.")
    allotments, found = backend.allot(machine, variables), []
    for limit in limits:
        own = allotments.get(limit.device, Allotment((WHOLE,)))
        found.append(Found(backend.name, limit, bool(own.usable), own.is_shared))
    return found
