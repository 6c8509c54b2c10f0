"""The page of `moneq roofline --html`."""

from collections.abc import Sequence
from xml.etree.ElementTree import Element

from moneq.analysis.roofline.checks import limits
from moneq.analysis.roofline.peaks import PIPES
from moneq.analysis.roofline.roofline import GroupSummary, Roofline
from moneq.common.text import some_of
from moneq.report.html import shell
from moneq.report.html.roofline_plots import DrawnGroup, roofline_figure
from moneq.report.html.shell import Content, bullets, chart, note, section, swatch, table, tag
from moneq.report.plots import FAINT, PALETTE
from moneq.report.text import roofline as words
from moneq.report.wording import clipped

_MAX_ROWS = 250
_PIPE_COLOURS = dict(zip(PIPES, ("#7cb518", "#3fb1e3", "#27358f", "#c2255c"), strict=True))
_HOW_TO_READ = (
    "Dots are a random few hundred samples, and the histogram below them has all. The dashed line "
    "is the balance, and a triangle is a median. Samples with no DRAM activity are not drawn. "
    "Pseudo-64 has the roof of the FP64 pipe, which several pipes together can pass."
)


def roofline_page(analysis: Roofline, page: shell.PageShell) -> str:
    files = some_of(list(dict.fromkeys(w.key.file for w in analysis.workloads)), quote="")
    source = tag("code", clipped(files, shell.MAX_TEXT_LENGTH))
    heading = tag(
        "header",
        tag("h1", words.roofline_headline(analysis)),
        tag("p.note", source, ". ", words.sample_counts(analysis.total)),
        *(tag("p.note", words.peaks_line(roof)) for roof in analysis.roofs),
        *_mix(analysis.total),
    )
    parts = [heading]
    if analysis.warnings:
        parts.append(section("warnings", "Warnings", bullets(analysis.warnings, "--json")))
    precisions: list[Content] = [table(*words.precision_table(analysis.total)), note(*words.LEGEND)]
    if len(analysis.workloads) == 1:
        precisions += _charts(analysis, "Workload", analysis.workloads)
    parts.append(section("precisions", "By precision", *precisions))
    parts += [_group(analysis, noun, summaries) for noun, summaries in words.groups(analysis)]
    parts.append(
        section("limits", "Limits of the method", bullets(limits(analysis.roofs), "--json"))
    )
    return page.to_html(f"moneq roofline: {clipped(files, 60)}", parts)


def _mix(total: GroupSummary) -> list[Element]:
    bars, keys = [], [tag("h3", "Mix of operations")]
    for pipe, colour in _PIPE_COLOURS.items():
        share = total.flop_share(pipe)
        bars.append(tag("span", style=f"width:{share:.2%};background:{colour}"))
        keys.append(tag("span", swatch(colour), f"{words.TITLES[pipe]} {share:.1%}"))
    return [tag("div.stack", *bars), tag("div.legend", *keys, id="mix")]


def _group(analysis: Roofline, noun: str, summaries: Sequence[GroupSummary]) -> Element:
    cells = words.group_table(analysis, noun, summaries[:_MAX_ROWS])
    rows: list[list[Content]] = [[tag("span.name", name), *rest] for name, *rest in cells.rows]
    rest = len(summaries) - len(rows)
    legend = note(words.GROUP_LEGEND, f"`--json` has the other {rest:,}." if rest else "")
    parts = [table(cells.headers, rows), legend, *_charts(analysis, noun, summaries)]
    return section(f"{noun.lower()}s", f"By {noun.lower()}", *parts)


def _charts(analysis: Roofline, noun: str, summaries: Sequence[GroupSummary]) -> list[Content]:
    pictured = [summary for summary in summaries if summary.distributions]
    drawn = [
        DrawnGroup(words.group_label(analysis, summary, noun), colour, summary)
        for summary, colour in zip(pictured, PALETTE, strict=False)
    ]
    keys = [tag("span", swatch(one.colour), one.label) for one in drawn]
    if rest := sum(summary.count("samples") > 0 for summary in summaries) - len(drawn):
        keys.append(tag("span", f"{rest:,} more are not drawn", style=f"color:{FAINT}"))
    figures = {}
    for measure in ("pseudo64", *PIPES):
        if any(one.summary.active(measure) > 0 for one in drawn):
            plot = chart(roofline_figure(measure, drawn))
            figures[measure] = tag("figure", tag("h3", words.TITLES[measure]), plot)
    if not figures:
        return []
    first = figures.pop("pseudo64")
    return [tag("div.legend", *keys), first, note(_HOW_TO_READ), tag("div.grid", *figures.values())]
