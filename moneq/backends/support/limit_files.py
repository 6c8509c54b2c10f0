"""A power limit that is a file of sysfs."""

import errno
import os
import shlex
from functools import partial

from moneq.backends.contract import Limit


def in_file(
    name: str, kind: str, device: str, path: str, lowest: int | None, highest: int | None
) -> Limit:
    """In microwatts."""

    def by_hand(value: int) -> str:
        return f"echo {value} | sudo tee {shlex.quote(path)}"

    access = partial(_read, path), partial(_write, path), by_hand
    return Limit(name, kind, device, 1e-6, lowest, highest, *access)


def _read(path: str) -> int:
    with open(path, "rb") as file:
        text = file.read(64).strip()
    if not text.isdigit():
        raise OSError(errno.EBADMSG, f"{path} holds no number")
    return int(text)


def _write(path: str, value: int) -> None:
    # Not truncated first, so that a refused write leaves the value.
    descriptor = os.open(path, os.O_WRONLY)
    try:
        size = os.write(descriptor, f"{value}\n".encode())
        os.ftruncate(descriptor, size)
    finally:
        os.close(descriptor)
