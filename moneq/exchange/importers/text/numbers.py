"""Cells as numbers, whichever marks and units they are written with."""

import math
import re
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from moneq.exchange.importers.text.lines import Rows, Texts, distinct, first_true, matching, quoted
from moneq.exchange.importers.text.units import Unit, unit_named
from moneq.store.read.arrays import Floats

_BLANKS = pa.array(["", "N/A", "[N/A]"])
# The last is a value that dcgmi has cut short.
_BLANK = re.compile(r"|-+|\?|#?n/?a|-?nan|null|none|\[.*\]|not .*|.*\.\.\.", re.I)
_GROUPERS = "' \u00a0\u202f\u2019\ufffd"  # The last was a fixed space in another encoding.
# Beside one such as 950, the mark in 1.050 is in doubt whatever separates the cells.
_HUNDREDS = r"^[1-9]\d\d([^\d.,]|$)"
_UNIT = re.compile(r"(?<=[\d.,])\s*([^\d\s.,]+)$")


def _number(decimal: str, other: str) -> re.Pattern[str]:
    whole = rf"[1-9]\d{{0,2}}(?:[{other}{_GROUPERS}]\d{{3}})+|\d*"
    return re.compile(rf"[-+]?(?=[{decimal}]?\d)(?:{whole})(?:[{decimal}]\d*)?(?:[eE][-+]?\d+)?")


def _proof(mark: str, other: str) -> str:
    """Matches numbers in which `mark` cannot be one that groups thousands, or `other` must be."""
    decimal = rf"[{mark}](\d{{1,2}}|\d{{4,}})(\D|$)|(^-?0?|\d{{4}}|[{other}]\d{{3}})[{mark}]\d"
    return rf"{decimal}|[{mark}]\d+[eE]|[{other}]\d{{3}}[{other}]"


_NUMBERS = {".": _number(".", ","), ",": _number(",", ".")}
_PROOFS = {".": _proof(".", ","), ",": _proof(",", ".")}
_NAMES = {".": "point", ",": "comma"}


def unit_in(texts: Texts) -> str:
    """Returns what follows the first number, such as `W`."""
    first = texts.filter(pc.match_substring_regex(texts, r"^[-+]?[.,]?\d"))[:1].to_pylist()
    return match[1] if first and (match := _UNIT.search(first[0])) else ""


class NumberParser:
    """Reads the numbers of one log, which has one decimal mark."""

    def __init__(
        self, decimal: str | None, unclear: str, options: Sequence[str] = ("--column", "--decimal")
    ) -> None:
        """`unclear` marks might group thousands instead. A message may advise the `options`."""
        self._decimal, self._unclear, self._options = decimal, unclear, options

    def find_decimal(self, rows: Rows, positions: Iterable[int]) -> None:
        """Learns the mark from these columns, and refuses a number that could be read two ways."""
        if self._decimal:
            return
        columns = [rows.column(position) for position in positions]
        for mark, proof in _PROOFS.items():
            if any(matching(texts, proof).any() for texts in columns):
                self._decimal = mark
                return
        remedy = "Give --decimal point or --decimal comma"
        remedy = remedy if "--decimal" in self._options else "Save the log with four decimals"
        for mark in _PROOFS:
            for texts in columns:
                if mark not in self._unclear and not matching(texts, _HUNDREDS).any():
                    continue
                if (row := first_true(matching(texts, rf"\d[{mark}]\d{{3}}"))) is not None:
                    what = f"the {_NAMES[mark]} in {quoted(texts[row].as_py())}"
                    raise rows.error(row, f"{what} may mark decimals or thousands. {remedy}.")

    def read(self, rows: Rows, position: int, unit: Unit) -> Floats:
        """Returns a column in the unit's base, with NaN for a blank. A cell may name its unit."""
        texts = rows.column(position)
        values = self._all_alike(texts, unit)
        if values is None:
            cells, places = distinct(texts)
            numbers = [self._one(cell, unit) for cell in cells]
            if None in numbers:
                wrong = numbers.index(None)
                what = "a number" if unit.base == "1" else f"a number in {unit.base}"
                advice = f", or give {' or '.join(self._options)}" if self._options else ""
                raise rows.error(
                    np.argmax(places == wrong),
                    f"{quoted(cells[wrong])} in column {position + 1} is not {what} with a "
                    f"decimal {_NAMES[self._decimal or '.']}. Mend the line{advice}.",
                )
            values = np.array(numbers, float)[places]
        return np.where(np.isfinite(values), values, np.nan)

    def _all_alike(self, texts: Texts, unit: Unit) -> Floats | None:
        """Reads plain numbers of one unit or none, the quick way. Returns None for any others."""
        texts = pc.if_else(pc.is_in(texts, _BLANKS), None, texts)
        if suffix := unit_in(texts[:8]):
            own = unit_named(suffix)
            if not (own and own.base == unit.base and pc.all(pc.ends_with(texts, suffix)).as_py()):
                return None
            cut = pc.utf8_slice_codeunits(texts, 0, -len(suffix))
            texts, unit = pc.utf8_rtrim_whitespace(cut), own
        if self._decimal == ",":
            if pc.any(pc.match_substring(texts, ".")).as_py():
                return None
            texts = pc.replace_substring(texts, ",", ".")
        try:
            numbers = pc.cast(texts, pa.float64()).to_numpy(zero_copy_only=False)
        except pa.ArrowInvalid:
            return None
        return np.asarray(numbers * unit.scale)

    def _one(self, cell: str, unit: Unit) -> float | None:
        if _BLANK.fullmatch(cell):
            return math.nan
        decimal, cell = self._decimal or ".", cell.replace("\u2212", "-")
        if not (match := _NUMBERS[decimal].match(cell)):
            return None
        suffix = cell[match.end() :].strip()
        own = unit_named(suffix) if suffix else unit
        if not own or own.base != unit.base or suffix.isdigit():
            return None
        digits = re.sub(rf"[^-+\deE{decimal}]", "", match[0])
        return float(digits.replace(",", ".")) * own.scale
