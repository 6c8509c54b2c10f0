"""A power limit that is a file of sysfs."""

import errno
import os
import shlex

from moneq.backends.contract import PowerLimit


def file_limit(
    name: str, kind: str, device: str, path: str, lowest: int | None, highest: int | None
) -> PowerLimit:
    """Returns the limit whose microwatts are in the file at `path`."""

    def read() -> int:
        with open(path, "rb") as file:
            text = file.read(64).strip()
        if not text.isdigit():
            raise OSError(errno.EBADMSG, f"{path} holds no number")
        return int(text)

    def write(value: int) -> None:
        # Not truncated first, so that a refused write leaves the value.
        with open(os.open(path, os.O_WRONLY), "wb", buffering=0) as file:
            file.truncate(file.write(f"{value}\n".encode()))

    def shell_command(value: int) -> str:
        return f"echo {value} | sudo tee {shlex.quote(path)}"

    return PowerLimit(name, kind, device, 1e-6, lowest, highest, read, write, shell_command)
