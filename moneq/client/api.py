"""The calls that open and close a run, and the one session that a process can have."""

from __future__ import annotations

import atexit
import os
from typing import TYPE_CHECKING, NamedTuple

from moneq.client import _core
from moneq.client.messages import say

if TYPE_CHECKING:
    from mpi4py.MPI import Comm

    from moneq.client.session import Session

_session: Session | None = None
_is_forked_from_a_run = False


class Reading(NamedTuple):
    """A node's total as of its latest sample."""

    power_w: float
    energy_j: float
    estimated: bool


def initialize(comm: Comm | None = None, **settings: object) -> None:
    """Start measuring. Every rank of `comm` must call it.

    `comm` defaults to COMM_WORLD if the program has imported mpi4py.MPI. The settings are
    output, interval, backends, memory, tag_limit, spool, sysroot, strict, quiet and
    estimate_watts. A variable such as MONEQ_OUTPUT overrides its keyword.
    """
    global _session
    from moneq._settings import parse_keywords
    from moneq.client.opening import open_session

    if _session:
        parse_keywords(settings)
        _session.refuse("Initialize was called again before Finalize. The open run goes on.")
    elif not _is_forked_from_a_run:
        _session = open_session(comm, settings)


def finalize() -> str | None:
    """Stop measuring and write the file. Every rank that called Initialize must call it.

    Returns the file's path, or None if there is none.
    """
    global _session
    session, _session = _session, None
    if session:
        return session.close()
    if not _is_forked_from_a_run:
        say("Finalize was called with no run open. Call Initialize first.")
    return None


def read() -> Reading | None:
    """This node's power, and its energy since Initialize. None if nothing is being measured."""
    session, values = _session, _core.read()
    if session and values and session.has_total:
        return Reading(*values, session.is_estimated)
    return None


def _leave_at_exit() -> None:
    global _session
    session, _session = _session, None
    if session:
        session.leave()


def _forget_after_fork() -> None:
    global _session, _is_forked_from_a_run
    if _session:
        _session.disown()
        _session, _is_forked_from_a_run = None, True


# At import, so that it runs after a program's own atexit.register(moneq.Finalize).
atexit.register(_leave_at_exit)
os.register_at_fork(after_in_child=_forget_after_fork)
