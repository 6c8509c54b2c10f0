"""Where the processes of a node call when they have no MPI.

native/session/standalone.c is their side.
"""

import os
import re
import select
import socket
from collections.abc import Iterator
from contextlib import suppress

from moneq.agent import processes
from moneq.agent.server.handshake import Introduction, Member
from moneq.common import protocol
from moneq.common.errors import cause
from moneq.common.protocol import Json, Record

_MESSAGE_TIMEOUT_S = 5.0


class Caller:
    def __init__(self, channel: socket.socket) -> None:
        channel.settimeout(_MESSAGE_TIMEOUT_S)
        processes.wake_on_traffic(channel)
        self.channel = channel
        self.introduction: Introduction | None = None
        self.member: Member | None = None
        self.index: int | None = None  # Of its clocks, once it is in the run.

    @property
    def is_connected(self) -> bool:
        return self.channel.fileno() >= 0

    def reply(self, answer: Json | bytes) -> None:
        self._send(protocol.REPLY, protocol.encode(answer) if isinstance(answer, dict) else answer)

    def refuse(self, error: Exception) -> None:
        self._send(protocol.FAILURE, cause(error).encode(errors="replace"))
        self.channel.close()

    def _send(self, kind: bytes, body: bytes) -> None:
        with suppress(OSError):  # A process that has gone is noticed by its silence.
            protocol.send(self.channel, kind, body)


class Door:
    """It greets callers, and closes once all that the launcher put on this node have called."""

    def __init__(self, listener: socket.socket) -> None:
        self._listener = listener
        self._folder = ""
        self._greeted: set[int] = set()
        self.callers: list[Caller] = []
        self.local_size: int | None = None  # If the launcher says.

    @property
    def is_open(self) -> bool:
        return self._listener.fileno() >= 0

    def close(self) -> None:
        if self._folder and self.is_open:
            with suppress(OSError):  # First, or this could remove the next run's door.
                os.unlink(os.path.join(self._folder, "door"))
                os.rmdir(self._folder)
        self._listener.close()
        for caller in self.callers:
            if not caller.introduction:
                caller.channel.close()

    def requests(self, timeout_s: float) -> Iterator[tuple[Caller, bytes, Record]]:
        """Waits for something to happen, and yields the requests that are not greetings."""
        self.callers = [caller for caller in self.callers if caller.is_connected or caller.member]
        listening = {caller.channel.fileno(): caller for caller in self.callers}
        poller = select.poll()
        for descriptor in {*listening, self._listener.fileno()} - {-1}:
            poller.register(descriptor, select.POLLIN)
        for descriptor, _ in poller.poll(max(timeout_s, 0) * 1000):
            caller = listening.get(descriptor)
            if caller is None:
                with suppress(OSError):
                    self.callers.append(Caller(self._listener.accept()[0]))
                continue
            try:
                kind, body = protocol.receive(caller.channel)
            except (EOFError, OSError):
                caller.channel.close()
                continue
            if kind == protocol.HELLO:
                self._greet(caller, Record.decode(body))
            else:
                yield caller, kind, Record.decode(body)

    def _greet(self, caller: Caller, facts: Record) -> None:
        self._folder = facts.text("door")
        if facts.number("rank") in self._greeted:  # That rank has gone on to another run.
            self.close()
            return
        self._greeted.add(facts.number("rank"))
        try:
            caller.introduction = Introduction(facts)
        except Exception as error:
            caller.refuse(error)
            return
        self.local_size = local_size(facts.text("local_size"), facts.text("node"))
        if len(self._greeted) >= (self.local_size or job_size(facts) or float("inf")):
            self.close()
        caller.reply(caller.introduction.questions())


def job_size(facts: Record) -> int:
    """0 if the launcher does not say."""
    return facts.number("size") if re.fullmatch("[0-9]{1,9}", facts.text("size")) else 0


def local_size(text: str, node: str) -> int | None:
    """From a number, or from Slurm's list for all nodes: `4(x2),3` is 4, 4 and 3."""
    runs = [re.fullmatch(r"([0-9]{1,6})(?:\(x([0-9]{1,9})\))?", item) for item in text.split(",")]
    position = int(node) if len(runs) > 1 and re.fullmatch("[0-9]{1,9}", node) else 0
    for run in runs:
        if not run:
            return None
        position -= int(run[2] or 1)
        if position < 0:
            return int(run[1]) or None
    return None
