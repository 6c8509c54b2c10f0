"""Tells a log's format from its content, and gives it to that format's reader."""

import itertools

from moneq._errors import Error
from moneq._extras import needed_for
from moneq.exchange.log import Log, Options
from moneq.store.wording import printable

_FORMATS = (
    "Give a power meter's CSV, or a log of SPEC PTDaemon, `nvidia-smi --format=csv`, `dcgmi dmon`, "
    "LDMS or the original MonEQ, or an OTF2 trace."
)


def open_log(path: str, options: Options) -> Log:
    """Only the start of the log has been read when this returns."""
    if path.endswith(".otf2"):
        from moneq.exchange import otf2_reading

        return otf2_reading.read(path, options)
    with needed_for("reading a log"):
        from moneq.exchange import dmon_reading, gpu_reading, legacy_reading, meter_reading
        from moneq.exchange.lines import blocks, matching
        from moneq.exchange.sheets import HEAD_LINES, Sheet

    rest = blocks(path)
    if not (first := next(rest, None)):
        raise Error(f"{printable(path)} is empty. {_FORMATS}")
    head = first.head(HEAD_LINES).texts
    if matching(head, dmon_reading.HEADER).any():
        return dmon_reading.read(first, itertools.chain([first], rest), options)
    if matching(head, legacy_reading.SAMPLE).any():
        return legacy_reading.read(itertools.chain([first], rest))
    # It has a row for each GPU, which would pass for a meter's.
    if matching(head, dmon_reading.OF_SMI).any():
        raise Error(f"{printable(path)} is from `nvidia-smi dmon`, which is not read. {_FORMATS}")
    sheet = Sheet(first, rest)
    if not len(sheet.head.numbers):
        raise Error(f"{printable(path)} has no samples in its first {HEAD_LINES} lines. {_FORMATS}")
    if meter_reading.is_ptdaemon(sheet):
        return meter_reading.read_ptdaemon(sheet, options)
    if gpu_reading.backend_of(sheet):
        return gpu_reading.read(sheet, options)
    return meter_reading.read(sheet, options)
