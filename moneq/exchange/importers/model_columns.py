"""A table of counters with measured power or time, as people save it: what each column holds."""

import os
import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from moneq.analysis.model import names as names
from moneq.analysis.model.dataset import MOST_ROWS, Floats, Names
from moneq.common.errors import Error
from moneq.common.extras import needed_for
from moneq.common.text import plural, printable, some_of
from moneq.exchange.importers.text.units import UNITS, Unit, split_title, unit_named

with needed_for("reading a table"):
    import pyarrow.compute as pc

    from moneq.exchange.importers.text.csv_table import Sheet
    from moneq.exchange.importers.text.lines import Lines, Rows, blocks, distinct, matching
    from moneq.exchange.importers.text.numbers import Numerals, unit_in

_MOST_BYTES, _MOST_COLUMNS = 2**28, 1024
_NUMBER = r"^[-+\x{2212}]?[.,]?\d[\d.,' \x{a0}\x{202f}\x{2019}\x{fffd}]*([eE][-+]?\d+)? ?\PN{0,5}$"
_BLANK = r"^(?i:[#\[]?n/?a\]?|nan|null|none|\?|-*)$"
_SUMMARY = r"^(?i:(grand |sub)?totals?|sum|summe|mean|average|avg|mittelwert):?$"
_NO_VALUE = r"<not (counted|supported)>|#DIV/0!"  # From `perf stat` and spreadsheets.
_NUMERIC = 0.5  # A column with a slip or two is still one of numbers, and those are reported.
_ELECTRICAL = ("W", "J", "V", "A")


