"""Which nodes a run has, when no MPI could count them. Each signs in its folder of parts."""

import os
import re
from contextlib import suppress
from typing import NamedTuple

from moneq.common import private_files


class Signature(NamedTuple):
    ranks: int
    machine: str  # The same for two nodes that read the same sensors.


def sign(parts: str, node: int, signature: Signature, host: str) -> None:
    """The name holds all but the host, so that one listing reads the whole roll."""
    with open(_path(parts, node, signature), "xb", buffering=0) as file, suppress(OSError):
        file.write(os.fsencode(host))


def has_signed(parts: str, node: int, signature: Signature) -> bool:
    return os.path.exists(_path(parts, node, signature))


def withdraw(parts: str, node: int, signature: Signature) -> None:
    os.unlink(_path(parts, node, signature))


def signatures(parts: str) -> dict[int, Signature]:
    pattern = re.compile(r"node-([0-9]{1,9})\.([0-9]{1,9})\.(\w+)\.signed")
    matches = map(pattern.fullmatch, os.listdir(parts))
    return {int(match[1]): Signature(int(match[2]), match[3]) for match in matches if match}


def host(parts: str, node: int, signature: Signature) -> str:
    try:
        return os.fsdecode(private_files.read_whole(_path(parts, node, signature)))
    except OSError:
        return ""


def signed_ranks(parts: str) -> int:
    return sum(signature.ranks for signature in signatures(parts).values())


def _path(parts: str, node: int, signature: Signature) -> str:
    return os.path.join(parts, f"node-{node}.{signature.ranks}.{signature.machine}.signed")
