"""A bundle: all that one node recorded, as bytes that travel through MPI or a file.

It is a fixed head, three lines of JSON, and the arrays that the first line lists. The second line
describes the run and the third the sensors, so a job has few different ones to parse. The arrays
are rows of the tables in `TABLES`, and then four for each stream's timeline. They are laid out as
in the file, with the node's own numbers for sensors and regions.

A rank whose agent is gone sends a notice in its place: the same head, and a record that names the
node. native/session/bundle.c writes that.
"""

import json
import os
import struct
import zlib
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from moneq.common.errors import Error
from moneq.common.protocol import Bytes, Record

Document = dict[str, Any]

TABLES = (
    *("rank_nodes", "node_sensors", "node_regions", "sensor_regions", "rank_regions"),
    *("calls", "errors", "counter_regions"),
)
DAMAGED = "the bundle is damaged"

_MAGIC, _NOTICE_MAGIC = b"MONEQB1\n", b"MONEQL1\n"
_HOSTS_PER_CARD = 32
_HEAD = struct.Struct("<8sQQI")  # magic, bytes of JSON, bytes of arrays, CRC-32 of both


class Bundle(NamedTuple):
    document: Document
    run: Document
    sensors: bytes = b""  # As JSON: what each stream's sensors are.
    arrays: Sequence[Bytes] = ()


def as_json(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def encode(bundle: Bundle) -> bytes:
    sizes = [len(array) for array in bundle.arrays]
    own = as_json(bundle.document | {"array_bytes": sizes})
    text = b"\n".join((own, as_json(bundle.run), bundle.sensors))
    checksum = zlib.crc32(text)
    for array in bundle.arrays:
        checksum = zlib.crc32(array, checksum)
    return b"".join((_HEAD.pack(_MAGIC, len(text), sum(sizes), checksum), text, *bundle.arrays))


def of_loss(run: Document, name: str, why: str, ranks: Sequence[int] = ()) -> Bundle:
    return Bundle({"name": name, "ranks": sorted(set(ranks)), "lost": why}, run)


def node_identity(run: Document, node: int, ranks: list[int]) -> Document:
    """What is known of a node before its sensors are."""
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
    magic, text_bytes, array_bytes, checksum = _HEAD.unpack_from(data)
    body = memoryview(data)[_HEAD.size :]
    try:
        if magic == _NOTICE_MAGIC:
            told = Record.decode(body)
            own = identity(told)
            ranks = own["ranks"] + own["guest_ranks"]
            return of_loss(own["run"], own["name"], told.text("lost"), ranks)
        if zlib.crc32(body) != checksum:
            raise ValueError
        text, run, sensors = bytes(body[:text_bytes]).split(b"\n")
        document = json.loads(text)
        arrays, start = [], text_bytes
        for size in document.pop("array_bytes"):
            arrays.append(body[start : start + size])
            start += size
        if sum(map(len, arrays)) != array_bytes:
            raise ValueError
        return Bundle(document, _run(run), sensors, arrays)
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError):
        raise Error(DAMAGED) from None


@lru_cache(maxsize=4)
def _run(text: bytes) -> Document:
    return dict(json.loads(text))


def take_whole(stream: bytearray) -> Iterator[Bundle]:
    """Removes and yields the bundles at the front of `stream` that have fully arrived."""
    while len(stream) >= _HEAD.size and len(stream) >= (size := _size(stream)):
        data = stream[:size]
        del stream[:size]
        yield decode(data)


def _size(data: bytes | bytearray) -> int:
    magic, text_bytes, array_bytes, _ = _HEAD.unpack_from(data)
    if magic[:5] == _MAGIC[:5] and b"2" <= magic[6:7] <= b"9":
        raise Error("the bundle is from a later version of moneq")
    if magic not in (_MAGIC, _NOTICE_MAGIC):
        raise Error("this is not a moneq bundle")
    return int(_HEAD.size + text_bytes + array_bytes)
