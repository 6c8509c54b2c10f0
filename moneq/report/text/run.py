"""The text of `moneq report`."""

import math
import re

import numpy as np

from moneq.common.text import plural, printable, quantity, share
from moneq.report.text.layout import bullets, join_sections, table
from moneq.report.wording import NO_REGIONS, energy_title, flags, sensor_limits, start_time
from moneq.store.read.arrays import Table
from moneq.store.read.run import Run, counts_by_region
from moneq.store.summary import by_energy, headline

_MAX_NODES = 16
_FITTED = ">Fitted power"
_WITHIN = "Within: a 95% bound on the error from sampling. The sensors' own error is not in it."
# In a sensor's name: a PCI address, or the number of one of several chips.
_DEVICE = re.compile(r"^\w{4}:\w\w:\w\w\.\w(?=/)|(?<=-)\d+(?=/)")


def run_text(run: Run) -> str:
    limits = sensor_limits(run.sensors[["name", "limits"]].tolist())
    tables = _regions(run), _counts(run), _nodes(run), _sensors(run)
    lists = bullets("Sensor limits", limits), bullets("Warnings", run.warnings)
    return join_sections([_heading(run), *tables, *lists])


def _heading(run: Run) -> str:
    lines = [headline(run), f"Command: {run.command}"]
    if start := start_time(run):
        lines.append(f"Started: {start}")
    if len(run.by_kind_j) > 1:
        kinds = (f"{kind} {quantity(joules, 'J')}" for kind, joules in run.by_kind_j.items())
        lines.append(f"By kind: {', '.join(kinds)}")
    return "\n".join(map(printable, lines))


def _regions(run: Run) -> str:
    if not len(run.regions):
        return NO_REGIONS
    rows = [
        [
            region["name"] or '""',
            region["calls"],
            quantity(region["time_s"], "s"),
            quantity(region["energy_j"], "J"),
            _margin(region["uncertainty_j"], region["energy_j"], "J"),
            share(region["energy_j"], run.energy_j),
            quantity(region["self_j"], "J"),
            _fitted(region),
            ", ".join(flags(too_short=region["too_short"], left_open=region["left_open"])),
        ]
        for region in run.regions[by_energy(run)]
    ]
    untagged, of_total = quantity(run.untagged_j, "J"), share(run.untagged_j, run.energy_j)
    rows.append(["(untagged)", "", "", untagged, "", of_total, untagged, "", ""])
    energy = energy_title(">Energy", run.estimated)
    headers = ["Region", ">Calls", ">Time", energy, ">Within", ">Share", ">Self", _FITTED, "Note"]
    if np.isnan(run.regions["fitted_power_w"]).all():
        column = headers.index(_FITTED)
        for cells in (headers, *rows):
            del cells[column]
    return f"{table(headers, rows)}\n{_WITHIN}"


def _counts(run: Run) -> str:
    counted = counts_by_region(run)
    names = list(dict.fromkeys(name for own in counted for name in own))
    rows = []
    for number in by_energy(run):
        cells = [_count(counted[number].get(name, math.nan)) for name in names]
        rows.append([run.regions["name"][number] or '""', *cells])
    return table(("Counts", *(f">{name}" for name in names)), rows) if names else ""


def _count(events: float) -> str:
    return f"{events:.0f}" if events < 1000 else quantity(events, "").strip()


def _margin(margin: float, value: float, unit: str) -> str:
    """Writes a margin as a share, rounded up, unless the value is next to nothing."""
    if not margin < 10 * value:
        return quantity(margin, unit)
    return f"{math.ceil(1000 * margin / value) / 1000:.1%}"


def _fitted(region: np.void) -> str:
    power_w = region["fitted_power_w"]
    if math.isnan(power_w):
        return "-"
    margin = _margin(region["fitted_high_w"] - power_w, power_w, "W")
    return f"{quantity(power_w, 'W')} +/- {margin}"


def _nodes(run: Run) -> str:
    """Lists the nodes, or of a large job those that used the most and the least."""
    shown = np.arange(len(run.nodes))
    if len(shown) > _MAX_NODES:
        ranked = np.argsort(-run.nodes["energy_j"], kind="stable")
        shown = np.concatenate([ranked[: _MAX_NODES // 2], ranked[-_MAX_NODES // 2 :]])
    rows = [
        (
            number,
            node["name"],
            quantity(node["energy_j"], "J"),
            quantity(node["energy_j"] / (node["duration_s"] or math.nan), "W"),
            quantity(node["cpu_time_s"], "s"),
            ", ".join(flags(estimated=node["estimated"], incomplete=not node["complete"])),
        )
        for number, node in zip(shown, run.nodes[shown], strict=True)
    ]
    lines = table((">Node", "Host", ">Energy", ">Mean", ">CPU time", "Note"), rows)
    if hidden := len(run.nodes) - len(shown):
        lines += f"\nThe highest and the lowest. --json has the {plural(hidden, 'other node')}."
    return lines


def _sensors(run: Run) -> str:
    """Lists power and energy first. Other readings get one row for all devices that have them."""
    groups: dict[tuple[object, ...], list[int]] = {}
    has_energy = np.zeros(len(run.sensors), bool)
    has_energy[run.node_sensors["sensor"][~np.isnan(run.node_sensors["energy_j"])]] = True
    for number in np.argsort(~has_energy, kind="stable").tolist():
        sensor = run.sensors[number]
        alike = sensor["backend"], _DEVICE.sub("*", sensor["name"]), sensor["kind"], sensor["unit"]
        groups.setdefault((number,) if has_energy[number] else alike, []).append(number)
    rows = [_sensor_row(run, numbers) for numbers in groups.values()]
    headers = ("Sensor", "Kind", "Counted", ">Nodes", ">Energy", ">Mean", ">Samples", ">Missed")
    lines = table((*headers, ">Gaps"), rows)
    if any(len(set(run.sensors["name"][numbers])) > 1 for numbers in groups.values()):
        lines += "\nA row with * is the mean over several devices. --json has each."
    return lines


def _sensor_row(run: Run, numbers: list[int]) -> tuple[object, ...]:
    sensor, names = run.sensors[numbers[0]], set(run.sensors["name"][numbers])
    name = _DEVICE.sub("*", sensor["name"]) if len(names) > 1 else sensor["name"]
    sums = run.node_sensors[np.isin(run.node_sensors["sensor"], numbers)]
    energy, mean, _ = sensor_figures(sensor, sums)
    counted = "yes, integrated" if sensor["unit"] == "W" else "yes"
    return (
        f"{sensor['backend']}/{name}",
        sensor["kind"],
        counted if sums["counted"].any() else "no",
        len(np.unique(sums["node"])),
        energy,
        mean,
        *(sums[count].sum() for count in ("samples", "missed_ticks", "gaps")),
    )


def sensor_figures(sensor: np.void, sums: Table) -> tuple[str, str, str]:
    """Returns a sensor's energy, mean and peak, each over the nodes on which it is known."""
    unit = "W" if sensor["unit"] == "J" else sensor["unit"]
    energies_j, means = (sums[name][~np.isnan(sums[name])] for name in ("energy_j", "mean"))
    energy = quantity(energies_j.sum() if len(energies_j) else math.nan, "J")
    mean = quantity(means.mean() if len(means) else math.nan, unit)
    return energy, mean, quantity(np.fmax.reduce(sums["peak"]), unit)
