"""Tells an earlier export from a file that must not be lost, such as a meter's log."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

from moneq.common.errors import Error
from moneq.exchange.exporters import moneq_text, perfetto
from moneq.store.publish import replacing

_HEAD_BYTES = 2**20  # The text may open with many tags.
_CSV_HEADER = re.compile(
    r"(node,backend,sensor,kind,unit,counted,estimated|name,calls,time_s,energy_j,self_j"
    r"|name,complete,estimated,tagging_ranks)[\w,]*\r\n"
)


@contextmanager
def replacing_export(path: str) -> Iterator[str]:
    """As `replacing`. An empty file may be replaced too, since `mktemp` leaves one."""
    with replacing(path) as draft:
        if os.path.exists(path) and os.path.getsize(path) and not _is_export(path):
            raise Error(f"{path} is not an earlier export, so it is kept. Give another name.")
        yield draft


def _is_export(path: str) -> bool:
    with open(path, "rb") as file:
        if path.endswith(".parquet"):
            # Its metadata is at the end, and the last eight bytes give that part's length.
            size = file.seek(0, os.SEEK_END)
            file.seek(max(size - 8, 0))
            length, magic = int.from_bytes(file.read(4), "little"), file.read(4)
            file.seek(max(size - 8 - length, 0))
            return magic == b"PAR1" and bool(re.search(rb'(?s)moneq.{2,6}{"headline"', file.read()))
        head = file.read(_HEAD_BYTES).decode(errors="replace")
    if path.endswith(".csv"):
        return bool(_CSV_HEADER.match(head))
    return perfetto.is_export(head) if path.endswith(".json") else moneq_text.is_export(head)
