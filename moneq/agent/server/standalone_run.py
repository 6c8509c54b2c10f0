"""Serves a node's processes from the start of a run without MPI, until it is saved."""

import time

from moneq.agent.server import bgq_domains
from moneq.agent.server.handshake import Member
from moneq.agent.server.listener import Caller, Door
from moneq.agent.server.node import Node
from moneq.common import protocol
from moneq.common.diagnostics import Code, Diagnostic
from moneq.common.errors import Error
from moneq.common.protocol import Json, Record

_REVIEW_S = 1.0
_HASTY_REVIEW_S = 0.02


class Attendant:
    def __init__(self, door: Door, node: Node, welcome: Json) -> None:
        """`welcome` is what a latecomer is told of the run."""
        self._door, self._node, self._welcome = door, node, welcome
        self._leaving: dict[Caller, float] = {}  # With when each wants its answer.
        self._has_left: set[Caller] = set()

    def attend(self) -> None:
        """Returns when no rank is running any more."""
        node, reviewed = self._node, time.monotonic()
        while True:
            for caller in self._door.callers:
                if caller.member and caller.index is None and caller.is_connected:
                    self._admit(caller, caller.member)
            staying = [caller for caller in self._door.callers if caller not in self._has_left]
            if not any(c.index is not None and node.is_running(c.index) for c in staying):
                return
            now = time.monotonic()
            for caller in [caller for caller, due in self._leaving.items() if due <= now]:
                del self._leaving[caller]
                caller.reply({})
            if now - reviewed >= _REVIEW_S:
                reviewed = now
                node.review()
            # A dying process closes its socket a moment before it is seen to be dead.
            is_dying = any(
                c.index is not None and not c.is_connected and node.is_running(c.index)
                for c in staying
            )
            pause_s = _HASTY_REVIEW_S if is_dying else _REVIEW_S
            timeout_s = min([pause_s, *(due - now for due in self._leaving.values())])
            for caller, kind, request in self._door.requests(timeout_s):
                self._answer(caller, kind, request)

    def _admit(self, caller: Caller, member: Member) -> None:
        try:
            caller.index = self._node.admit(member)
        except OSError:
            caller.refuse(Error("a rank has come too late, and the spool has no room for it"))
        else:
            caller.reply(self._welcome | {"index": caller.index})

    def _answer(self, caller: Caller, kind: bytes, request: Record) -> None:
        if kind == protocol.PREPARE:
            caller.member = Member.of(request)
        elif kind == protocol.DOMAINS:
            caller.reply(bgq_domains.reading(self._node.recording))
        elif kind == protocol.LEAVE:
            self._has_left.add(caller)
            self._leaving[caller] = time.monotonic() + request.number("patience_ms") / 1000

    def save(self) -> None:
        node = self._node
        came, expected = len(node.ranks), self._door.local_size or 0
        if came < expected:
            text = (
                f"only {came} of the node's {expected} processes called Initialize. The others' "
                "own GPUs and CPU time are left out. Call it in all of them."
            )
            node.identity = node.identity.with_diagnostics(Diagnostic(Code.RANKS_ABSENT, text))
        # A rank detaches before it says so, and the last one must be there to hear the outcome.
        deadline = time.monotonic() + _REVIEW_S
        node.recording.stop()
        while time.monotonic() < deadline and any(
            c.index is not None and c.is_connected and c not in self._has_left
            for c in self._door.callers
        ):
            for caller, kind, request in self._door.requests(deadline - time.monotonic()):
                self._answer(caller, kind, request)
        outcome = node.rescue()
        if not outcome.get("has_failed"):
            outcome.pop("problem", None)  # Other nodes are still running, which is no news.
        listeners = [caller for caller in self._leaving if caller.is_connected]
        for caller in listeners[-1:]:
            caller.reply(outcome | {"speaks": True})
        for caller in listeners[:-1]:
            caller.reply(outcome | {"summary": None})
