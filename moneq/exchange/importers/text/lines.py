"""A text log as blocks of numbered lines, and those as rows of cells."""

import codecs
import csv
import io
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from moneq.common.errors import Error, cause
from moneq.common.text import printable
from moneq.store.read.arrays import Integers

Texts = Any  # An Arrow array of strings.
Flags = NDArray[np.bool_]

WHITE_SPACE = " "
_BLOCK_CHARACTERS = 2**21
_LONGEST_LINE = 2**17
_LONGEST_QUOTE = 60
# They only wrap cells, so the line can be split the quick way without them.
_NEEDLESS_QUOTES = '^(?:(?: *"[^"{0}]*"|[^"{0}]*)(?:[{0}]|$))*$'
_BINARY = re.compile(
    r"(?s).{,8}([\x01-\x08\x1a]|\x00.?\x00)"
)  # As archives and spreadsheets start.


def quoted(text: str) -> str:
    return f'"{printable(text[:_LONGEST_QUOTE])}{"..." * (len(text) > _LONGEST_QUOTE)}"'


def flags(array: Any) -> Flags:
    return np.asarray(array.to_numpy(zero_copy_only=False), bool)


def matching(texts: Texts, pattern: str) -> Flags:
    return flags(pc.match_substring_regex(texts, pattern))


def distinct(texts: Texts) -> tuple[list[str], Integers]:
    """Each text once, and every row's place among them."""
    encoded = pc.dictionary_encode(texts)
    return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()


class Rows(NamedTuple):
    path: str
    numbers: Integers  # Of their lines.
    cells: Any  # An Arrow array of lists of strings.

    @property
    def widths(self) -> Integers:
        return np.asarray(pc.list_value_length(self.cells))

    def column(self, position: int) -> Texts:
        """Empty where a row is too short."""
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

    def fault(self, position: int | np.integer[Any], problem: str) -> Error:
        return Error(f"{printable(self.path)}, line {self.numbers[position]}: {problem}")


class Lines(NamedTuple):
    path: str
    numbers: Integers
    texts: Texts

    def where(self, wanted: Flags) -> "Lines":
        if wanted.all():
            return self
        return Lines(self.path, self.numbers[wanted], self.texts.filter(wanted))

    def head(self, count: int) -> "Lines":
        return Lines(self.path, self.numbers[:count], self.texts[:count])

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
            raise Rows(self.path, self.numbers, None).fault(
                starts[-1], f"its quotes do not pair up ({error}). Mend or remove the line."
            ) from None
        return Rows(self.path, self.numbers[starts[:-1]], pa.array(rows, pa.list_(pa.string())))


def blocks(path: str) -> Iterator[Lines]:
    """Without the lines that hold nothing. The file is read once, so it may be a pipe."""
    try:
        with open(path, "rb") as file:
            is_wide = file.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
            with io.TextIOWrapper(file, "utf-16" if is_wide else "utf-8", "replace") as text:
                yield from _blocks(path, text)
    except OSError as error:
        raise Error(f"cannot read {printable(path)} ({cause(error)}). Check the path.") from None


def _blocks(path: str, file: io.TextIOWrapper) -> Iterator[Lines]:
    first = 1
    while text := file.read(_BLOCK_CHARACTERS) + file.readline(_LONGEST_LINE + 1):
        if first == 1 and _BINARY.match(text):
            raise Error(
                f"{printable(path)} is not text. Unpack it, or save it as CSV if it is a "
                "spreadsheet. An OTF2 trace is read from its .otf2 file."
            )
        # Logs that were joined have a byte-order mark at the start of each, and some pad with NULs.
        text = text.replace("\ufeff", "").replace("\0", " ").removesuffix("\n")
        texts = pc.split_pattern(pa.array([text], pa.string()), "\n").flatten()
        lines = Lines(path, first + np.arange(len(texts)), texts)
        if len(long := np.flatnonzero(pc.utf8_length(texts).to_numpy() > _LONGEST_LINE)):
            problem = f"it has over {_LONGEST_LINE} characters. Give a log with a sample a line."
            raise Rows(path, lines.numbers, None).fault(long[0], problem)
        first += len(texts)
        if (is_used := matching(texts, r'[^\s,;|"\x1a]')).any():
            yield lines.where(is_used)
