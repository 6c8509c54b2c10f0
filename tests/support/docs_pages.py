"""The README, the changelog and docs/ as data: their blocks, commands, links and headings."""

import functools
import re
from itertools import pairwise
from typing import NamedTuple

from harness import ROOT
from markdown_it import MarkdownIt

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
# Code within a sentence or a table is a command if it starts with one of these, and goes on.
_PROGRAMS = "moneq|make|pip|pytest|python|export|cmake|mpiexec|mpicc|mpicxx|mpifort|srun|torchrun"
_VARIABLES = r"(?:\w+=\S* )*"
_COMMAND = re.compile(rf"{_VARIABLES}(?:{_PROGRAMS}) ")
# These only name a command: with nothing but options, with … or [--json], or with a FILE.
_MENTION = re.compile(
    r"(moneq( model)?( [a-z]+)?|srun)( --\S+)*$|.*…|moneq .*( \[| [A-Z]{3,}(\.h5)?( |$))"
)


class Snippet(NamedTuple):
    """A block of code on a page, or a command within its text."""

    language: str  # "sh" for a command in the text, and "mention" for the name of one.
    text: str
    line: int

    @property
    def commands(self):
        """Returns its shell commands, without comments. A script with a #! line is one command."""
        if self.language != "sh":
            return []
        if self.text.startswith("#!"):
            return [self.text]
        lines = self.text.replace("\\\n", "").splitlines()
        return list(filter(None, (re.sub(r"(^|\s+)#.*", "", line) for line in lines)))


@functools.cache
def _tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text("utf-8"))


def snippets(page):
    """Yields the page's blocks and inline commands, in order."""
    for token in _tokens(page):
        if token.type in ("fence", "code_block"):
            yield Snippet(token.info, token.content, token.map[0] + 1)
        for child in token.children or ():
            if child.type == "code_inline" and _COMMAND.match(child.content):
                language = "mention" if _MENTION.match(child.content) else "sh"
                yield Snippet(language, child.content, token.map[0] + 1)


def program_of(command):
    """Returns the first word of a command, after any variables that it sets."""
    return re.sub(f"^{_VARIABLES}", "", command).split()[0]


def commands(*programs):
    """Returns the commands of all pages that start one of these programs, once each."""
    every = (line for page in PAGES for snippet in snippets(page) for line in snippet.commands)
    return list(dict.fromkeys(line for line in every if program_of(line) in programs))


def links(page):
    """Yields the target of every link and image on the page."""
    for token in _tokens(page):
        for part in (token, *(token.children or ())):
            if part.type in ("html_block", "html_inline"):
                yield from re.findall(r'(?:src|href)="(.*?)"', part.content)
            yield from filter(None, map(part.attrGet, ("href", "src")))


def anchors(page):
    """Returns the anchors that GitHub makes of the page's headings."""
    found = set()
    for opening, heading in pairwise(_tokens(page)):
        if opening.type == "heading_open":
            title = "".join(child.content for child in heading.children)
            name = re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")
            repeats = (f"{name}-{number}" for number in range(1, len(found) + 1))
            found.add(next(each for each in (name, *repeats) if each not in found))
    return found
