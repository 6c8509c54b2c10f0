"""Further agents, for ranks that may open other GPUs than the node's lowest rank may.

Such a rank starts one, which inherits its device cgroup. It does nothing but fork deputies for
the first agent, and ends when Initialize does.
"""

import os
import socket
import struct
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from moneq.agent.sampling import worker_main
from moneq.agent.sampling.worker import Starter
from moneq.backends.contract import Backend, load_backend
from moneq.common.errors import Error
from moneq.common.gpu_visibility import View

_MOST_BLIND_AGENTS = 16
_RANK = struct.Struct("i")
_TIMEOUT_S = 3.0


def spokesmen(views: Sequence[View], may_differ_unseen: bool) -> list[int | None]:
    """For each rank, the rank whose agent sees what it sees. None if that is no GPU.

    Where no device files show what a rank may open, only an agent of its own can find out.
    """
    if may_differ_unseen and all(view.devices is None for view in views):
        block = -(-len(views) // _MOST_BLIND_AGENTS)
        return [rank - rank % block for rank in range(len(views))]
    firsts: dict[object, int] = {}
    keys = [None if view.devices is None else tuple(view.devices) for view in views]
    ranks = [firsts.setdefault(key, rank) for rank, key in enumerate(keys)]
    return [rank if key or not rank else None for rank, key in zip(ranks, keys, strict=True)]


class Meeting:
    """Where further agents find the first. It has no file, so nothing can be left behind."""

    def __init__(self) -> None:
        self.name = f"moneq-{os.urandom(16).hex()}"
        self._channels: list[socket.socket] = []
        self._listener = _socket()
        self._listener.bind(f"\0{self.name}")
        self._listener.listen(socket.SOMAXCONN)

    def arrivals(self) -> dict[int, Starter]:
        """By rank. Those that will come have come, since their ranks waited for that."""
        starters: dict[int, Starter] = {}
        self._listener.setblocking(False)
        with suppress(BlockingIOError):
            while True:
                channel = self._listener.accept()[0]
                self._channels.append(channel)
                with suppress(OSError, struct.error):
                    if _is_ours(channel):
                        channel.settimeout(_TIMEOUT_S)
                        (rank,) = _RANK.unpack(channel.recv(_RANK.size))
                        starters[rank] = partial(_ask_for_deputy, channel)
        return starters

    def close(self) -> None:
        for channel in (self._listener, *self._channels):
            channel.close()


def join(name: str, rank: int) -> socket.socket:
    channel = _socket()
    channel.connect(f"\0{name}")
    if not _is_ours(channel):
        raise Error("the node's first agent belongs to another user")
    channel.send(_RANK.pack(rank))
    return channel


def serve(channel: socket.socket) -> None:
    while True:
        name, descriptors, _, _ = socket.recv_fds(channel, 64, 2)
        if not name:
            return
        worker_main.fork(load_backend(name.decode()), *descriptors)
        for descriptor in descriptors:
            os.close(descriptor)


def _ask_for_deputy(further: socket.socket, backend: Backend, channel: int, lifeline: int) -> int:
    socket.send_fds(further, [backend.name.encode()], [channel, lifeline])
    return 0


def _socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def _is_ours(channel: socket.socket) -> bool:
    """Anyone on the node can connect to such a socket."""
    _, user, _ = struct.unpack("iII", channel.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return bool(user == os.geteuid())
