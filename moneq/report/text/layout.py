"""Tables and paragraphs for a terminal."""

from collections.abc import Iterable, Sequence
from textwrap import TextWrapper

from tabulate import tabulate

from moneq.common.text import printable

_WRAPPER = TextWrapper(100, "- ", "  ", break_long_words=False, break_on_hyphens=False)


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Lays out rows, if there are any. A header that starts with `>` marks a column of numbers."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    if not cells:
        return ""
    titles = [header.lstrip(">") for header in headers]
    sides = ["right" if header.startswith(">") else "left" for header in headers]
    text = tabulate(cells, titles, colalign=sides, disable_numparse=True)
    return "\n".join(line.rstrip() for line in text.split("\n"))


def bullets(title: str, texts: Iterable[str]) -> str:
    """Lists texts under a title, if there are any. A path stays whole, so it can be copied."""
    items = [_WRAPPER.fill(printable(text)) for text in texts]
    return "\n".join([title, *items]) if items else ""


def join_sections(sections: Iterable[str]) -> str:
    """Joins the sections that are not empty, with blank lines between them."""
    return "\n\n".join(filter(None, sections))
