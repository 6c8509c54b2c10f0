"""The text of `moneq roofline`, whose sentences and tables its page has too."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from moneq.analysis.roofline.checks import is_nearly_idle, limits
from moneq.analysis.roofline.peaks import PIPES, TERA, Roof
from moneq.analysis.roofline.roofline import Roofline, Summary
from moneq.analysis.roofline.samples import MEASURES
from moneq.common.text import printable, quantity
from moneq.report.plots import clipped
from moneq.report.text.layout import bullets, page, table

TITLES = dict(zip(MEASURES, ("FP16", "FP32", "FP64", "Tensor", "Pseudo-64"), strict=True))
LEGEND = (
    "Intensities are in FLOP/B, over the samples in which that pipe was active. Below the balance,",
    "a sample is memory-bound. Pseudo-64 counts FP16 as 1/4 and FP32 as 1/2 of an FP64 operation.",
)
GROUP_LEGEND = (
    "The intensity is the median of pseudo-64. Each pipe has its share of the operations."
)
_MOST_ROWS, _MOST_IN_FULL, _NAME_WIDTH = 20, 4, 48
_GIGA = 1e9
_LEFT_OUT = {"dropped": "dropped as idle", "blank": "blank", "mig": "of MIG slices"}


class Table(NamedTuple):
    headers: list[str]
    rows: list[list[str]]


def text(found: Roofline) -> str:
    heading = [headline(found), counts(found.total), *map(peaks, found.roofs)]
    shown = found.workloads if len(found.workloads) <= _MOST_IN_FULL else [found.total]
    parts = []
    for summary in shown:
        title = f"{label(found, summary)}\n" * (len(shown) > 1)
        parts.append(title + table(*by_precision(summary)))
    parts.append("\n".join(LEGEND))
    for noun, summaries in groups(found):
        rest = len(summaries) - _MOST_ROWS
        more = f"\n--json has the other {rest:,}." * (rest > 0)
        parts.append(table(*by_group(found, noun, summaries[:_MOST_ROWS])) + more)
    return page(
        [
            "\n".join(map(printable, heading)),
            bullets("Warnings", found.warnings),
            *parts,
            GROUP_LEGEND * any(groups(found)),
            bullets("Limits of the method", limits(found.roofs)),
        ]
    )


def headline(found: Roofline) -> str:
    total = found.total
    efficiency = f" and {_short(total.flop_per_j / _GIGA)} GFLOP/J" * (total.flop_per_j > 0)
    return "Nearly idle: " * is_nearly_idle(total.totals) + (
        f"{total.memory_bound():.1%} memory-bound and {total.compute_bound():.1%} compute-bound, "
        f"at {_short(total.flop_per_s / TERA)} TFLOP/s a GPU{efficiency}"
    )


def counts(summary: Summary) -> str:
    others = [f"{summary.count(k):,} {words}" for k, words in _LEFT_OUT.items() if summary.count(k)]
    return ", ".join([f"Samples: {summary.count('samples'):,} valid", *others])


def peaks(roof: Roof) -> str:
    rates = ", ".join(f"{TITLES[pipe]} {roof.peak(pipe) / TERA:g}" for pipe in PIPES)
    return (
        f"Peaks of {roof.name}{' (assumed)' * roof.is_assumed}: {rates} TFLOP/s "
        f"(as {roof.tensor.upper()}), {roof.peak('dram') / TERA:g} TB/s"
    )


def groups(found: Roofline) -> Iterator[tuple[str, list[Summary]]]:
    """Those that there is more to say of than the total does."""
    if len(found.workloads) > 1:
        yield "Workload", found.workloads
    if len(found.jobs) > len(found.workloads) or len({job.key.name for job in found.jobs}) > 1:
        yield "Job", found.jobs
    if found.regions:
        yield "Region", found.regions


def label(found: Roofline, summary: Summary, noun: str = "Workload") -> str:
    file, roof, name = summary.key
    place = clipped(file, _NAME_WIDTH)
    if roof and len(found.roofs) > 1:
        place += f", {roof.name}"
    if noun == "Workload":
        return place
    name = "(no job)" if noun == "Job" and not name else clipped(name, _NAME_WIDTH)
    return f"{name} ({place})" if len(found.workloads) > 1 else name


def by_precision(summary: Summary) -> Table:
    roof = summary.key.roof
    headers = ["Pipe", ">Operations", ">Active in", ">25%", ">Median", ">75%", ">Balance"]
    rows = [
        [
            TITLES[measure],
            quantity(summary.flop_share(measure), "1") if measure in PIPES else "",
            quantity(summary.active(measure), "1"),
            *map(_short, summary.quartiles[measure].tolist()),
            _short(roof.balance(measure) if roof else math.nan),
            quantity(summary.memory_bound(measure), "1"),
        ]
        for measure in MEASURES
    ]
    return Table([*headers, ">Memory-bound"], rows)


def by_group(found: Roofline, noun: str, summaries: Sequence[Summary]) -> Table:
    headers = [noun, ">Samples", ">Memory-bound", ">Intensity", *(f">{TITLES[p]}" for p in PIPES)]
    rows = [
        [
            label(found, summary, noun),
            f"{summary.count('samples'):,}",
            quantity(summary.memory_bound(), "1"),
            _short(summary.median("pseudo64")),
            *(quantity(summary.flop_share(pipe), "1") for pipe in PIPES),
            _short(summary.flop_per_s / TERA),
            _short(summary.flop_per_j / _GIGA),
        ]
        for summary in summaries
    ]
    headers += [">TFLOP/s", ">GFLOP/J"]
    if noun == "Workload" and (first := summaries[0].flop_per_j) > 0:
        headers.append(">Against first")
        for row, summary in zip(rows, summaries, strict=True):
            row.append(
                "-" if math.isnan(summary.flop_per_j) else f"{summary.flop_per_j / first:.2f}x"
            )
    return Table(headers, rows)


def _short(value: float) -> str:
    if not math.isfinite(value):
        return "-" if math.isnan(value) else "infinite"
    return f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}"
