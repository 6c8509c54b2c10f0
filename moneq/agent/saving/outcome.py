"""What came of saving a node's data, as its ranks are told."""

from typing import TYPE_CHECKING, NamedTuple

from moneq.common.protocol import Fields

if TYPE_CHECKING:
    from moneq.store.write.bundle_writer import Published


class SaveOutcome(NamedTuple):
    """At most one field is set. None is, if another node has made the file or none is wanted."""

    published: "Published | None" = None
    failure: str = ""  # What went wrong, and how to recover the data.
    pending: str = ""  # Where the data waits for the nodes that are still running.

    def fields(self) -> Fields:
        if not self.published:
            return {
                "problem": self.failure or self.pending or None,
                "has_failed": bool(self.failure),
            }
        return {
            "path": self.published.path,
            "summary": self.published.summary,
            "failure": self.published.failures,
            "is_complete": self.published.is_complete,
        }
