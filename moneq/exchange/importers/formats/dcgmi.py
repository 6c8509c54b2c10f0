"""The output of `dcgmi dmon`, which has neither times nor a host's name."""

import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from moneq.exchange.importers.formats import nvidia_fields
from moneq.exchange.importers.log import Log, LogSamples, LogStream, Options
from moneq.exchange.importers.text.lines import WHITE_SPACE, Lines, Rows, TextFile, matching, quoted
from moneq.exchange.importers.text.numbers import NumberParser
from moneq.exchange.importers.text.rows import StreamIndex, needs_interval

HEADER = r"(?i)^\s*#\s*Entity"
_DATA = r"^\s*GPU(-C?I)?\s+\d+(\s|$)"
_SPACING = (
    "dcgmi writes no times, so they come from --interval. It sleeps for -d after each pass, so "
    "its real spacing is longer."
)


def read(file: TextFile, options: Options) -> Log:
    """Returns a log with a stream for each GPU and MIG slice."""
    if not options.interval_s:
        raise needs_interval(file.first.path)
    by_place = nvidia_fields.chosen_fields(file.first.path, column_names(file), options)
    fields, parser = list(by_place.values()), NumberParser(options.decimal or ".", "")

    def describe(entity: str, number: str) -> LogStream:
        return LogStream("", nvidia_fields.sensors(fields, f"{entity}-{number}".lower()))

    def samples(streams: StreamIndex, interval_s: float) -> Iterator[LogSamples]:
        for rows in data_rows(file):
            stream = streams.of([rows.column(0), rows.column(1)], len(rows.numbers))
            values = np.column_stack([parser.read(rows, p, f.unit) for p, f in by_place.items()])
            time_s = streams.times(stream, interval_s)
            yield LogSamples(stream, time_s, nvidia_fields.without_blanks(values, fields))

    log = Log("dcgmi", warnings=[_SPACING])
    log.chunks = samples(StreamIndex(log, describe), options.interval_s)
    return log


def column_names(file: TextFile) -> list[str]:
    # The entity is two words in a row, as it is here with the # for one.
    return ["#", *_header(file).replace("#", " ").split()]


def data_rows(file: TextFile) -> Iterator[Rows]:
    """Yields the rows of samples, with a cell for each column name."""
    header = _header(file)
    for lines in file.blocks:
        headers = lines.where(matching(lines.texts, HEADER)).split(WHITE_SPACE)
        is_same = pc.equal(pc.binary_join(headers.cells, " "), " ".join(header.split()))
        if (place := pc.index(is_same, False).as_py()) >= 0:
            raise headers.error(place, "the columns change here. Give each part by itself.")
        if (is_data := matching(lines.texts, _DATA)).any():
            yield _aligned(lines.where(is_data), header)


def _header(file: TextFile) -> str:
    return str(file.first.where(matching(file.first.texts, HEADER)).texts[0].as_py())


def _aligned(lines: Lines, header: str) -> Rows:
    """Splits lines into cells. Where a field is only spaces, values go by the name above them."""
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
                raise rows.error(number, problem)
            values[place] = word[0]
        if len(texts[row]) < spans[-1][0] and any(values) and not texts[row][-1].isspace():
            values[place] = ""  # The line was cut, maybe in this number.
        cells[row] = cells[row][:2] + values
    places = np.arange(len(rows.numbers))
    places[odd] = len(places) + np.arange(len(odd))
    joined = pa.concat_arrays([rows.cells, pa.array(cells, rows.cells.type)])
    return rows._replace(cells=joined.take(places))
