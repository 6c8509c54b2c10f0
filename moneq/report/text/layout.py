"""Tables and paragraphs for a terminal."""

import textwrap
from collections.abc import Iterable, Sequence

from tabulate import tabulate

from moneq.common.text import printable

_WIDTH = 100


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A header that starts with `>` marks a column of numbers."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    text = tabulate(
        cells,
        [header.lstrip(">") for header in headers],
        colalign=["right" if header.startswith(">") else "left" for header in headers],
        disable_numparse=True,
    )
    return "\n".join(line.rstrip() for line in text.split("\n"))


def bullets(title: str, texts: Iterable[str]) -> str:
    """Long words stay whole, so that a path can still be copied."""
    wrapper = textwrap.TextWrapper(
        _WIDTH, "- ", "  ", break_long_words=False, break_on_hyphens=False
    )
    items = [wrapper.fill(printable(text)) for text in texts]
    return "\n".join([title, *items]) if items else ""


def page(sections: Iterable[str]) -> str:
    return "\n\n".join(filter(None, sections))
