"""The text of `moneq compare`."""

from moneq.analysis.compare.comparison import Change, Comparison, Side, Spread
from moneq.common.text import plural, printable, quantity, share, some_of
from moneq.report.text.layout import bullets, page, table

_MOST_REGIONS = 12
_QUANTITIES = {
    "energy_j": ("Energy", "J"),
    "time_s": ("Time", "s"),
    "power_w": ("Mean power", "W"),
    "edp_js": ("Energy x delay", "Js"),
}
_SPREAD = (
    "SD is the standard deviation over a side's runs. The true change lies within the margin at\n"
    "95% confidence. A region's margin is at least its uncertainty from sampling."
)
_NO_SPREAD = "One run a side shows no spread. Give three or more to tell a change from noise."


def text(comparison: Comparison) -> str:
    hidden = len(comparison.regions) - _MOST_REGIONS
    rest = f"The largest changes in joules. --json has {plural(hidden, 'other region')}.\n"
    return page(
        [
            _heading(comparison),
            *(_table(comparison, key) for key in _QUANTITIES),
            rest * (hidden > 0) + (_SPREAD if _has_spread(comparison) else _NO_SPREAD),
            bullets("Warnings", comparison.warnings),
        ]
    )


def outcome(comparison: Comparison) -> str:
    """What became of the total energy."""
    energy, limit = comparison.total.energy_j, comparison.fail_over
    change = energy.change or 0.0
    words = f"total {'estimated ' * comparison.estimated}energy "
    words += f"{'rose' if change > 0 else 'fell'} by {abs(change):.2%}" if change else "is the same"
    if energy.margin is not None:
        words += f", {'beyond' if energy.stands_out else 'within'} the noise of {energy.margin:.2%}"
    if limit is not None:
        words += f". That is {'not ' * (not comparison.failed)}over the limit of {limit * 100:+g}%"
    return f"{words}."


def _has_spread(comparison: Comparison) -> bool:
    return comparison.total.energy_j.margin is not None


def _heading(comparison: Comparison) -> str:
    sentence = outcome(comparison)
    lines = [
        sentence[0].upper() + sentence[1:],
        f"Baseline: {_side(comparison.baseline)}",
        f"New:      {_side(comparison.new)}",
        f"Covers:   {comparison.covers}",
    ]
    return "\n".join(map(printable, lines))


def _side(side: Side) -> str:
    def sizes(counts: list[int], noun: str) -> str:
        return f"{counts[0]} to " * (len(counts) > 1) + plural(counts[-1], noun)

    size = f"{sizes(side.nodes, 'node')}, {sizes(side.ranks, 'rank')}"
    return f"{plural(len(side.files), 'run')} on {size} ({some_of(side.files, quote='')})"


def _table(comparison: Comparison, key: str) -> str:
    title, unit = _QUANTITIES[key]
    is_of_energy = key != "time_s"
    changes = [("(total)", getattr(comparison.total, key), False)]
    changes += [
        (region.name or '""', getattr(region, key), region.too_short and is_of_energy)
        for region in comparison.regions[:_MOST_REGIONS]
    ]
    if key == "energy_j" and comparison.regions:
        changes.append(("(untagged)", comparison.untagged_j, False))
    runs = len(comparison.baseline.files) + len(comparison.new.files)
    rows = [
        (
            name,
            *_cells(change.baseline, unit),
            *_cells(change.new, unit),
            "-" if change.change is None else f"{change.change:+.1%}",
            "-" if change.margin is None else f"{change.margin:.1%}",
            ", ".join(filter(None, [*_verdict(change, runs), "too short" * is_short])),
        )
        for name, change, is_short in changes
    ]
    title += " (estimated)" * (comparison.estimated and is_of_energy)
    headers = (title, ">Baseline", ">SD", ">New", ">SD", ">Change", ">Margin", "Verdict")
    shown = range(len(headers)) if _has_spread(comparison) else (0, 1, 3, 5, 7)
    return table([headers[i] for i in shown], ([row[i] for i in shown] for row in rows))


def _cells(spread: Spread | None, unit: str) -> tuple[str, str]:
    if not spread:
        return "-", "-"
    stdev = "-" if spread.stdev is None else share(spread.stdev, spread.mean)
    return quantity(spread.mean, unit), stdev


def _verdict(change: Change, runs: int) -> list[str]:
    if not change.baseline or not change.new:
        return ["baseline only" if change.baseline else "new only" if change.new else ""]
    found = change.baseline.runs + change.new.runs
    noise = "within uncertainty" if change.margin is None else "within noise"
    way = "higher" if (change.change or 0) > 0 else "lower"
    return [
        {True: way, False: noise, None: "cannot tell"}[change.stands_out],
        f"in {found} of {runs} runs" * (found < runs),
    ]
