"""Which nodes a run has, when no MPI could count them. Each signs in its folder of parts."""

import os
import re
from typing import Any, NamedTuple

from moneq import _bundle


class Signature(NamedTuple):
    ranks: int
    machine: str  # The same for two nodes that read the same sensors.


def sign(parts: str, node: int, signature: Signature) -> None:
    """The name holds it all, so that one listing reads the whole roll."""
    open(_path(parts, node, signature), "x").close()


def withdraw(parts: str, node: int, signature: Signature) -> None:
    os.unlink(_path(parts, node, signature))


def signatures(parts: str) -> dict[int, Signature]:
    matches = (
        re.fullmatch(r"node-(\d+)\.(\d+)\.(\w+)\.signed", name) for name in os.listdir(parts)
    )
    return {int(match[1]): Signature(int(match[2]), match[3]) for match in matches if match}


def nodes(parts: str, run: dict[str, Any]) -> list[int]:
    """With MPI they are numbered from 0. Without, each has the number of its lowest rank."""
    return list(range(run["nodes"])) or sorted({*signatures(parts), *_bundle.saved_in(parts)})


def signed_ranks(parts: str) -> int:
    return sum(signature.ranks for signature in signatures(parts).values())


def _path(parts: str, node: int, signature: Signature) -> str:
    return os.path.join(parts, f"node-{node}.{signature.ranks}.{signature.machine}.signed")
