"""A bundle: all that one node recorded, as bytes that travel through MPI or a file.

It is a fixed head, a JSON document, and the binary arrays that the document lists.

A rank whose agent is gone sends a notice in its place: the same head, and a record that names the
node. native/bundle.c writes that.
"""

import json
import os
import re
import struct
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from moneq._errors import Error, cause
from moneq._wire import Record

Document = dict[str, Any]

_MAGIC, _NOTICE_MAGIC = b"MONEQB1\n", b"MONEQL1\n"
_HOSTS_PER_CARD = 32
_HEAD = struct.Struct("<8sQQI")  # magic, bytes of JSON, bytes of arrays, CRC-32 of both


class Bundle(NamedTuple):
    document: Document
    arrays: list[memoryview]


def encode(document: Document, arrays: Sequence[bytes] = ()) -> bytes:
    sizes = [len(array) for array in arrays]
    text = json.dumps({**document, "array_bytes": sizes}, separators=(",", ":")).encode()
    checksum = 0
    for piece in (text, *arrays):
        checksum = zlib.crc32(piece, checksum)
    return b"".join((_HEAD.pack(_MAGIC, len(text), sum(sizes), checksum), text, *arrays))


def node_identity(run: Document, node: int, ranks: list[int]) -> Document:
    """How every bundle's document begins."""
    lists: Document = {key: [] for key in ("guest_ranks", "doubts", "shortcomings", "unshown")}
    return {"run": run, "node": node, "name": os.uname().nodename, "ranks": ranks, **lists}


def identity(told: Record) -> Document:
    """The same, from what a node's lowest rank says of it."""
    run = json.loads(told.text("run")) | {"nodes": told.number("nodes")}
    own = node_identity(run, told.number("node"), list(map(int, told.all("rank"))))
    own.update(name=told.text("host"), guest_ranks=list(map(int, told.all("guest"))))
    if told.text("card"):
        own["name"] = "R{}-C{}-M{}-N{}".format(*told.number("card").to_bytes(4, "big"))
        if told.number("hosts") < _HOSTS_PER_CARD:
            own["doubts"].append(
                "the job has only part of a node card. EMON measures all its "
                f"{_HOSTS_PER_CARD} compute nodes, so the others' energy is in the total."
            )
    return own


def as_told(own: Document) -> Document:
    """The fields from which `identity` would make it again."""
    return {
        "run": json.dumps(own["run"]),
        "nodes": own["run"]["nodes"],
        "node": own["node"],
        "host": own["name"],
        "rank": own["ranks"],
    }


def decode(data: bytes | bytearray) -> Bundle:
    if len(data) < _HEAD.size or _size(data) != len(data):
        raise Error("the bundle is cut short")
    magic, text_bytes, _, checksum = _HEAD.unpack_from(data)
    body = memoryview(data)[_HEAD.size :]
    if magic == _MAGIC and (zlib.crc32(body) != checksum or text_bytes > len(body)):
        raise Error("the bundle is damaged")
    try:
        if magic == _NOTICE_MAGIC:
            told = Record.decode(body)
            return Bundle(identity(told) | {"lost": told.text("lost")}, [])
        document = json.loads(bytes(body[:text_bytes]))
    except (ValueError, TypeError, OverflowError):
        raise Error("the bundle is damaged") from None
    arrays, start = [], text_bytes
    for size in document.pop("array_bytes"):
        arrays.append(body[start : start + size])
        start += size
    return Bundle(document, arrays)


def take_whole(stream: bytearray) -> Iterator[Bundle]:
    """Removes and yields the bundles at the front of `stream` that have fully arrived."""
    while len(stream) >= _HEAD.size and len(stream) >= (size := _size(stream)):
        data = stream[:size]
        del stream[:size]
        yield decode(data)


def save(bundle: bytes | bytearray, parts: str, node: int, spool: str) -> None:
    """Saves it in `parts`, or else raises an Error that says where the data is."""
    try:
        _write(bundle, parts, node)
    except OSError as error:
        problem = f"cannot save to {parts} ({cause(error)})."
        try:
            kept = f"{os.uname().nodename}:{_write(bundle, spool, node)}"
        except OSError:
            raise Error(f"{problem} The raw samples stay in {spool}.") from None
        raise Error(f"{problem} Copy {kept} there, and run `moneq recover`.") from None


def _write(bundle: bytes | bytearray, folder: str, node: int) -> str:
    """The file appears whole or not at all."""
    os.makedirs(folder, exist_ok=True)
    path = os.path.join(folder, f"node-{node}.bundle")
    try:
        with open(f"{path}.tmp", "wb") as file:
            file.write(bundle)
            file.flush()
            os.fsync(file.fileno())
        os.replace(f"{path}.tmp", path)
    finally:
        with suppress(OSError):
            os.unlink(f"{path}.tmp")
    return path


def saved_in(folder: str) -> dict[int, str]:
    """The paths of the bundles in a folder, by node."""
    matches = (re.fullmatch(r"node-(\d+)\.bundle", entry) for entry in os.listdir(folder))
    return {int(match[1]): os.path.join(folder, match[0]) for match in matches if match}


def _size(data: bytes | bytearray) -> int:
    magic, text_bytes, array_bytes, _ = _HEAD.unpack_from(data)
    if magic not in (_MAGIC, _NOTICE_MAGIC):
        raise Error("this is not a moneq bundle")
    return int(_HEAD.size + text_bytes + array_bytes)
