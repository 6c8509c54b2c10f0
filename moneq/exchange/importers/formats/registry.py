"""The formats of text logs: how each is recognised, and what reads it."""

from collections.abc import Callable

from moneq.common.errors import Error
from moneq.common.text import printable
from moneq.exchange.importers.formats import dcgmi, meter, moneq_text, nvidia_csv
from moneq.exchange.importers.log import Log, Options
from moneq.exchange.importers.text.csv_table import HEAD_LINES, CsvTable
from moneq.exchange.importers.text.lines import TextFile, matching, open_text

LogReader = Callable[[TextFile, Options], Log]

_REMEDY = (
    "Give a power meter's CSV, or a log of SPEC PTDaemon, `nvidia-smi --format=csv`, `dcgmi dmon`, "
    "LDMS or the original MonEQ, or an OTF2 trace."
)
# The tool, a pattern that one of its first lines matches, and its reader. A format with no
# reader is refused, since it has a row for each GPU, which would pass for a meter's.
_FORMATS: tuple[tuple[str, str, LogReader | None], ...] = (
    ("dcgmi dmon", dcgmi.HEADER, dcgmi.read),
    ("MonEQ", moneq_text.SAMPLE, moneq_text.read),
    ("nvidia-smi dmon", r"^#.*\bgpu\s+(pwr|sm)\s", None),
    ("dcgm-exporter", r"^DCGM_\w+\{", None),
)


def detect(path: str, remedy: str = _REMEDY) -> tuple[LogReader, TextFile]:
    """Opens a log and returns its reader too. `remedy` says which logs the command takes."""
    file = open_text(path, remedy)
    for tool, pattern, reader in _FORMATS:
        if matching(file.first.texts[:HEAD_LINES], pattern).any():
            if not reader:
                raise Error(f"{printable(path)} is from `{tool}`, which is not read. {remedy}")
            return reader, file
    return _read_csv, file


def _read_csv(file: TextFile, options: Options) -> Log:
    table = CsvTable(file)
    if not len(table.head.numbers):
        path = printable(table.path)
        raise Error(f"{path} has no samples in its first {HEAD_LINES} lines. {_REMEDY}")
    if nvidia_csv.backend_of(table):
        return nvidia_csv.read(table, options)
    return meter.read(table, options)
