"""The page's table of regions, with a bar for each."""

import math
from xml.etree.ElementTree import Element

import numpy as np

from moneq.common.text import quantity, share
from moneq.report.html.shell import Content, note, section, table, tag
from moneq.report.plots import FAINT, Mark, clipped, estimated
from moneq.store.read.run import Run
from moneq.store.summary import by_energy

_MOST_REGIONS = 250


def regions(run: Run, marks: list[Mark]) -> Element | None:
    title = f"Energy by region{estimated(run)}"
    if not len(run.regions):
        advice = 'No regions. Put `with moneq.tag("name"):` around the parts that matter.'
        return section("regions", title, note(advice)) if run.ranks else None
    order, colours = by_energy(run), {mark.region: mark.colour for mark in marks}
    reach_j = run.regions["energy_j"] + np.nan_to_num(run.regions["uncertainty_j"], posinf=0)
    top_j = float(np.fmax.reduce(reach_j, initial=run.untagged_j))
    rows = [
        _row(run, run.regions[number], colours.get(number, FAINT), top_j)
        for number in order[:_MOST_REGIONS]
    ]
    if rest := order[_MOST_REGIONS:]:
        self_j = run.regions["self_j"][rest].sum()
        rows.append(_remainder(run, f"({len(rest):,} more)", self_j, top_j))
    rows.append(_remainder(run, "(untagged)", run.untagged_j, top_j))
    headers = ("Region", "Note", "", ">Energy", ">Uncertainty", ">Share", ">Self", ">Time")
    return section(
        "regions",
        title,
        table((*headers, ">Calls", ">Fitted power"), rows),
        note(
            "The pale part of a bar is in inner regions, and the rest is the region's self."
            * any(run.regions["self_j"] < 0.999 * run.regions["energy_j"]),
            "The uncertainty is a 95% bound on the error from sampling and sensor steps."
            * _has(run, "uncertainty_j"),
            "Power is fitted, with a 95% interval, for regions too short for the sensors."
            * _has(run, "fitted_power_w"),
            "`moneq report` lists every region." * bool(rest),
        ),
    )


def _has(run: Run, column: str) -> bool:
    return not np.isnan(run.regions[column]).all()


def _row(run: Run, region: np.void, colour: str, top_j: float) -> list[Content]:
    energy_j, uncertainty_j = region["energy_j"], region["uncertainty_j"]
    fitted = [quantity(region[f"fitted_{name}_w"], "W") for name in ("power", "low", "high")]
    flags = [tag("span.flag", f.replace("_", " ")) for f in ("too_short", "left_open") if region[f]]
    return [
        tag("span.name", clipped(region["name"], 160)),
        tag("span", *flags) if flags else None,
        _bar(energy_j, region["self_j"], uncertainty_j, colour, top_j),
        quantity(energy_j, "J"),
        None if math.isnan(uncertainty_j) else f"± {quantity(uncertainty_j, 'J')}",
        share(energy_j, run.energy_j),
        quantity(region["self_j"], "J"),
        quantity(region["time_s"], "s"),
        f"{region['calls']:,}",
        None if math.isnan(region["fitted_power_w"]) else "{} ({} to {})".format(*fitted),
    ]


def _remainder(run: Run, name: str, energy_j: float, top_j: float) -> list[Content]:
    bar, joules = _bar(energy_j, energy_j, math.nan, FAINT, top_j), quantity(energy_j, "J")
    figures = (joules, None, share(energy_j, run.energy_j), joules)
    return [tag("i", name), None, bar, *figures, None, None, None]


def _bar(
    energy_j: float, self_j: float, uncertainty_j: float, colour: str, top_j: float
) -> Element | None:
    if not top_j > 0 or math.isnan(energy_j):
        return None

    def span(start_j: float, end_j: float) -> str:
        return f"left:{start_j / top_j:.2%};width:{(end_j - start_j) / top_j:.2%}"

    whisker = span(max(energy_j - uncertainty_j, 0), energy_j + uncertainty_j)
    return tag(
        "div.bar",
        tag("span.inner", style=f"{span(0, energy_j)};background:{colour}"),
        tag("span", style=f"{span(0, self_j)};background:{colour}"),
        tag("span.whisker", style=whisker) if math.isfinite(uncertainty_j) else None,
    )
