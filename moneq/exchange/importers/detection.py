"""Tells a log's format from its content, and gives it to that format's reader."""

import itertools

from moneq.common.errors import Error
from moneq.common.extras import needed_for
from moneq.common.text import printable
from moneq.exchange.importers.log import Log, Options

_FORMATS = (
    "Give a power meter's CSV, or a log of SPEC PTDaemon, `nvidia-smi --format=csv`, `dcgmi dmon`, "
    "LDMS or the original MonEQ, or an OTF2 trace."
)


def open_log(path: str, options: Options) -> Log:
    """Only the start of the log has been read when this returns."""
    if path.endswith(".otf2"):
        from moneq.exchange.importers.formats.otf2 import reader

        return reader.read(path, options)
    with needed_for("reading a log"):
        from moneq.exchange.importers.formats import dcgmi, meter, moneq_text, nvidia_csv
        from moneq.exchange.importers.text.csv_table import HEAD_LINES, Sheet
        from moneq.exchange.importers.text.lines import blocks, matching

    rest = blocks(path)
    if not (first := next(rest, None)):
        raise Error(f"{printable(path)} is empty. {_FORMATS}")
    head = first.head(HEAD_LINES).texts
    if matching(head, dcgmi.HEADER).any():
        return dcgmi.read(first, itertools.chain([first], rest), options)
    if matching(head, moneq_text.SAMPLE).any():
        return moneq_text.read(itertools.chain([first], rest))
    # It has a row for each GPU, which would pass for a meter's.
    if matching(head, dcgmi.OF_SMI).any():
        raise Error(f"{printable(path)} is from `nvidia-smi dmon`, which is not read. {_FORMATS}")
    sheet = Sheet(first, rest)
    if not len(sheet.head.numbers):
        raise Error(f"{printable(path)} has no samples in its first {HEAD_LINES} lines. {_FORMATS}")
    if meter.is_ptdaemon(sheet):
        return meter.read_ptdaemon(sheet, options)
    if nvidia_csv.backend_of(sheet):
        return nvidia_csv.read(sheet, options)
    return meter.read(sheet, options)
