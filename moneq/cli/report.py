"""Show a run's energy by region, node and sensor."""

from __future__ import annotations

import argparse
import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from moneq.cli.progress import track

if TYPE_CHECKING:
    from moneq.store.read.run import Run

_FIGURE_SUFFIXES = (".png", ".svg", ".pdf")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="the HDF5 file of a run")
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")
    parser.add_argument(
        "--html", metavar="OUT", type=_name, help="write a page of plots that works offline"
    )
    parser.add_argument(
        "--figure", metavar="OUT", type=_figure_name, help="write a .png, .svg or .pdf for a paper"
    )


def run(arguments: argparse.Namespace) -> None:
    from moneq.report.json.run import json_lines
    from moneq.report.text.run import text
    from moneq.store.write.live import latest

    with latest(
        arguments.file, lambda nodes: track(nodes, "merging", "nodes", len(nodes))
    ) as shown:
        if arguments.html or arguments.figure:
            _draw(shown, arguments.html, arguments.figure)
        elif not arguments.json:
            print(text(shown))
        if arguments.json:
            for line in json_lines(
                shown, lambda nodes: track(nodes, "writing", "nodes", len(shown.nodes))
            ):
                print(line)


def _draw(shown: Run, html: str | None, figure: str | None) -> None:
    from moneq.common.text import printable
    from moneq.report.figure import save_figure
    from moneq.report.html.page import page
    from moneq.store.publish import replacing

    reading = partial(track, doing="reading", unit="timelines", total=len(shown.streams))
    if html:
        with replacing(html) as draft:
            Path(draft).write_text(page(shown, reading), "utf-8")
        print(f"moneq: wrote {printable(html)}", file=sys.stderr)
    if figure:
        with replacing(figure) as draft:
            save_figure(shown, draft, reading)
        print(f"moneq: wrote {printable(figure)}", file=sys.stderr)


def _name(path: str) -> str:
    if not path:
        raise argparse.ArgumentTypeError("give the name of a file to write")
    return path


def _figure_name(path: str) -> str:
    if Path(path).suffix.lower() not in _FIGURE_SUFFIXES:
        raise argparse.ArgumentTypeError(f"end its name in one of {', '.join(_FIGURE_SUFFIXES)}")
    return path
