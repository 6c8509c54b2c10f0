"""Which sensors a plot draws, and which of them share a line."""

import re
from collections import Counter
from typing import NamedTuple

import numpy as np

from moneq.store.read.run import Run

MOST_LINES = 10
# In the order of their plots.
QUANTITIES = {
    "W": "Power",
    "1": "Utilisation",
    "Hz": "Clocks and counters",
    "degC": "Temperature",
    "B": "Memory",
    "V": "Voltage",
    "A": "Current",
    "rpm": "Fan speed",
}
_NUMBER = re.compile(r"\b\w{4,8}:\w\w:\w\w\.\w\b|\d+")  # A PCI address is one.


class Line(NamedTuple):
    title: str
    kind: str
    device: str
    is_counted: bool
    sensors: list[int]  # Rows of `Run.sensors`.


def lines_by_unit(run: Run) -> dict[str, list[Line]]:
    sums = run.node_sensors
    is_counted = np.isin(np.arange(len(run.sensors)), sums["sensor"][sums["counted"]])
    chosen = {unit: np.flatnonzero(run.sensors["unit"] == unit).tolist() for unit in QUANTITIES}
    drawing = np.unique(sums["sensor"][~np.isnan(sums["energy_j"])])  # Not a limit, that is.
    chosen["W"] = _one_for_each_device(run, drawing.tolist(), is_counted.tolist())
    return {
        unit: _fitted([_line(run, number, bool(is_counted[number])) for number in numbers])
        for unit, numbers in chosen.items()
        if numbers
    }


def _line(run: Run, number: int, is_counted: bool) -> Line:
    backend, name, kind, device = run.sensors[["backend", "name", "kind", "device"]][number]
    return Line(f"{backend}/{name}", kind, device, is_counted, [number])


def _one_for_each_device(run: Run, numbers: list[int], is_counted: list[bool]) -> list[int]:
    """What is counted, and else a back end's first sensor on the device. A counter goes first."""
    sensors = run.sensors[["backend", "device", "name", "unit"]].tolist()
    names: dict[tuple[str, str], str] = {}
    chosen = []
    for number in sorted(numbers, key=lambda n: (not is_counted[n], sensors[n][3] != "J")):
        backend, device, name, _ = sensors[number]
        if names.setdefault((backend, device or name), name) == name or is_counted[number]:
            chosen.append(number)
    return chosen


def _fitted(lines: list[Line]) -> list[Line]:
    """Too many are pooled, the largest family first. None is left out."""
    lines = _joined(lines)
    for family, size in Counter(map(_family, lines)).most_common(MOST_LINES):
        if len(lines) > MOST_LINES and size > 1:
            lines = _joined(
                [line._replace(title=family) if _family(line) == family else line for line in lines]
            )
    if len(lines) <= MOST_LINES:
        return lines
    kept, rest = lines[: MOST_LINES - 1], lines[MOST_LINES - 1 :]
    return kept + _joined([line._replace(title="all others", kind="other") for line in rest])


def _family(line: Line) -> str:
    return _NUMBER.sub("*", line.title)


def _joined(lines: list[Line]) -> list[Line]:
    by_title: dict[str, list[Line]] = {}
    for line in lines:
        by_title.setdefault(line.title, []).append(line)
    return [
        alike[0]._replace(
            is_counted=any(line.is_counted for line in alike),
            sensors=[number for line in alike for number in line.sensors],
        )
        for alike in by_title.values()
    ]
