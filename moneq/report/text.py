"""The text of `moneq report`."""

import math
from datetime import datetime, timezone

import numpy as np

from moneq.report.layout import bullets, page, table
from moneq.report.sensors import limits
from moneq.store.run import Run
from moneq.store.wording import by_energy, headline, plural, printable, quantity, share

_MOST_NODES = 16


def text(run: Run) -> str:
    return page(
        [
            _heading(run),
            _regions(run),
            _nodes(run),
            _sensors(run),
            bullets("Sensor limits", limits(run.sensors[["name", "limits"]].tolist())),
            bullets("Warnings", run.warnings),
        ]
    )


def _energy_header(run: Run) -> str:
    return ">Energy (estimated)" if run.estimated else ">Energy"


def _power(energy_j: float, time_s: float) -> str:
    return quantity(energy_j / time_s if time_s else math.nan, "W")


def _heading(run: Run) -> str:
    lines = [headline(run), f"Command: {run.command}"]
    if not math.isnan(run.start_unix_s):
        start = datetime.fromtimestamp(run.start_unix_s, timezone.utc)
        lines.append(f"Started: {start:%Y-%m-%d %H:%M:%S} UTC")
    if len(run.by_kind_j) > 1:
        kinds = (f"{kind} {quantity(joules, 'J')}" for kind, joules in run.by_kind_j.items())
        lines.append(f"By kind: {', '.join(kinds)}")
    return "\n".join(map(printable, lines))


def _regions(run: Run) -> str:
    if not len(run.regions):
        return 'No regions. Put `with moneq.tag("name"):` around the parts that matter.'
    rows = [
        (
            region["name"] or '""',
            region["calls"],
            quantity(region["time_s"], "s"),
            quantity(region["energy_j"], "J"),
            share(region["energy_j"], run.energy_j),
            quantity(region["self_j"], "J"),
            ", ".join(
                flag.replace("_", " ") for flag in ("too_short", "left_open") if region[flag]
            ),
        )
        for region in run.regions[by_energy(run)]
    ]
    untagged = quantity(run.untagged_j, "J")
    rows.append(("(untagged)", "", "", untagged, share(run.untagged_j, run.energy_j), untagged, ""))
    return table(
        ("Region", ">Calls", ">Time", _energy_header(run), ">Share", ">Self", "Note"), rows
    )


def _nodes(run: Run) -> str:
    """Of a large job, those that used the most and the least."""
    shown = np.arange(len(run.nodes))
    if len(shown) > _MOST_NODES:
        ranked = np.argsort(-run.nodes["energy_j"], kind="stable")
        shown = np.concatenate([ranked[: _MOST_NODES // 2], ranked[-_MOST_NODES // 2 :]])
    rows = [
        (
            number,
            node["name"],
            quantity(node["energy_j"], "J"),
            _power(node["energy_j"], node["duration_s"]),
            quantity(node["cpu_time_s"], "s"),
            ", ".join(
                ["estimated"] * int(node["estimated"]) + ["incomplete"] * (not node["complete"])
            ),
        )
        for number, node in zip(shown, run.nodes[shown], strict=True)
    ]
    lines = table((">Node", "Host", ">Energy", ">Mean", ">CPU time", "Note"), rows)
    if hidden := len(run.nodes) - len(shown):
        lines += f"\nThe highest and the lowest. --json has the {plural(hidden, 'other node')}."
    return lines


def _sensors(run: Run) -> str:
    rows = []
    for number, sensor in enumerate(run.sensors):
        sums = run.node_sensors[run.node_sensors["sensor"] == number]
        means = sums["mean"][~np.isnan(sums["mean"])]
        unit = "W" if sensor["unit"] == "J" else sensor["unit"]
        rows.append(
            (
                f"{sensor['backend']}/{sensor['name']}",
                sensor["kind"],
                "yes" if sums["counted"].any() else "no",
                len(sums),
                quantity(sums["energy_j"].sum(), "J"),
                quantity(means.mean() if len(means) else math.nan, unit),
                *(sums[count].sum() for count in ("samples", "missed_ticks", "gaps")),
            )
        )
    headers = ("Sensor", "Kind", "Counted", ">Nodes", ">Energy", ">Mean", ">Samples", ">Missed")
    return table((*headers, ">Gaps"), rows) if rows else ""