class Table:
    """Its start tells the columns apart. `read` then goes through it, once."""

    def __init__(self, path: str, decimal: str | None) -> None:
        self._path, self.warnings = path, list[str]()
        if os.path.isfile(path) and os.path.getsize(path) > _MOST_BYTES:
            raise self.fault(f"is over {_MOST_BYTES >> 20} MiB. Give a sample of its rows.")
        rest = map(_with_blanks, blocks(path))
        if not (first := next(rest, None)):
            raise self.fault("is empty. Give runs, or a table with titles and rows of numbers.")
        if matching(first.texts[:1], r"^\s*\{").any():
            raise self.fault("is JSON. Give runs, or a table with titles and rows of numbers.")
        self._sheet = sheet = Sheet(first, rest)
        self._titles = sheet.titles
        if not len(sheet.head.numbers):
            raise self.fault("has too few rows: none with numbers. Give a row for each sample.")
        if not self._titles:
            raise self.fault("has no titles. Add a first line that names the columns.")
        if len(self._titles) > _MOST_COLUMNS:
            raise self.fault(f"has over {_MOST_COLUMNS} columns. Remove those that do not matter.")
        self._numerals = Numerals(decimal, ",." if sheet.separator == ";" else ",", ["--decimal"])
        self._lines = np.zeros(0, int)
        self.numeric = [title for title in dict.fromkeys(self._titles) if self._is_numeric(title)]

    def fault(self, problem: str) -> Error:
        return Error(printable(f"{self._path} {problem}"))

    def place(self, row: int) -> str:
        return f"line {self._lines[row]}"

    def named(self, name: str) -> str:
        """In any case, and with or without its unit."""
        name = " ".join(name.lstrip("#").split())
        titles = list(dict.fromkeys(filter(None, self._titles)))
        found = [title for title in titles if title == name] or [
            title
            for title in titles
            if name.lower() in (title.lower(), split_title(title)[0].lower())
        ]
        if len(found) != 1:
            raise self.fault(f'has no one column "{name}". It has {some_of(titles, most=24)}.')
        return found[0]

    def unit(self, title: str) -> Unit:
        """That of its title, or else of its first cell. `_a` or `_b` may be only a letter."""
        titled = split_title(title)[1]
        if re.search(r"(^|[\s_/-])([ABabch])$", title):
            titled = None
        cells = self._sheet.head.column(self._titles.index(title))
        return titled or unit_named(unit_in(cells)) or UNITS["1"]

    def is_electrical(self, title: str) -> bool:
        if self.unit(title).base == "Hz":  # As in nvidia-smi's `clocks.current.sm [MHz]`.
            return False
        # Such a letter is a current beside its twin, as in `core_a` and `core_v`.
        twins = {title[:-1].lower() + letter for letter in "uv"} & set(map(str.lower, self._titles))
        if twins and re.search(r"(?i)(^|[\s_/-])[ai]$", title):
            return True
        is_clock = names.says(title, names.FREQUENCY) and not names.says(title, names.POWER)
        is_named = names.says(title, names.ELECTRICAL) and not is_clock
        return is_named or self.unit(title).base in _ELECTRICAL

    def power(self, name: str | None, has_option: bool = True) -> str:
        if name:
            title = self.named(name)
            if self.unit(title).base not in ("W", "1"):
                raise self.fault(f'has "{title}" in {self.unit(title).base}. Name one in watts.')
            return title
        remedy = "Name it with --power." if has_option else 'Give one, titled "power".'
        found = self._sole("power", self._meaning(self.numeric, names.POWER, "W"), remedy)
        if not found:
            raise self.fault(f"has no column that is plainly power. {remedy}")
        return found

    def duration(self) -> str:
        remedy = 'Give one, titled "run_time".'
        titles = [title for title in self.numeric if names.says(title, names.DURATION)]
        if not (found := self._sole("run time", titles, remedy)):
            raise self.fault(f"has no column of run time. {remedy}")
        return found

    def frequency(self, among: list[str], is_needed: bool, has_option: bool = True) -> str | None:
        found = self._meaning(among, names.FREQUENCY, "Hz")
        remedy = "Name one with --frequency." if has_option else "Keep one."
        return self._sole("frequency", found, remedy) if is_needed or len(found) == 1 else None

    def ranks(self, among: list[str]) -> str | None:
        return self._sole("ranks", [t for t in among if names.says(t, names.RANKS)], "Keep one.")

    def read(self, titles: list[str], group: str | None) -> tuple[dict[str, Floats], Names]:
        """Each column in its own unit, and each row's group. The first must be the target."""
        for title in filter(None, [*titles, group]):
            if self._titles.count(title) > 1:
                raise self.fault(f'has two columns "{title}". Rename one.')
        places = [self._titles.index(title) for title in titles]
        labels = [self._titles.index(group)] if group else []
        parts, lines, groups, spellings = [], [], [], dict[str, str]()
        sign = f"{_NUMBER}|{_BLANK}"
        for rows in self._sheet.rows(places[0], sign, max(places + labels), self.warnings):
            rows = self._without_sums(rows)
            lines.append(rows.numbers)
            if sum(map(len, lines)) > MOST_ROWS:
                raise self.fault(f"has over {MOST_ROWS} rows. Give a sample of them.")
            parts.append(self._numbers(rows, titles, places))
            groups.append(_groups(rows, labels, spellings))
        if not sum(map(len, lines)):
            raise self.fault(f'has no numbers under "{titles[0]}". Name another column.')
        self._lines = np.concatenate(lines)
        return dict(zip(titles, np.hstack(parts), strict=True)), np.concatenate(groups)

    def _numbers(self, rows: Rows, titles: list[str], places: list[int]) -> Floats:
        # Any column may show which mark is the decimal one.
        self._numerals.settle(rows, [*places, *map(self._titles.index, self.numeric)])
        pairs = zip(places, map(self.unit, titles), strict=True)
        return np.array([self._numerals.read(rows, p, unit) / unit.scale for p, unit in pairs])

    def _without_sums(self, rows: Rows) -> Rows:
        """A spreadsheet's last rows would pass for samples."""
        texts = [place for place, t in enumerate(self._titles) if t not in self.numeric]
        is_sum = np.logical_or.reduce([matching(rows.column(p), _SUMMARY) for p in [0, *texts]])
        if is_sum.any():
            self.warnings.append(
                f"skipped {plural(int(is_sum.sum()), 'row')} of totals or means, from line "
                f"{rows.numbers[is_sum][0]}."
            )
        return rows.where(~is_sum)

    def _is_numeric(self, title: str) -> bool:
        cells = self._sheet.head.column(self._titles.index(title))
        filled = (~matching(cells, _BLANK)).sum()
        return bool(title) and bool(matching(cells, _NUMBER).sum() >= _NUMERIC * filled)

    def _meaning(self, among: list[str], meaning: re.Pattern[str], base: str) -> list[str]:
        found = [
            title
            for title in among
            if self.unit(title).base == base
            or (self.unit(title).base == "1" and names.says(title, meaning))
        ]
        side = names.NOT_DRAW if base == "W" else names.OTHER_CLOCK
        return [title for title in found if not names.says(title, side)]

    def _sole(self, what: str, found: Sequence[str], remedy: str) -> str | None:
        if len(found) > 1:
            raise self.fault(f"has several columns of {what}: {some_of(found, most=8)}. {remedy}")
        return found[0] if found else None


def _with_blanks(lines: Lines) -> Lines:
    return lines._replace(texts=pc.replace_substring_regex(lines.texts, _NO_VALUE, "NA"))


def _groups(rows: Rows, labels: list[int], spellings: dict[str, str]) -> Names:
    if not labels:
        return np.full(len(rows.numbers), "", object)
    cells, places = distinct(rows.column(labels[0]))
    if "" in cells:
        problem = "its group is missing. Fill it in, or give another --group."
        raise rows.fault(np.argmax(places == cells.index("")), problem)
    # As two groups, `FFT` and `fft` would each be seen while the other is held out.
    keys = (" ".join(unicodedata.normalize("NFKC", cell).casefold().split()) for cell in cells)
    return np.array(list(map(spellings.setdefault, keys, cells)), object)[places]
