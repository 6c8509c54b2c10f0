"""The output of `dcgmi dmon`, which has neither times nor a host's name."""

import re
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from moneq.exchange.importers.formats import nvidia_fields
from moneq.exchange.importers.formats.nvidia_csv import chosen_fields
from moneq.exchange.importers.formats.nvidia_fields import Field
from moneq.exchange.importers.log import Log, Options, Samples, Stream
from moneq.exchange.importers.text.lines import WHITE_SPACE, Lines, Rows, flags, matching, quoted
from moneq.exchange.importers.text.numbers import Numerals
from moneq.exchange.importers.text.rows import Streams, needs_interval

HEADER = r"(?i)^\s*#\s*Entity"
OF_SMI = r"^#.*\bgpu\s+(pwr|sm)\s"  # The header of `nvidia-smi dmon`, which is another format.
_DATA = r"^\s*GPU(-C?I)?\s+\d+(\s|$)"
_SPACING = (
    "dcgmi writes no times, so they come from --interval. It sleeps for -d after each pass, so "
    "its real spacing is longer."
)


def read(first: Lines, blocks: Iterable[Lines], options: Options) -> Log:
    """`blocks` starts with `first`."""
    if not options.interval_s:
        raise needs_interval(first.path)
    header = header_in(first)
    fields = chosen_fields(first.path, titles_of(header), options)
    log = Log("dcgmi", warnings=[_SPACING])
    log.chunks = _samples(log, blocks, header, fields, options.interval_s, options.decimal)
    return log


def header_in(lines: Lines) -> str:
    return str(lines.where(matching(lines.texts, HEADER)).texts[0].as_py())


def titles_of(header: str) -> list[str]:
    # The entity is two words in a row, as it is here with the # for one.
    return ["#", *header.replace("#", " ").split()]


def rows_in(blocks: Iterable[Lines], header: str) -> Iterator[Rows]:
    for lines in blocks:
        headers = lines.where(matching(lines.texts, HEADER)).split(WHITE_SPACE)
        is_other = flags(pc.not_equal(pc.binary_join(headers.cells, " "), " ".join(header.split())))
        for place in np.flatnonzero(is_other)[:1]:
            raise headers.fault(place, "the columns change here. Give each part by itself.")
        if (is_data := matching(lines.texts, _DATA)).any():
            yield _aligned(lines.where(is_data), header)


def _samples(
    log: Log,
    blocks: Iterable[Lines],
    header: str,
    by_place: dict[int, Field],
    interval_s: float,
    decimal: str | None,
) -> Iterator[Samples]:
    fields, numerals = list(by_place.values()), Numerals(decimal or ".", "")
    streams = Streams(
        log,
        lambda kind, number: Stream("", nvidia_fields.sensors(fields, f"{kind}-{number}".lower())),
    )
    for rows in rows_in(blocks, header):
        stream = streams.of([rows.column(0), rows.column(1)], len(rows.numbers))
        values = np.column_stack([numerals.read(rows, p, f.unit) for p, f in by_place.items()])
        time_s = streams.times(stream, interval_s)
        yield Samples(stream, time_s, nvidia_fields.without_blanks(values, fields))


def _aligned(lines: Lines, header: str) -> Rows:
    """A field that was not returned is only spaces. Then each value is under its own title."""
    rows = lines.split(WHITE_SPACE)
    spans = [word.span() for word in re.finditer(r"[^\s#]+", header)][1:]
    if not len(odd := np.flatnonzero(rows.widths != 2 + len(spans))):
        return rows
    cells, texts = rows.cells.take(odd).to_pylist(), lines.texts.take(odd).to_pylist()
    for row, number in enumerate(odd):
        values = [""] * len(spans)
        for word in list(re.finditer(r"\S+", texts[row]))[2:]:
            away = [min(abs(word.start() - start), abs(word.end() - end)) for start, end in spans]
            place = away.index(min(away))
            if any(values[place:]):
                problem = f"{quoted(word[0])} is under no title. Mend or remove the line."
                raise rows.fault(number, problem)
            values[place] = word[0]
        if len(texts[row]) < spans[-1][0] and any(values):  # The line was cut, maybe in a number.
            values[place] *= texts[row][-1].isspace()
        cells[row] = cells[row][:2] + values
    places = np.arange(len(rows.numbers))
    places[odd] = len(places) + np.arange(len(odd))
    joined = pa.concat_arrays([rows.cells, pa.array(cells, rows.cells.type)])
    return rows._replace(cells=joined.take(places))
