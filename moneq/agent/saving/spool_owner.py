"""Answers for a node's spool until its data is safe: the agent that fills it, or an heir."""

import json
import os
import time
from contextlib import suppress
from typing import TYPE_CHECKING

from moneq.agent import processes
from moneq.agent.discovery.inventory import Caveats
from moneq.agent.sampling.spool import MANIFEST, VERSION, Spool, remove
from moneq.common import private_files, typed_json
from moneq.common.diagnostics import Code, Diagnostic
from moneq.common.protocol import Json
from moneq.store import staging
from moneq.store.run_info import NodeInfo

if TYPE_CHECKING:  # The first sample need not wait for what saves the data.
    from moneq.agent.saving.bundle_builder import BundleBuilder


class Keeper:
    def __init__(
        self, identity: NodeInfo, caveats: Caveats, spool: Spool, ranks: dict[int, processes.Rank]
    ) -> None:
        self.identity, self.caveats, self.spool = identity, caveats, spool
        self.ranks = ranks  # By the index of their clocks.
        self.is_heir = self.needs_review = False

    def write_manifest(self) -> None:
        """With it, another process can make the node's bundle from the spool alone."""
        manifest = {
            "version": VERSION,
            "machine": processes.machine(),
            "identity": typed_json.dumps(self.identity),
            "ranks": [(index, rank.pid, rank.start_time) for index, rank in self.ranks.items()],
            "caveats": self.caveats.to_json(),
            "spool": self.spool.describe(),
        }
        path = os.path.join(self.spool.folder, MANIFEST)
        with suppress(OSError):  # The spool is full, so checkpoints must do.
            private_files.write_whole(path, json.dumps(manifest).encode(), is_durable=False)

    def bundler(self) -> "BundleBuilder":
        from moneq.agent.saving.bundle_builder import BundleBuilder

        return BundleBuilder(self.identity, self.caveats, self.spool)

    def stop(self) -> bytes:
        """The node's bundle."""
        return self.bundler().build(self.ending())

    def ending(self) -> list[Diagnostic]:
        if all(map(self.spool.clocks.has_finalized, self.ranks)):
            return []
        how = "was killed" if self.identity.is_wrapped else "ended without Finalize"
        return [Diagnostic(Code.NO_FINALIZE, f"the program {how}.")]

    def review(self) -> None:
        """Called about once a second, if it `needs_review`."""

    def is_running(self, index: int) -> bool:
        return not self.spool.clocks.has_left(index) and self.ranks[index].is_alive()

    def await_ranks(self, timeout_s: float) -> bool:
        """Returns whether every rank has ended its part in time."""
        begun = time.monotonic()
        while any(map(self.is_running, self.ranks)):
            waited_s = time.monotonic() - begun
            if waited_s > timeout_s:
                return False
            time.sleep(0.005 if waited_s < 1 else 0.1)
        return True

    def rescue(self) -> Json:
        from moneq.agent.saving import via_files

        if not self.spool.start_ns or not self.identity.run.output:
            self.discard()
            return {}
        bundle = self.stop()
        self.end_checkpoints()
        return via_files.save(bundle, self.identity, self.spool.folder, self.is_heir)

    def end_checkpoints(self) -> bool:
        """Returns whether there may be one."""
        return True

    def discard(self) -> None:
        run, node = self.identity.run, self.identity.number
        if (self.end_checkpoints() or node == 0) and run.output and self.spool.start_ns:
            parts = run.staging_folder
            checkpoint = staging.path_of(parts, node, staging.CHECKPOINT)
            notes = [os.path.join(parts, name) for name in (staging.NAMES, staging.SPOOL_PLACE)]
            staging.remove_files(parts, checkpoint, f"{checkpoint}.tmp", *notes * (node == 0))
        remove(self.spool.folder)
