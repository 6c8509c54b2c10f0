"""Call paths: a region together with those that it was opened in."""

from hashlib import blake2b
from typing import NamedTuple

TOP = 0  # The key of the empty path.


class PathSums(NamedTuple):
    """What one node has of a call path. A node that has a path also has the path's parent."""

    key: int
    parent_key: int
    region: int
    calls: int
    time_s: float  # That of the slowest thread, with the paths below.
    self_j: float


def path_key(parent_key: int, name: str) -> int:
    """Returns the positive 63-bit number by which every node knows a path."""
    text = f"{parent_key} {name}".encode(errors="backslashreplace")
    return int.from_bytes(blake2b(text, digest_size=8).digest(), "big") >> 1 or 1
