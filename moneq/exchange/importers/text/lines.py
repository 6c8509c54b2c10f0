"""A text log as blocks of numbered lines, and those as rows of cells."""

import codecs
import csv
import io
import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from moneq.common.errors import Error, cause
from moneq.common.text import printable
from moneq.store.read.arrays import Flags, Integers

Texts = Any  # An Arrow array of strings.

WHITE_SPACE = " "
_BLOCK_CHARACTERS = 2**21
_MAX_LINE_LENGTH = 2**17
_MAX_QUOTE_LENGTH = 60
# They only wrap cells, so the line can be split the quick way without them.
_NEEDLESS_QUOTES = '^(?:(?: *"[^"{0}]*"|[^"{0}]*)(?:[{0}]|$))*$'
# Archives and spreadsheets start like this.
_BINARY = re.compile(r"(?s).{,8}([\x01-\x08\x1a]|\x00.?\x00)")


def quoted(text: str) -> str:
    """Returns the start of a cell or line, in quotes and fit for a message."""
    rest = "..." if len(text) > _MAX_QUOTE_LENGTH else ""
    return f'"{printable(text[:_MAX_QUOTE_LENGTH])}{rest}"'


def first_true(flags: Flags) -> int | None:
    return int(flags.argmax()) if flags.any() else None


def matching(texts: Texts, pattern: str) -> Flags:
    return np.asarray(pc.match_substring_regex(texts, pattern), bool)


def distinct(texts: Texts) -> tuple[list[str], Integers]:
    """Returns each text once, and every row's position among them."""
    encoded = pc.dictionary_encode(texts)
    return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()


def line_error(path: str, line: int, problem: str) -> Error:
    return Error(f"{printable(path)}, line {line}: {problem}")


class Rows(NamedTuple):
    """A block of lines that have been split into cells."""

    path: str
    numbers: Integers  # Of their lines.
    cells: Any  # An Arrow array of lists of strings.

    @property
    def widths(self) -> Integers:
        return np.asarray(pc.list_value_length(self.cells))

    def column(self, position: int) -> Texts:
        """Returns one cell of each row, which is empty where the row is too short."""
        places = self.cells.offsets.to_numpy()[:-1] + position
        if not (is_short := self.widths <= position).any():
            return pc.utf8_trim_whitespace(self.cells.values.take(places))
        cells = self.cells.values.take(pa.array(places, mask=is_short))
        return pc.utf8_trim_whitespace(cells.fill_null(""))

    def row(self, position: int) -> list[str]:
        return [cell.strip() for cell in self.cells[position].as_py()]

    def where(self, wanted: Flags) -> "Rows":
        if wanted.all():
            return self
        return Rows(self.path, self.numbers[wanted], self.cells.filter(wanted))

    def error(self, position: int | np.integer[Any], problem: str) -> Error:
        return line_error(self.path, self.numbers[position], problem)


class Lines(NamedTuple):
    """A block of a file's lines, with their numbers for messages."""

    path: str
    numbers: Integers
    texts: Texts

    def where(self, wanted: Flags) -> "Lines":
        if wanted.all():
            return self
        return Lines(self.path, self.numbers[wanted], self.texts.filter(wanted))

    def split(self, separator: str) -> Rows:
        if separator == WHITE_SPACE:
            cells = pc.utf8_split_whitespace(pc.utf8_trim_whitespace(self.texts))
        elif not matching(self.texts, '"').any():
            cells = pc.split_pattern(self.texts, separator)
        elif matching(self.texts, _NEEDLESS_QUOTES.format(separator)).all():
            cells = pc.split_pattern(pc.replace_substring(self.texts, '"', ""), separator)
        else:
            return self._unquote(separator)
        return Rows(self.path, self.numbers, cells)

    def _unquote(self, separator: str) -> Rows:
        # Strictly, since a quote that never closes would swallow the lines after it.
        reader = csv.reader(
            self.texts.to_pylist(), delimiter=separator, skipinitialspace=True, strict=True
        )
        rows, starts = [], [0]
        try:
            for row in reader:
                rows.append(row)
                starts.append(reader.line_num)
        except csv.Error as error:
            problem = f"its quotes do not pair up ({error}). Mend or remove the line."
            raise line_error(self.path, self.numbers[starts[-1]], problem) from None
        return Rows(self.path, self.numbers[starts[:-1]], pa.array(rows, pa.list_(pa.string())))


class TextFile(NamedTuple):
    """An open log, without its empty lines. It is read only once, so it may be a pipe."""

    first: Lines
    blocks: Iterator[Lines]  # They start with `first`.


def open_text(path: str, remedy: str) -> TextFile:
    """Reads a file's first block. `remedy` ends the message if there is none."""
    blocks = _read(path)
    if not (first := next(blocks, None)):
        raise Error(f"{printable(path)} is empty. {remedy}")
    return TextFile(first, itertools.chain([first], blocks))


def _read(path: str) -> Iterator[Lines]:
    try:
        with open(path, "rb") as file:
            is_wide = file.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
            with io.TextIOWrapper(file, "utf-16" if is_wide else "utf-8", "replace") as text:
                yield from _blocks(path, text)
    except OSError as error:
        raise Error(f"cannot read {printable(path)} ({cause(error)}). Check the path.") from None


def _blocks(path: str, file: io.TextIOWrapper) -> Iterator[Lines]:
    first = 1
    while text := file.read(_BLOCK_CHARACTERS) + file.readline(_MAX_LINE_LENGTH + 1):
        if first == 1 and _BINARY.match(text):
            raise Error(
                f"{printable(path)} is not text. Unpack it, or save it as CSV if it is a "
                "spreadsheet. An OTF2 trace is read from its .otf2 file."
            )
        # Logs that were joined have a byte-order mark at the start of each, and some pad with NULs.
        text = text.replace("\ufeff", "").replace("\0", " ").removesuffix("\n")
        texts = pc.split_pattern(pa.array([text], pa.string()), "\n").flatten()
        lines = Lines(path, first + np.arange(len(texts)), texts)
        if (row := first_true(pc.utf8_length(texts).to_numpy() > _MAX_LINE_LENGTH)) is not None:
            problem = f"it has over {_MAX_LINE_LENGTH} characters. Give a log with a sample a line."
            raise line_error(path, first + row, problem)
        first += len(texts)
        if (is_used := matching(texts, r'[^\s,;|"\x1a]')).any():
            yield lines.where(is_used)
