"""The perf events that a user can name, as perf names them, and the CPUs' frequency."""

import re

from moneq.backends.machine import Machine
from moneq.backends.probes import JobEvent, JobFrequency

FREQUENCY = "frequency"
MAX_EVENTS = 16

_HARDWARE, _SOFTWARE, _CACHE, _RAW = 0, 1, 3, 4
# These are in the order of their numbers in linux/perf_event.h.
_GENERIC = {
    _HARDWARE: "cycles instructions cache-references cache-misses branches branch-misses "
    "bus-cycles stalled-cycles-frontend stalled-cycles-backend ref-cycles",
    _SOFTWARE: "cpu-clock task-clock page-faults context-switches cpu-migrations minor-faults "
    "major-faults",
}
_CACHES = ("L1-dcache", "L1-icache", "LLC", "dTLB", "iTLB", "branch", "node")
_ACCESSES = {"load": "loads", "store": "stores", "prefetch": "prefetches"}


def _named_events() -> dict[str, JobEvent]:
    # These happen nowhere else. The rest leave the kernel out, so that all users count alike.
    in_kernel = ("context-switches", "cpu-migrations")
    events = {}
    for pmu, names in _GENERIC.items():
        for config, name in enumerate(names.split()):
            events[name] = JobEvent(pmu, config, name in in_kernel)
    for cache_id, cache in enumerate(_CACHES):
        for access_id, (access, accesses) in enumerate(_ACCESSES.items()):
            config = cache_id | access_id << 8
            events[f"{cache}-{accesses}"] = JobEvent(_CACHE, config, False)
            events[f"{cache}-{access}-misses"] = JobEvent(_CACHE, config | 1 << 16, False)
    return events


_EVENTS = _named_events()
_SPELLINGS = {name.lower(): name for name in _EVENTS} | {
    "cpu-cycles": "cycles",
    "branch-instructions": "branches",
    "faults": "page-faults",
    "cs": "context-switches",
    "migrations": "cpu-migrations",
}


def canonical(name: str) -> str | None:
    """Returns perf's own spelling of an event's name, or None if there is no such event."""
    name = name.lower().replace("_", "-")
    return name if re.fullmatch("r[0-9a-f]{1,16}", name) else _SPELLINGS.get(name)


def probe(name: str) -> JobEvent:
    """Returns the probe of the event that has this canonical name."""
    return _EVENTS.get(name) or JobEvent(_RAW, int(name[1:], 16), False)


def frequency(machine: Machine) -> JobFrequency:
    return JobFrequency(machine.path("/sys/devices/system/cpu"))
