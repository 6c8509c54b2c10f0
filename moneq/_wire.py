"""Messages between a node's lowest rank and its agent: a kind, a length and the bytes."""

import json
import socket
import struct
from typing import Any

AGENT_FD = 3

# The rank's requests, in their usual order. Each gets one REPLY or FAILURE.
PREPARE = b"P"  # Find sensors and make the spool, or name the ranks that must first ASSIST.
ASSIST = b"A"  # From such a rank, to an agent of its own: be a further agent of the first.
CONCLUDE = b"C"  # The further agents are up. Finish what PREPARE began.
START = b"S"  # Take the first sample.
STOP = b"T"  # Take the last sample, and reply with the node's bundle.
WRITE = b"W"  # On the writer: the next piece of the job's bundles.
PUBLISH = b"U"  # On the writer: finish the file.
DISCARD = b"D"  # The file is out, or no run began. Remove the spool and end.
LEAVE = b"L"  # There will be no gather. Save the run through files and end.

REPLY = b"r"
FAILURE = b"f"

_HEAD = struct.Struct("<cQ")

Bytes = bytes | bytearray | memoryview
Json = dict[str, Any]


def send(channel: socket.socket, kind: bytes, payload: Bytes | Json) -> None:
    body = json.dumps(payload).encode() if isinstance(payload, dict) else payload
    # The application may have left SIGPIPE fatal.
    channel.sendall(_HEAD.pack(kind, len(body)), socket.MSG_NOSIGNAL)
    if len(body):
        channel.sendall(body, socket.MSG_NOSIGNAL)


def receive(channel: socket.socket) -> tuple[bytes, bytearray]:
    """Raises EOFError if the other side has gone."""
    kind, size = _HEAD.unpack(_receive_exactly(channel, _HEAD.size))
    return kind, _receive_exactly(channel, size)


def _receive_exactly(channel: socket.socket, size: int) -> bytearray:
    body = bytearray(size)
    rest = memoryview(body)
    while len(rest):
        count = channel.recv_into(rest)
        if not count:
            raise EOFError
        rest = rest[count:]
    return body
