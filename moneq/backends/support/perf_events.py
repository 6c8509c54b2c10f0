"""The perf events that a user can name, as perf names them, and the CPUs' frequency."""

import re

from moneq.backends.machine import Machine
from moneq.backends.probes import JobEvent, JobFrequency

FREQUENCY = "frequency"
MOST_EVENTS = 16

_HARDWARE, _SOFTWARE, _CACHE, _RAW = 0, 1, 3, 4
# In the order of their numbers in linux/perf_event.h.
_GENERIC = {
    _HARDWARE: (
        *("cycles", "instructions", "cache-references", "cache-misses", "branches"),
        *("branch-misses", "bus-cycles", "stalled-cycles-frontend", "stalled-cycles-backend"),
        "ref-cycles",
    ),
    _SOFTWARE: (
        *("cpu-clock", "task-clock", "page-faults", "context-switches", "cpu-migrations"),
        *("minor-faults", "major-faults"),
    ),
}
_CACHES = ("L1-dcache", "L1-icache", "LLC", "dTLB", "iTLB", "branch", "node")
_ACCESSES = (
    *(("loads", "load-misses"), ("stores", "store-misses")),
    ("prefetches", "prefetch-misses"),
)
_CODES = {
    **{name: (pmu, code) for pmu, names in _GENERIC.items() for code, name in enumerate(names)},
    **{
        f"{cache}-{word}": (_CACHE, place | access << 8 | is_miss << 16)
        for place, cache in enumerate(_CACHES)
        for access, words in enumerate(_ACCESSES)
        for is_miss, word in enumerate(words)
    },
}
_SPELLINGS = {name.lower(): name for name in _CODES} | {
    "cpu-cycles": "cycles",
    "branch-instructions": "branches",
    "faults": "page-faults",
    "cs": "context-switches",
    "migrations": "cpu-migrations",
}
# These happen nowhere else. The rest leave the kernel out, so that all users count alike.
_IN_KERNEL = ("context-switches", "cpu-migrations")


def canonical(name: str) -> str | None:
    name = name.lower().replace("_", "-")
    return name if re.fullmatch("r[0-9a-f]{1,16}", name) else _SPELLINGS.get(name)


def probe(name: str) -> JobEvent:
    pmu, config = _CODES.get(name) or (_RAW, int(name[1:], 16))
    return JobEvent(pmu, config, name in _IN_KERNEL)


def frequency(machine: Machine) -> JobFrequency:
    return JobFrequency(machine.path("/sys/devices/system/cpu"))
