"""The page of `moneq report --html`."""

import math
from datetime import datetime, timezone
from xml.etree.ElementTree import Element

import numpy as np

from moneq.analysis.overview.overview import Tracker, overview
from moneq.common.text import quantity, share
from moneq.report.html.nodes import nodes
from moneq.report.html.regions import regions
from moneq.report.html.shell import Content, Frame, note, section, table, tag
from moneq.report.html.timelines import timelines
from moneq.report.plots import clipped, kind_colour, marks
from moneq.report.text.sensors import fine, limits
from moneq.store.read.run import Run, Table
from moneq.store.summary import headline

_MOST_SENSORS = 250
_MOST_BULLETS, _LONGEST_TEXT = 100, 2000


def page(run: Run, track: Tracker = iter) -> str:
    frame = Frame("timelines.js")
    view = overview(run, track)
    marked = marks(run, view)
    return frame.around(
        f"moneq: {clipped(run.command, 60)}",
        [
            _heading(run),
            section("warnings", "Warnings", _bullets(run.warnings)) if run.warnings else None,
            regions(run, marked),
            timelines(run, view, marked),
            nodes(run, view),
            _sensors(run),
        ],
    )


def _heading(run: Run) -> Element:
    started = ""
    if not math.isnan(run.start_unix_s):
        start = datetime.fromtimestamp(run.start_unix_s, timezone.utc)
        started = f", started {start:%Y-%m-%d %H:%M:%S} UTC"
    return tag(
        "header",
        tag("h1", headline(run)),
        tag("p.note", tag("code", clipped(run.command, _LONGEST_TEXT)), started),
        *(tag("p.doubt", tag("span.flag", flag), text) for flag, text in _doubts(run).items()),
        *_kinds(run),
    )


def _doubts(run: Run) -> dict[str, str]:
    doubts = {}
    if run.estimated:
        count = f"{run.nodes['estimated'].sum():,} of {len(run.nodes):,} nodes"
        doubts["Estimated"] = f"Power was not measured on {count}. Do not publish it as measured."
    if run.missing:
        doubts[f"Missing {', '.join(run.missing)}"] = "The total lacks that energy."
    if not run.complete:
        doubts["Incomplete"] = "The figures cover only part of the run. The warnings say why."
    return doubts


def _kinds(run: Run) -> list[Content]:
    if not run.energy_j > 0:
        return []
    bars, keys = [], [tag("h3", "Energy by kind")]
    for kind, energy_j in run.by_kind_j.items():
        colour = kind_colour(kind)
        bars.append(tag("span", style=f"width:{energy_j / run.energy_j:.2%};background:{colour}"))
        figures = f"{kind} {quantity(energy_j, 'J')} ({share(energy_j, run.energy_j)})"
        keys.append(tag("span", tag("span.swatch", style=f"color:{colour}"), figures))
    return [tag("div.stack", *bars), tag("div.legend", *keys, id="kinds")]


def _bullets(texts: list[str]) -> Element:
    items = [tag("li", clipped(text, _LONGEST_TEXT)) for text in texts[:_MOST_BULLETS]]
    if rest := texts[_MOST_BULLETS:]:
        items.append(tag("li", note(f"`moneq report` has {len(rest):,} more.")))
    return tag("ul", *items)


def _sensors(run: Run) -> Element | None:
    """What is counted comes first, and then the other power and energy."""
    sums, alike = run.node_sensors, dict[tuple[str, ...], int]()
    keys = run.sensors[["backend", "name", "kind", "unit"]].tolist()
    firsts = np.array([alike.setdefault(key, n) for n, key in enumerate(keys)], int)[sums["sensor"]]
    order = list(dict.fromkeys(firsts[np.lexsort((np.isnan(sums["energy_j"]), ~sums["counted"]))]))
    if not order:
        return None
    rows = [_sensor_row(run.sensors[n], sums[firsts == n]) for n in order[:_MOST_SENSORS]]
    headers = ("Sensor", "Kind", "Counted", ">Nodes", ">Energy", ">Mean", ">Peak", ">Updates")
    caveats, rest = limits(run.sensors[["name", "limits"]].tolist()), len(order) - len(rows)
    return section(
        "sensors",
        "Sensors",
        table((*headers, ">Resolution", ">Missed", ">Gaps"), rows),
        note(f"`moneq report --json` has the other {rest:,}." * (rest > 0)),
        *([tag("h3", "Limits"), _bullets(caveats)] if caveats else []),
    )


def _sensor_row(sensor: np.void, sums: Table) -> list[Content]:
    unit = "W" if sensor["unit"] == "J" else sensor["unit"]
    energies_j, means = (sums[name][~np.isnan(sums[name])] for name in ("energy_j", "mean"))
    steps = ((sensor["refresh_s"], "s"), (sensor["resolution"], sensor["unit"]))
    return [
        tag("span.name", clipped(f"{sensor['backend']}/{sensor['name']}", 120)),
        sensor["kind"],
        "yes" if sums["counted"].any() else "no",
        f"{len(sums):,}",
        quantity(energies_j.sum() if len(energies_j) else math.nan, "J"),
        quantity(means.mean() if len(means) else math.nan, unit),
        quantity(np.fmax.reduce(sums["peak"]), unit),
        *(fine(step if step > 0 else None, step_unit) for step, step_unit in steps),
        *(f"{sums[count].sum():,}" for count in ("missed_ticks", "gaps")),
    ]
