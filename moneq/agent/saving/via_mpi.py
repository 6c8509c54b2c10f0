"""On the writer's node: the job's bundles arrive in pieces, and leave as one file."""

import threading
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from moneq.agent.imports import import_installed
from moneq.common.files import remove
from moneq.store import staging
from moneq.store.bundle import Bundle, take_whole

if TYPE_CHECKING:
    from moneq.store.write.bundle_writer import Published, Writer


def import_writer() -> None:
    import_installed("moneq.store.write.merge")


def preload() -> None:
    """Loads numpy and h5py while the program runs, so that Finalize need not."""

    def load() -> None:
        with suppress(Exception):  # It fails again where it is needed, and is reported there.
            import_writer()

    threading.Thread(target=load, daemon=True).start()


def outcome(published: "Published") -> dict[str, Any]:
    """As the fields of a record for the ranks."""
    path, summary, failures, is_complete, _ = published
    return {"path": path, "summary": summary, "failure": failures, "is_complete": is_complete}


class Publisher:
    def __init__(self) -> None:
        self._stream = bytearray()
        self._writer: Writer | None = None
        self._nodes = 0
        self._used: list[str] = []  # Files that stand in for lost nodes.

    def write(self, piece: bytearray) -> None:
        import_writer()
        from moneq.store.bundle_check import check
        from moneq.store.write.bundle_writer import Writer

        self._stream += piece
        for bundle in map(check, take_whole(self._stream)):
            run = bundle.run
            self._writer = self._writer or Writer(run["output"], staging.of(run), run)
            self._writer.add(self._stand_in(bundle) if "lost" in bundle.document else bundle)
            self._nodes += 1

    def publish(self) -> dict[str, Any]:
        assert self._writer is not None, "the writer's own bundle always comes first"
        writer, self._writer = self._writer, None
        published = writer.publish()
        remove(*self._used)
        return outcome(published)

    def _stand_in(self, notice: Bundle) -> Bundle:
        """What a lost node had saved, if anything."""
        from moneq.store.write.merge import best_piece

        parts, kinds = staging.of(notice.run), (staging.BUNDLE, staging.CHECKPOINT)
        paths = [staging.path_of(parts, self._nodes, kind) for kind in kinds]
        saved = best_piece(paths, notice.run["id"]).bundle
        if not saved or "lost" in saved.document:
            return notice
        self._used += paths
        saved.document["losses"].append("the node's agent and its spool were lost.")
        return saved

    def abandon(self) -> None:
        if self._writer:
            self._writer.abandon()
            self._writer = None
