"""Accepts the connections of a node's processes, when they have no MPI.

native/session/standalone.c is their side.
"""

import os
import re
import select
from collections.abc import Iterator
from contextlib import suppress

from moneq.agent import processes
from moneq.agent.server.handshake import Handshake, RankInfo
from moneq.common import protocol
from moneq.common.protocol import Channel, Fields, Record

_MESSAGE_TIMEOUT_S = 5.0


class RankConnection:
    """One process that has connected, and what it has said so far."""

    def __init__(self, channel: Channel) -> None:
        channel.settimeout(_MESSAGE_TIMEOUT_S)
        processes.wake_on_traffic(channel.fileno())
        self.channel = channel
        self.process_info = Record([])
        self.handshake: Handshake | None = None
        self.rank_info: RankInfo | None = None
        self.index: int | None = None  # Of its slot in the spool, once it is in the run.

    @property
    def is_connected(self) -> bool:
        return self.channel.fileno() >= 0

    def reply(self, answer: Fields | bytes) -> None:
        body = protocol.encode(answer) if isinstance(answer, dict) else answer
        with suppress(OSError):  # A process that has gone is noticed by its silence.
            protocol.send(self.channel, protocol.REPLY, body)

    def refuse(self, error: Exception) -> None:
        with suppress(OSError):
            protocol.send_failure(self.channel, error)
        self.channel.close()


class Listener:
    """Answers each HELLO, and closes once all of the launcher's processes here have sent one."""

    def __init__(self, listening: Channel) -> None:
        self._socket = listening
        self._folder = ""
        self._greeted: set[int] = set()
        self.connections: list[RankConnection] = []
        self.local_size: int | None = None  # If the launcher says.

    @property
    def is_open(self) -> bool:
        return self._socket.fileno() >= 0

    def close(self) -> None:
        if self._folder and self.is_open:
            with suppress(OSError):  # First, or this could remove the next run's socket.
                os.unlink(os.path.join(self._folder, "socket"))
                os.rmdir(self._folder)
        self._socket.close()
        for connection in self.connections:
            if not connection.handshake:
                connection.channel.close()

    def requests(self, timeout_s: float) -> Iterator[tuple[RankConnection, bytes, Record]]:
        """Waits for something to happen, and yields the requests that are not greetings."""
        self.connections = [c for c in self.connections if c.is_connected or c.rank_info]
        by_descriptor = {connection.channel.fileno(): connection for connection in self.connections}
        poller = select.poll()
        for descriptor in {*by_descriptor, self._socket.fileno()} - {-1}:
            poller.register(descriptor, select.POLLIN)
        for descriptor, _ in poller.poll(max(timeout_s, 0) * 1000):
            connection = by_descriptor.get(descriptor)
            if connection is None:
                with suppress(OSError):
                    self.connections.append(RankConnection(protocol.accept(self._socket)))
                continue
            try:
                kind, body = protocol.receive(connection.channel)
            except (EOFError, OSError):
                connection.channel.close()
                continue
            if kind == protocol.HELLO:
                self._greet(connection, Record.decode(body))
            else:
                yield connection, kind, Record.decode(body)

    def _greet(self, connection: RankConnection, process_info: Record) -> None:
        self._folder = process_info.text("socket_folder")
        if process_info.number("rank") in self._greeted:  # That rank has gone on to another run.
            self.close()
            return
        self._greeted.add(process_info.number("rank"))
        try:
            connection.process_info, connection.handshake = process_info, Handshake(process_info)
        except Exception as error:
            connection.refuse(error)
            return
        self.local_size = local_size(process_info.text("local_size"), process_info.text("node"))
        if len(self._greeted) >= (self.local_size or job_size(process_info) or float("inf")):
            self.close()
        connection.reply(connection.handshake.questions())


def job_size(process_info: Record) -> int:
    """Returns the job's number of processes, or 0 if the launcher does not say."""
    size = process_info.text("size")
    return int(size) if re.fullmatch("[0-9]{1,9}", size) else 0


def local_size(text: str, node: str) -> int | None:
    """Returns a node's processes from a number, or from Slurm's list: `4(x2),3` is 4, 4 and 3."""
    runs = [re.fullmatch(r"([0-9]{1,6})(?:\(x([0-9]{1,9})\))?", item) for item in text.split(",")]
    position = int(node) if len(runs) > 1 and re.fullmatch("[0-9]{1,9}", node) else 0
    for run in runs:
        if not run:
            return None
        position -= int(run[2] or 1)
        if position < 0:
            return int(run[1]) or None
    return None
