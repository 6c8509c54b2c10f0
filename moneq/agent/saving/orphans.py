"""Spools whose agents are gone. Their data is moved beside the output, and never just dropped."""

import json
import os
import re
import stat
import struct
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from moneq.agent import processes
from moneq.agent.discovery.inventory import Caveats
from moneq.agent.sampling import spool
from moneq.agent.sampling.spool import MANIFEST, Spool
from moneq.agent.saving import via_files
from moneq.agent.saving.spool_owner import Keeper
from moneq.backends.machine import list_folder
from moneq.common import private_files, typed_json
from moneq.common.diagnostics import Code, Diagnostic
from moneq.common.errors import Error, cause
from moneq.common.protocol import Json
from moneq.store import staging
from moneq.store.run_info import NodeInfo

_NAME = r"moneq-(?:[0-9a-f]{12}-[0-9]+|check-[0-9a-f]{12})"
_KILLED = "the agent was killed"
_DEATH_TIMEOUT_S = 2.0
# A spool with no manifest by then is of a run that never began.
_UNBORN_S = 3600.0
_SWEEP_TIMEOUT_S = 10.0
_DAMAGE = (ValueError, TypeError, LookupError, ArithmeticError, struct.error)

_sweeps: list[threading.Thread] = []


class Stray:
    """A spool of this user, as its manifest describes it. Its agent may be alive."""

    def __init__(self, folder: str) -> None:
        """Raises OSError or Error if it cannot be used."""
        self.folder = folder
        try:
            self.manifest: Json = json.loads(
                private_files.read_whole(os.path.join(folder, MANIFEST))
            )
            if self.manifest["version"] != spool.VERSION:
                raise Error("another version of moneq made it, and only that can recover it")
            self.identity = typed_json.loads(NodeInfo, self.manifest["identity"])
            self.output: str = self.identity.run.output
            self.run_id: str = self.identity.run.id
            self.ranks = {i: processes.Rank(pid, start) for i, pid, start in self.manifest["ranks"]}
            host, boot = self.manifest["machine"]
        except _DAMAGE:
            raise Error("its manifest is damaged") from None
        here = processes.machine()
        self._is_this_boot = boot == here[1]
        # On a shared file system, nothing here can tell whether another host still uses it.
        self.is_local = self._is_this_boot or host == here[0]

    def exists(self) -> bool:
        return os.path.exists(os.path.join(self.folder, MANIFEST))

    def has_ranks(self) -> bool:
        """Whether any is still in the run."""
        if self._is_this_boot and any(rank.is_alive() for rank in self.ranks.values()):
            with suppress(OSError, *_DAMAGE):  # Its clocks go only after its ranks have.
                return any(map(Heir(self).is_running, self.ranks))
        return False

    def bundle(self) -> bytes:
        try:
            return via_files.saved_bundle(self.folder, self.identity.number) or Heir(self).stop()
        except (OSError, *_DAMAGE) as error:
            raise Error(f"it is damaged ({cause(error)})") from None

    def move_to(self, parts: str) -> None:
        """If that fails, the data stays here, in less room."""
        bundle = self.bundle()
        try:
            via_files.deposit(bundle, self.identity, parts)
        except OSError:
            self.compact(bundle)
            raise
        spool.remove(self.folder)

    def compact(self, bundle: bytes | None = None) -> None:
        if os.path.exists(os.path.join(self.folder, "clocks")):
            via_files.compact(bundle or self.bundle(), self.identity, self.folder)


class Heir(Keeper):
    def __init__(self, stray: Stray, why: str = _KILLED, is_shown: bool = False) -> None:
        """`is_shown` if a rank tells the user why the agent is gone."""
        reopened = Spool.reopen(stray.folder, stray.manifest["spool"])
        caveats = Caveats.from_json(stray.manifest["caveats"])
        super().__init__(stray.identity, caveats, reopened, stray.ranks)
        self.is_heir, self._why, self._is_shown = True, why, is_shown

    def stop(self) -> bytes:
        bundler, notes = self.bundler(), self.ending()
        if not self.spool.end_ns:
            loss = f"{self._why}, so the node's energy ends after {bundler.duration_s:.4g} s."
            notes.append(Diagnostic(Code.AGENT_LOST, loss, self._why, is_shown=self._is_shown))
        return bundler.build(notes)

    def rescue(self) -> Json:
        outcome = super().rescue()
        if self._is_shown and not outcome.get("has_failed"):
            outcome.pop("problem", None)  # Other nodes are still running, which is no news.
        return outcome


def inherit(folder: str, why: str, is_shown: bool) -> Heir:
    """For a rank that has lost its agent. The lock is then this process's until it ends."""
    deadline = time.monotonic() + _DEATH_TIMEOUT_S
    while spool.lock(folder) is None:
        if time.monotonic() > deadline:
            raise Error("the spool's agent is alive")
        time.sleep(0.01)
    return Heir(Stray(folder), why, is_shown)


@contextmanager
def claim(folder: str) -> Iterator[bool]:
    """Whether nobody else has the spool. It may have gone meanwhile."""
    try:
        lock = spool.lock(folder)
    except FileNotFoundError:
        lock = os.open(os.devnull, os.O_RDONLY)
    try:
        yield lock is not None
    finally:
        if lock is not None:
            os.close(lock)


def own_spools(places: Iterable[str]) -> Iterator[str]:
    for place in dict.fromkeys(map(os.path.realpath, places)):
        for name in list_folder(place):
            if name.startswith("moneq-") and re.fullmatch(_NAME, name):
                with suppress(OSError):
                    found = os.lstat(folder := os.path.join(place, name))
                    if stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid():
                        yield folder


def sweep(own: str) -> None:
    """Clears up, in the background, what earlier jobs left beside the spool `own`."""

    def clear_all() -> None:
        for folder in own_spools([os.path.dirname(own)]):
            if os.path.basename(folder) != os.path.basename(own):
                with suppress(OSError, Error):
                    _clear(folder)

    _sweeps.append(threading.Thread(target=clear_all, daemon=True))
    _sweeps[-1].start()


def await_sweep() -> None:
    for thread in _sweeps:
        thread.join(_SWEEP_TIMEOUT_S)


def _clear(folder: str) -> None:
    if not os.path.exists(os.path.join(folder, MANIFEST)):
        if time.time() - os.stat(folder).st_mtime > _UNBORN_S and not staging.node_files(folder):
            with claim(folder) as is_free:
                if is_free:
                    spool.remove(folder)
        return
    stray = Stray(folder)
    if not stray.is_local or stray.has_ranks():
        return
    with claim(folder) as is_free:
        if not is_free or not stray.exists():
            return
        if not stray.output:
            spool.remove(folder)
        elif os.path.isdir(os.path.dirname(stray.output)):
            stray.move_to(stray.identity.run.staging_folder)
        else:  # Its user may have meant that folder to go, or this job may not have it mounted.
            stray.compact()
