"""On the writer's node: the job's bundles arrive in pieces, and leave as one file."""

import threading
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from moneq import _bundle
from moneq.agent.loading import import_installed

if TYPE_CHECKING:
    from moneq.store.writer import Published, Writer


def import_writer() -> None:
    import_installed("moneq.store.writer")


def preload() -> None:
    """Loads numpy and h5py while the program runs, so that Finalize need not."""

    def load() -> None:
        with suppress(Exception):  # It fails again where it is needed, and is reported there.
            import_writer()

    threading.Thread(target=load, daemon=True).start()


def outcome(published: "Published") -> dict[str, Any]:
    """As the fields of a record for the ranks."""
    path, summary, failures, is_complete = published
    return {"path": path, "summary": summary, "failure": failures, "is_complete": is_complete}


class Publisher:
    def __init__(self) -> None:
        self._stream = bytearray()
        self._writer: Writer | None = None

    def write(self, piece: bytearray) -> None:
        import_writer()
        from moneq.store.writer import Writer

        self._stream += piece
        for bundle in _bundle.take_whole(self._stream):
            run = bundle.document["run"]
            self._writer = self._writer or Writer(run["output"], run)
            self._writer.add(bundle)

    def publish(self) -> dict[str, Any]:
        assert self._writer is not None, "the writer's own bundle always comes first"
        writer, self._writer = self._writer, None
        return outcome(writer.publish())

    def abandon(self) -> None:
        if self._writer:
            self._writer.abandon()
            self._writer = None
