"""The ways in which the sampler can get a number. Each has a `path`, for messages."""

from collections.abc import Callable
from typing import NamedTuple


class TextNumber(NamedTuple):
    """The sum of these blank-separated integer fields on a file's first line."""

    path: str
    fields: tuple[int, ...] = (0,)


class TableCell(NamedTuple):
    """One integer of a text file that is read once in a sample, for all its cells."""

    path: str
    line: int
    field: int = 0


class TableWord(NamedTuple):
    """An unsigned little-endian integer of a binary file, which is read like a table of text."""

    path: str
    head: bytes  # How the file starts while it has this layout.
    offset: int
    size: int


class MarkedLine(NamedTuple):
    """In a text file of lines such as `1: 1700Mhz *`, the number on the line with the star."""

    path: str


class ScanFile(NamedTuple):
    """A line `VALUE UNIT [MICROSECONDS us]`, which a controller rewrites along with others."""

    path: str
    counter_path: str  # Changes with each scan.
    startup_path: str  # Changes when the controller restarts.


class FileBits(NamedTuple):
    """The low bits of the 64-bit word at an offset in a file."""

    path: str
    offset: int
    bits: int


class PerfCounter(NamedTuple):
    """A perf event on one CPU. `path` is the event's file."""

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


class JobEvent(NamedTuple):
    """A perf event of the ranks and their descendants, scaled for multiplexing."""

    pmu: int
    config: int
    in_kernel: bool
    path: str = "perf_event_open"


class JobFrequency(NamedTuple):
    """The mean kHz of the CPUs that the ranks may use. `path` is the folder of all CPUs."""

    path: str

    def file(self, cpu: int) -> str:
        return f"{self.path}/cpu{cpu}/cpufreq/scaling_cur_freq"


class PowerModel(NamedTuple):
    """Watts as a sum of terms. Each input comes with the range in which the model holds."""

    counters: tuple[tuple[JobEvent, float, float], ...]
    frequency: tuple[JobFrequency, float, float] | tuple[()]
    # A coefficient, the place of a counter or -1, and the frequency's exponent.
    terms: tuple[tuple[float, int, int], ...]


class Modelled(NamedTuple):
    """A model's microjoules so far, or else its nanoseconds of extrapolation."""

    path: str
    model: PowerModel
    is_energy: bool


class Window(NamedTuple):
    """For a call that gives the means between two samples, which `take(device, sample)` takes."""

    take: int
    device: int
    samples: tuple[int, int]
    offset: int  # Where their handles go in the call's memory.
    shortest_ns: int


class Out(NamedTuple):
    """As an argument of a `Call`: a pointer into that call's memory."""

    offset: int = 0


class Call(NamedTuple):
    """A C function that returns 0 on success. It is called once in a sample, for all its fields."""

    name: str
    address: int
    arguments: tuple[int | Out, ...]
    memory: bytes = bytes(8)  # What it finds there each time.
    parent: "Call | None" = None  # The handle that this one writes goes before `arguments`.
    free: int = 0  # The address of the function that releases the handle which this call writes.
    final_codes: tuple[int, ...] = ()  # They say that the device is gone for good.
    window: Window | None = None


class Field(NamedTuple):
    """A number in a call's memory. `code` is its type as in `struct`, one of BHIiQqfd."""

    call: Call
    code: str
    offset: int = 0

    @property
    def path(self) -> str:
        return self.call.name


class Element(NamedTuple):
    """One of an array of 64-bit integers in a call's memory, if its index is below the count."""

    call: Call
    offset: int
    index_field: Field
    count_field: Field

    @property
    def path(self) -> str:
        return self.call.name


class Product(NamedTuple):
    first: TextNumber
    second: TextNumber

    @property
    def path(self) -> str:
        return f"{self.first.path} and {self.second.path}"


class Checked(NamedTuple):
    """A value that holds only while its status is from `lowest` to `highest`."""

    value: "TableCell | Field | Checked"
    status: TableCell | Field
    lowest: int
    highest: int

    @property
    def path(self) -> str:
        return self.value.path


class Fresh(NamedTuple):
    """A cached value, which holds for `patience_s` after its time stamp last changed."""

    value: Checked
    stamp: Field
    patience_s: float

    @property
    def path(self) -> str:
        return self.value.path


class Rate(NamedTuple):
    """A counter's counts per second, by a clock of its device that ticks every `tick_ns`."""

    counter: TableWord | Field
    clock: TableWord | Field
    tick_ns: float

    @property
    def path(self) -> str:
        return self.counter.path


class Elsewhere(NamedTuple):
    """What is left of a probe that another process reads."""

    path: str


Probe = (
    TextNumber
    | TableCell
    | TableWord
    | MarkedLine
    | ScanFile
    | FileBits
    | PerfCounter
    | JobCpuTime
    | JobMemory
    | JobEvent
    | JobFrequency
    | Modelled
    | Field
    | Element
    | Product
    | Checked
    | Fresh
    | Rate
    | Elsewhere
    | Callable[[], float]
)


def origin(probe: object) -> str:
    """Returns what a probe reads, for messages."""
    return str(getattr(probe, "path", None) or getattr(probe, "__name__", "its function"))
