"""The page of `moneq roofline --html`."""

from collections.abc import Sequence
from xml.etree.ElementTree import Element

from moneq.analysis.roofline.checks import limits
from moneq.analysis.roofline.peaks import PIPES
from moneq.analysis.roofline.roofline import Roofline, Summary
from moneq.common.text import some_of
from moneq.report.html.roofline_plots import Drawn, figure
from moneq.report.html.shell import Content, Frame, chart, note, section, table, tag
from moneq.report.plots import FAINT, REGION_COLOURS, clipped
from moneq.report.text import roofline as words

_MOST_ROWS, _MOST_BULLETS, _LONGEST_TEXT = 250, 100, 2000
_PIPE_COLOURS = dict(zip(PIPES, ("#7cb518", "#3fb1e3", "#27358f", "#c2255c"), strict=True))
_HOW_TO_READ = (
    "Dots are a random few hundred samples, and the histogram below them has all. The dashed line "
    "is the balance, and a triangle is a median. Samples with no DRAM activity are not drawn. "
    "Pseudo-64 has the roof of the FP64 pipe, which several pipes together can pass."
)


def page(found: Roofline, frame: Frame) -> str:
    files = some_of(list(dict.fromkeys(w.key.file for w in found.workloads)), quote="")
    heading = tag(
        "header",
        tag("h1", words.headline(found)),
        tag("p.note", tag("code", clipped(files, _LONGEST_TEXT)), ". ", words.counts(found.total)),
        *(tag("p.note", words.peaks(roof)) for roof in found.roofs),
        *_mix(found.total),
    )
    is_alone = len(found.workloads) == 1
    return frame.around(
        f"moneq roofline: {clipped(files, 60)}",
        [
            heading,
            section("warnings", "Warnings", _bullets(found.warnings)) if found.warnings else None,
            section(
                "precisions",
                "By precision",
                table(*words.by_precision(found.total)),
                note(*words.LEGEND),
                *(_charts(found, "Workload", found.workloads) if is_alone else ()),
            ),
            *(_group(found, noun, summaries) for noun, summaries in words.groups(found)),
            section("limits", "Limits of the method", _bullets(limits(found.roofs))),
        ],
    )


def _mix(total: Summary) -> list[Element]:
    bars, keys = [], [tag("h3", "Mix of operations")]
    for pipe, colour in _PIPE_COLOURS.items():
        share = total.flop_share(pipe)
        bars.append(tag("span", style=f"width:{share:.2%};background:{colour}"))
        keys.append(tag("span", _swatch(colour), f"{words.TITLES[pipe]} {share:.1%}"))
    return [tag("div.stack", *bars), tag("div.legend", *keys, id="mix")]


def _group(found: Roofline, noun: str, summaries: Sequence[Summary]) -> Element:
    headers, cells = words.by_group(found, noun, summaries[:_MOST_ROWS])
    rows: list[list[Content]] = [[tag("span.name", name), *rest] for name, *rest in cells]
    rest = len(summaries) - len(rows)
    return section(
        f"{noun.lower()}s",
        f"By {noun.lower()}",
        table(headers, rows),
        note(
            words.GROUP_LEGEND,
            f"`--json` has the other {rest:,}." * (rest > 0),
        ),
        *_charts(found, noun, summaries),
    )


def _charts(found: Roofline, noun: str, summaries: Sequence[Summary]) -> list[Content]:
    pictured = [summary for summary in summaries if summary.pictures]
    drawn = [
        Drawn(words.label(found, summary, noun), colour, summary)
        for summary, colour in zip(pictured, REGION_COLOURS, strict=False)
    ]
    keys = [tag("span", _swatch(one.colour), one.label) for one in drawn]
    if rest := sum(summary.count("samples") > 0 for summary in summaries) - len(drawn):
        keys.append(tag("span", f"{rest:,} more are not drawn", style=f"color:{FAINT}"))
    figures = {
        measure: tag("figure", tag("h3", words.TITLES[measure]), chart(figure(measure, drawn)))
        for measure in ("pseudo64", *PIPES)
        if any(one.summary.active(measure) > 0 for one in drawn)
    }
    if not figures:
        return []
    first = figures.pop("pseudo64")
    return [tag("div.legend", *keys), first, note(_HOW_TO_READ), tag("div.grid", *figures.values())]


def _swatch(colour: str) -> Element:
    return tag("span.swatch", style=f"color:{colour}")


def _bullets(texts: Sequence[str]) -> Element:
    items = [tag("li", clipped(text, _LONGEST_TEXT)) for text in texts[:_MOST_BULLETS]]
    if rest := texts[_MOST_BULLETS:]:
        items.append(tag("li", note(f"`--json` has {len(rest):,} more.")))
    return tag("ul", *items)
