"""A log with separated columns: finds its separator and header, and keeps its rows of data."""

import itertools
import re
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow.compute as pc

from moneq.common.text import plural
from moneq.exchange.importers.text.lines import WHITE_SPACE, Lines, Rows, flags, matching, quoted
from moneq.exchange.importers.text.units import split_title, unit_named

HEAD_LINES = 200
_FEWEST_EARLY_ROWS = 3  # Fewer are likely a part of the title.
_COMMENT = r"^#(\s|$)"
_VALUE = re.compile(r"[-+]?[.,]?\d[^A-Za-z]*(?:[eET][-+]?\d[^A-Za-z]*)?[A-Za-z%]{0,3}")
_HEADING = re.compile(r"time|date|zeit|stamp|power|watt|leistung|energ", re.I)


def is_value(cell: str) -> bool:
    return bool(_VALUE.fullmatch(cell))


def _separator(texts: list[str]) -> str:
    """Going by the later lines, which are past any title. A comma may be in a number or a date."""
    data = [re.sub(r'"[^"]*"', "", text) for text in texts if re.search(r"\d", text)]
    data = data[len(data) // 2 :]
    for separator in "\t;|,":
        if 2 * sum(separator in text for text in data) >= max(len(data), 1):
            return separator
    is_spaced = any(len(text.split()) > 1 for text in data)
    return WHITE_SPACE if is_spaced else "\t"


def _trimmed(row: list[str]) -> list[str]:
    return row[: max((place + 1 for place, cell in enumerate(row) if cell), default=0)]


def _titles(row: list[str]) -> list[str]:
    return [" ".join(cell.lstrip("#").split()) for cell in _trimmed(row)]


def _are_akin(one: list[str], other: list[str]) -> bool:
    return len(set(filter(None, _titles(one))) & set(_titles(other))) > 1


def _likeness_to_header(row: list[str]) -> tuple[int, int]:
    headings = sum(bool(_HEADING.search(cell) or split_title(cell)[1]) for cell in row)
    is_units = all(unit_named(cell.strip("[]()")) for cell in row if cell)
    return 1 if is_units else headings, sum(map(bool, row))


class Sheet:
    """`head` has the first rows of data. `titles` is empty if there is no header."""

    def __init__(self, first: Lines, rest: Iterable[Lines]) -> None:
        self.path, self._blocks = first.path, itertools.chain([first], rest)
        head = first.head(HEAD_LINES)
        self.separator = _separator(head.texts.to_pylist())
        rows = head.split(self.separator)
        cells = [rows.row(place) for place in range(len(rows.numbers))]
        has_values = np.array([any(map(is_value, row)) for row in cells])
        # A title has fewer cells than the data, and may hold a date or a number.
        filled = np.array([sum(map(bool, row)) for row in cells])
        usual = np.median(filled[has_values]) if has_values.any() else 0
        is_wide = 2 * filled > usual

        self._header: list[str] = []
        self._units: list[str] = []
        self.titles, self._after_line = self._header, 0
        headers = np.flatnonzero(is_wide & ~has_values).tolist()
        if headers:
            place = max(headers, key=lambda place: _likeness_to_header(cells[place]))
            # If the columns change further down, `rows` must come upon that.
            place = next(
                first
                for first in headers
                if first == place
                or (has_values[first:place].any() and _are_akin(cells[first], cells[place]))
            )
            self.titles = self._header = _titles(cells[place])
            self._after_line = rows.numbers[place]
            if place + 1 < len(cells) and not has_values[place + 1]:
                self._take_units(cells[place + 1])
        is_after = rows.numbers > self._after_line
        self.head = rows.where(has_values & is_after & (is_wide | bool(headers)))
        if not headers and len(self.head.numbers):
            self._after_line = self.head.numbers[0] - 1
        self.header_line = self._after_line + (not headers)
        # Such as those of a log whose first header was cut off.
        self._early = rows.where(has_values & ~is_after & (filled >= usual))

    def _take_units(self, row: list[str]) -> None:
        """Some meters give them in a second row."""
        units = [cell.strip("[]()") for cell in row]
        if any(map(unit_named, units)) and _titles(row) != self._header:
            pairs = itertools.zip_longest(self.titles, units[: len(self.titles)], fillvalue="")
            self.titles = [f"{title} [{unit}]" if unit else title for title, unit in pairs]
            self._units = _titles(row)

    def rows(self, key: int, sign: str, last: int, warnings: list[str]) -> Iterator[Rows]:
        """Data matches `sign` in the column `key`, and must reach the column `last`."""
        skipped, example = 0, ""
        if len(self._early.numbers) >= _FEWEST_EARLY_ROWS:
            skipped, example = len(self._early.numbers), _example(self._early, 0)
        following = next(self._blocks, None)
        while lines := following:
            following = next(self._blocks, None)
            is_wanted = (lines.numbers > self._after_line) & ~matching(lines.texts, _COMMENT)
            rows = lines.where(is_wanted).split(self.separator)
            is_data = matching(rows.column(key), sign)
            if not following and len(is_data) > 1:  # A logger that is stopped cuts its last line.
                is_data[-1] &= rows.widths[-1] >= min(rows.widths[-2], len(self.titles) or last + 2)
            for place in np.flatnonzero(~is_data).tolist():
                if self._is_news(rows, place):
                    skipped, example = skipped + 1, example or _example(rows, place)
            if is_data.any():
                yield self._checked(rows.where(is_data), last)
        if skipped:
            warnings.append(
                f"skipped {plural(skipped, 'line')} with no whole sample, from {example}."
            )

    def _is_news(self, rows: Rows, place: int) -> bool:
        titles = _titles(rows.row(place))
        if titles in (self._header, self._units):
            return False
        if _are_akin(titles, self._header):
            raise rows.fault(place, "the columns change here. Give each part by itself.")
        return True

    def _checked(self, rows: Rows, last: int) -> Rows:
        """With a cell too many or too few, the others may be under the wrong titles."""
        is_wrong = rows.widths <= last
        for extra in range(len(self.titles), int(rows.widths.max()) * bool(self.titles)):
            is_wrong |= flags(pc.not_equal(rows.column(extra), ""))
        for place in np.flatnonzero(is_wrong)[:1]:
            raise rows.fault(
                place,
                f"{quoted(self.separator.join(rows.row(place)))} has {rows.widths[place]} cells, "
                f"not {len(self.titles) or last + 1}. Mend the line, or save the log with a "
                "separator that its cells do not hold.",
            )
        return rows


def _example(rows: Rows, place: int) -> str:
    return f"line {rows.numbers[place]}: {quoted(' '.join(rows.row(place)))}"
