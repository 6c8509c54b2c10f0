"""Finds what interrupted runs left, beside their output and in this node's spools."""

import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from moneq.agent.sampling import spool
from moneq.agent.saving import orphans
from moneq.backends.machine import list_folder
from moneq.common import private_files
from moneq.common.errors import Error, cause
from moneq.common.files import STAGING_SUFFIX, remove_folder, staging_folder_of
from moneq.store import staging
from moneq.store.read.run import Run
from moneq.store.write.bundle_writer import Published
from moneq.store.write.merge import Tracker, merge

_STAGING_FOLDER = re.compile(rf"(.+)\.([0-9a-f]{{12}}){re.escape(STAGING_SUFFIX)}", re.DOTALL)
# A launcher can end a moment before its ranks have.
_RANKS_TIMEOUT_S = 3.0
_AGENT_TIMEOUT_S = 300.0
_QUIET_WAIT_S = 1.0

Warner = Callable[[str], object]


@dataclass
class InterruptedRun:
    """What one run has left: its staging folder, and its spools on this node."""

    output: str
    run_id: str
    spools: list[orphans.OrphanSpool] = field(default_factory=list)

    @property
    def staging_folder(self) -> str:
        return staging_folder_of(self.output, self.run_id)

    def recover(
        self, to: str | None, track: Tracker, on_wait: Callable[[], object], warn: Warner
    ) -> Published | None:
        """Makes the run's file. Returns None if its agents have done so, and left nothing."""
        for orphan in self.spools:
            self._await_agent(orphan, on_wait)
        spools = [orphan for orphan in self.spools if orphan.exists()]
        if not spools and not self._has_staged_data():
            return None
        if to:
            self._move(os.path.join(to, os.path.basename(self.output)) if os.path.isdir(to) else to)
        for orphan in spools:
            with orphans.claim(orphan.folder) as is_free:
                try:
                    if is_free and orphan.exists():
                        orphan.move_to(self.staging_folder)
                except Error as error:
                    warn(f"cannot use the spool {orphan.folder}, as {error}.")
        if not os.path.lexists(self.staging_folder) and not os.path.exists(self.output):
            raise Error(f"nothing of {self.output} can be recovered on this node.")
        return merge(self.staging_folder, self.output, track, on_wait)

    def _await_agent(self, orphan: orphans.OrphanSpool, on_wait: Callable[[], object]) -> None:
        begun = time.monotonic()
        while orphan.exists():
            has_ranks, waited_s = orphan.has_ranks(), time.monotonic() - begun
            with orphans.claim(orphan.folder) as is_free:
                if is_free and not has_ranks:
                    return
            if has_ranks and waited_s > _RANKS_TIMEOUT_S:
                raise Error(f"the job of {self.output} is still running. Wait for it, or end it.")
            if waited_s > _AGENT_TIMEOUT_S:
                raise Error(
                    f"the agent of {self.output} has not ended in {_AGENT_TIMEOUT_S:g} s. Kill the "
                    f"process that has {orphan.folder}/lock open, and try again."
                )
            if waited_s > _QUIET_WAIT_S and not has_ranks:
                on_wait()
            time.sleep(0.02)

    def _has_staged_data(self) -> bool:
        """Returns whether a merge is due. It is not if the job was killed while it tidied up."""
        try:
            private_files.check_folder(self.staging_folder)
            if staging.node_files(self.staging_folder):
                return True
        except FileNotFoundError:
            return False
        with suppress(Error):
            if Run(self.output).run_id == self.run_id:
                remove_folder(self.staging_folder)
                return False
        return True

    def _move(self, output: str) -> None:
        source, self.output = self.staging_folder, os.path.realpath(output)
        try:
            private_files.check_folder(source)
        except OSError:  # It is absent, or not ours.
            return
        if source != self.staging_folder:
            staging.move(source, self.staging_folder)


def find(given: str, warn: Warner) -> list[InterruptedRun]:
    """Returns the runs of an output, a folder of outputs or a staging folder, newest first."""
    path = os.path.realpath(given)
    if match := _STAGING_FOLDER.fullmatch(path):
        folder, output, run_id = os.path.dirname(path), match[1], match[2]
    else:
        folder, output = (path, "") if os.path.isdir(path) else (os.path.dirname(path), path)
        run_id = ""

    found: dict[str, InterruptedRun] = {}
    changed: dict[str, float] = {}

    def note(run: InterruptedRun, evidence: str) -> InterruptedRun | None:
        is_wanted = output in ("", run.output) and run_id in ("", run.run_id)
        if not is_wanted or os.path.dirname(run.output) != folder:
            return None
        with suppress(OSError):
            changed[run.staging_folder] = os.lstat(evidence).st_mtime
        return found.setdefault(run.staging_folder, run)

    def note_staging_folders() -> None:
        for name in list_folder(folder):
            if match := _STAGING_FOLDER.fullmatch(os.path.join(folder, name)):
                note(InterruptedRun(match[1], match[2]), match[0])

    note_staging_folders()
    places = spool.places(os.environ.get("MONEQ_SPOOL"))
    places += filter(os.path.isabs, (staging.read_note(f, staging.SPOOL_PLACE) for f in found))
    unusable = {}
    for spooled in orphans.own_spools(places):
        try:
            orphan = orphans.OrphanSpool(spooled)
        except (Error, OSError) as error:
            if not isinstance(error, FileNotFoundError):
                unusable[spooled] = cause(error)
            continue
        if orphan.is_local and orphan.run.output:
            own = InterruptedRun(os.path.realpath(orphan.run.output), orphan.run.id)
            if run := note(own, spooled):
                run.spools.append(orphan)
    note_staging_folders()  # Again, since an agent may just have moved its data there.
    for spooled, why in unusable.items():
        is_ours = any(run.run_id in spooled for run in found.values())
        if is_ours or not (found or os.path.isfile(path)):
            warn(f"cannot use the spool {spooled}, as {why}.")
    return sorted(found.values(), key=lambda run: -changed.get(run.staging_folder, 0.0))
