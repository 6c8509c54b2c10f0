"""Reads many small files in a known order, while the disk fetches those that come next."""

import os
from collections.abc import Iterable
from contextlib import suppress

from moneq.common import private_files

_WINDOW = 64


class ReadAhead:
    def __init__(self, paths: Iterable[str]) -> None:
        self._paths = iter(paths)
        self._opened: dict[str, int] = {}

    def read(self, path: str) -> bytes:
        while len(self._opened) < _WINDOW and (coming := next(self._paths, None)):
            with suppress(OSError):  # It fails again when its turn has come.
                self._opened[coming] = descriptor = private_files.open_plain(coming)
                os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_WILLNEED)
        if path in self._opened:
            return private_files.read_and_close(self._opened.pop(path))
        return private_files.read_whole(path)

    def close(self) -> None:
        while self._opened:
            os.close(self._opened.popitem()[1])
