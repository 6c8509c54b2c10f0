"""What came of saving a node's data, as its ranks are told."""

from typing import NamedTuple

from moneq.common.protocol import Fields


class SaveOutcome(NamedTuple):
    """What came of saving. It is empty if another node made the file, or none is wanted."""

    path: str | None = None  # These four are set if this node has published the file.
    summary: str | None = None
    strict_failures: tuple[str, ...] = ()
    is_complete: bool = False
    error: str | None = None  # What went wrong, and how to recover the data.
    pending: str | None = None  # Where the data waits for the nodes that are still running.

    def fields(self) -> Fields:
        return {
            "path": self.path,
            "summary": self.summary,
            "failure": self.strict_failures,
            "is_complete": self.is_complete,
            "problem": self.error or self.pending,
            "has_failed": bool(self.error),
        }
