"""The collectives that moneq needs. They carry plain bytes and integers, never pickles."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

_MOST_MESSAGES = 8


class Deserted(Exception):
    """A rank has left for good, so this collective will never end."""


class Team:
    """One process on its own. `MpiTeam` is the same for many."""

    rank = 0
    size = 1

    def split_by_node(self) -> "Team":
        return self

    def split(self, colour: int | None) -> "Team | None":
        """The ranks that give the same colour, in their present order."""
        return None if colour is None else self

    def barrier(self) -> None:
        pass

    def total(self, number: int) -> int:
        return number

    def lowest(self, number: int) -> int:
        return number

    def broadcast_bytes(self, data: bytes, root: int) -> bytes | bytearray:
        return data

    def gather_in_rounds(self, data: bytes | bytearray) -> Iterator[bytes | bytearray]:
        """Every rank's bytes, in order and in pieces of bounded size, on rank 0."""
        yield data

    def clock_offset_ns(self) -> tuple[int, int]:
        """How far this rank's monotonic clock is ahead of rank 0's, and the error bound."""
        return 0, 0

    def watch_for_departures(self, marker: str) -> None:
        """From now on, a collective raises `Deserted` if the file `marker` appears."""

    def announce_departure(self) -> None:
        """Tells the others that this rank will join no more collectives."""

    def is_usable(self) -> bool:
        return True

    def free(self) -> None:
        pass

    def broadcast(self, value: Any, root: int = 0) -> Any:
        return json.loads(self.broadcast_bytes(json.dumps(value).encode(), root))

    def collect(self, messages: Sequence[str], sender: str) -> list[tuple[str, str, int]]:
        """The first few different messages of any rank, on every rank.

        Each comes with its first sender and how many ranks sent it. With none, this is one
        allreduce.
        """
        pending = list(dict.fromkeys(messages))
        collected: list[tuple[str, str, int]] = []
        while len(collected) < _MOST_MESSAGES:
            root = self.lowest(self.rank if pending else self.size)
            if root == self.size:
                break
            (text,), first_sender = self.broadcast((pending[:1], sender), root)
            collected.append((text, first_sender, self.total(text in pending)))
            pending = [other for other in pending if other != text]
        return collected
