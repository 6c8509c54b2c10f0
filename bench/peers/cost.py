"""What each tool costs the program that it measures."""

from collections.abc import Callable, Iterator
from statistics import median

from support.results import ResultTable

from peers.comparison import Measure, compare
from peers.inside.job import Job

NOTE = """\
Each cell is the median, and half the range as a share of it. Four planted RAPL files.
perun samples at 100 ms or slower. Zeus and pyJoules read at a region's edges, and take no samples.
jpwr takes about two samples for each tick, and starts a process for each region.\
"""


def _in_units(scale: float) -> Callable[[list[float]], str]:
    def cell(values: list[float]) -> str:
        middle = median(values)
        shown = middle * scale
        number = f"{shown:,.0f}" if shown >= 100 else f"{shown:.3g}"
        if len(values) == 1 or not middle:
            return number
        return f"{number} ±{(max(values) - min(values)) / 2 / abs(middle):.0%}"

    return cell


def _watched(interval_s: float) -> Job:
    return Job("watched", interval_s=interval_s)


MICRO, MILLI, MEBI, PERCENT = map(_in_units, (1e6, 1e3, 2**-20, 100))
MEASURES = (
    Measure("CPU per sample at 1 ms, µs", _watched(0.001), "sample_s", MICRO, needs_samples=True),
    Measure("CPU per sample at 10 ms, µs", _watched(0.01), "sample_s", MICRO, needs_samples=True),
    Measure("CPU per sample at 100 ms, µs", _watched(0.1), "sample_s", MICRO, needs_samples=True),
    Measure("CPU per tag pair, µs", Job("tags"), "pair_s", MICRO),
    Measure("Import, start and stop, ms", _watched(0.1), "start_stop_s", MILLI),
    Measure("Memory added, MiB", _watched(0.1), "added_bytes", MEBI),
    Measure("1 kHz ticks, GIL held, %", _watched(0.001), "delivered", PERCENT, needs_samples=True),
)


def cost_tables(rounds: int) -> Iterator[ResultTable]:
    """Makes as many of the rounds as fit in the budget, and one at least."""
    yield compare("Cost beside the peers", MEASURES, NOTE, rounds, budget_s=200)
