"""Tables and paragraphs for a terminal."""

from collections.abc import Iterable, Sequence
from textwrap import TextWrapper

from tabulate import tabulate

from moneq.common.text import printable

_WRAPPER = TextWrapper(100, "- ", "  ", break_long_words=False, break_on_hyphens=False)


def table(
    headers: Sequence[str], rows: Iterable[Sequence[object]], indents: Sequence[int] = ()
) -> str:
    """Lays out rows, if there are any. A header that starts with `>` marks a column of numbers.

    `indents` has the spaces before each row's first cell.
    """
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    if not cells:
        return ""
    for row, indent in zip(cells, indents, strict=False):
        row[0] = "." * indent + row[0]  # Until the layout is done, since tabulate strips spaces.
    titles = [header.removeprefix(">") for header in headers]
    sides = ["right" if header.startswith(">") else "left" for header in headers]
    lines = tabulate(cells, titles, colalign=sides, disable_numparse=True).split("\n")
    for place, indent in enumerate(indents, len(lines) - len(cells)):
        lines[place] = " " * indent + lines[place][indent:]
    return "\n".join(line.rstrip() for line in lines)


def without_empty_columns(
    headers: Sequence[str], rows: Sequence[Sequence[object]]
) -> tuple[list[str], list[list[object]]]:
    """Returns a table's headers and rows, less the columns that have nothing."""
    shown = [column for column in range(len(headers)) if any(row[column] != "" for row in rows)]
    return [headers[i] for i in shown], [[row[i] for i in shown] for row in rows]


def bullets(title: str, texts: Iterable[str]) -> str:
    """Lists texts under a title, if there are any. A path stays whole, so it can be copied."""
    items = [_WRAPPER.fill(printable(text)) for text in texts]
    return "\n".join([title, *items]) if items else ""


def join_sections(sections: Iterable[str]) -> str:
    """Joins the sections that are not empty, with blank lines between them."""
    return "\n\n".join(filter(None, sections))
