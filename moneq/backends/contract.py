"""What a back end declares. Reading, unwrapping and storing belong to the sampler."""

from collections.abc import Iterator
from typing import NamedTuple

from moneq.backends.machine import Machine


class TextNumber(NamedTuple):
    """The sum of these blank-separated integer fields on a file's first line."""

    path: str
    fields: tuple[int, ...] = (0,)


class FileBits(NamedTuple):
    """The low bits of the 64-bit word at an offset in a file."""

    path: str
    offset: int
    bits: int


class PerfCounter(NamedTuple):
    """A perf event on one CPU. `path` is the event's file, for messages."""

    path: str
    pmu: int
    config: int
    cpu: int


class JobCpuTime(NamedTuple):
    """Nanoseconds of CPU time used by the ranks and their descendants."""

    path: str = "/proc"


class JobMemory(NamedTuple):
    """Bytes resident in the ranks and their descendants."""

    path: str = "/proc"


Probe = TextNumber | FileBits | PerfCounter | JobCpuTime | JobMemory


class Sensor(NamedTuple):
    """One quantity. Of several with one name in a back end, the first that reads is used."""

    name: str
    kind: str  # node, cpu, memory, gpu or other
    unit: str  # J, W, V, A, degC, Hz, B, rpm or 1
    probe: Probe
    scale: float  # `unit` per raw count. For a counter not in joules, `unit` times seconds.
    is_counter: bool = False  # If it is not in joules, its rate is what is recorded.
    wraps_at: int | None = None  # The raw value at which a counter is 0 again.
    resolution: float | None = None  # The smallest step in `unit`, if that is not `scale`.
    device: str = ""  # The hardware, named alike by every back end that reaches it.
    part_of: str = ""  # The device whose energy includes this one's.
    is_summable: bool = True  # False if its overlap with other sensors is not known.
    limits: str = ""  # What a user should know before trusting it.

    @property
    def is_energy(self) -> bool:
        return self.unit in ("J", "W")


class Unavailable(Exception):
    """A back end has nothing to offer on this machine."""

    def __init__(self, reason: str, remedy: str) -> None:
        super().__init__(reason)
        self.reason = reason
        self.remedy = remedy


class Backend:
    name: str
    refresh_s: float  # How often the hardware updates its values.
    route_to = ""  # Back ends that reach the same counters share this, and one of them is used.
    is_estimate = False
    access_remedy = "Ask your administrator for read access."

    def discover(self, machine: Machine) -> Iterator[Sensor]:
        """Yield the sensors that exist, readable or not, or raise `Unavailable`."""
        raise NotImplementedError
