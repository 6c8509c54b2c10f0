"""Whether a bundle has the shape that the writer relies on. Its checksum shows only that it is
as it was written.
"""

import json
from collections.abc import Iterable
from functools import lru_cache
from operator import itemgetter
from typing import Any

from moneq.common.errors import Error
from moneq.store import schema
from moneq.store.bundle import DAMAGED, TABLES, Bundle, Document

_MOST_NODES, _MOST_RANKS, _MOST_COUNT = 2**20, 2**31 - 1, 2**62
_TYPES = {schema.TEXT: str, "?": bool, "<i8": int, "<f8": float}
_ROW_BYTES = [schema.row_layout(table).size for table in TABLES]
_TEXT_LISTS = ("shown", "unshown", "losses", "warnings", "missing")


class _Fields:
    """This runs for each of tens of thousands of nodes, so it compares all types at once."""

    def __init__(self, **types: type) -> None:
        self._values, self._types = itemgetter(*types), list(types.values())

    def fit(self, fields: Any) -> bool:
        return _types_of(self._values(fields)) == self._types


def _types_of(values: Iterable[object]) -> list[type]:
    return list(map(type, values))


def _columns(table: str) -> dict[str, type]:
    return {c.name: _TYPES[c.type] for c in schema.TABLES[table] if c.type in _TYPES}


_RUN = _Fields(id=str, output=str, command=str, version=str, settings=dict, ranks=int, nodes=int)
_NOTICE = _Fields(name=str, lost=str, ranks=list)
_SENSOR = _Fields(**_columns("sensors"))
_NODE = _Fields(
    **_columns("nodes"),
    **dict.fromkeys((*_TEXT_LISTS, "regions", "streams"), list),
    origin_unix_s=float,
    is_metered=bool,
    by_kind_j=dict,
)
_REGION = [str, int, float, float, float, bool, bool]


def check(bundle: Bundle) -> Bundle:
    """Raises Error. Row numbers are checked later, for many nodes at once."""
    try:
        is_sound = _is_run(bundle.run) and (
            _is_notice(bundle.document)
            if "lost" in bundle.document
            else _is_node(bundle.document) and _has_its_arrays(bundle)
        )
    except (ValueError, TypeError, LookupError, RecursionError):
        is_sound = False
    if not is_sound:
        raise Error(DAMAGED)
    return bundle


@lru_cache(maxsize=64)
def sensors_by_stream(text: bytes) -> list[list[Document]]:
    streams: list[list[Document]] = json.loads(text)
    if not all(sensors and all(map(_SENSOR.fit, sensors)) for sensors in streams):
        raise ValueError
    return streams


def _is_run(run: Document) -> bool:
    return _RUN.fit(run) and 0 <= run["ranks"] <= _MOST_RANKS and 0 <= run["nodes"] <= _MOST_NODES


def _is_notice(notice: Document) -> bool:
    return _NOTICE.fit(notice) and all(
        type(rank) is int and 0 <= rank <= _MOST_RANKS for rank in notice["ranks"]
    )


def _is_node(node: Document) -> bool:
    if not _NODE.fit(node) or node["byte_order"] not in ("<", ">"):
        return False
    counts = [node["tagging_ranks"]]
    for region in node["regions"]:
        if _types_of(region) != _REGION:
            return False
        counts.append(region[1])
    for stream in node["streams"]:
        if _types_of(stream) != [int, float]:
            return False
        counts.append(stream[0])
    return (
        0 <= min(counts) <= max(counts) <= _MOST_COUNT
        and {type(text) for key in _TEXT_LISTS for text in node[key]} <= {str}
        and set(map(type, node["by_kind_j"].values())) <= {float}
    )


def _has_its_arrays(bundle: Bundle) -> bool:
    streams, sizes = sensors_by_stream(bundle.sensors), list(map(len, bundle.arrays))
    expected = [size - size % row for size, row in zip(sizes, _ROW_BYTES, strict=False)]
    for sensors in streams:
        rows, has_gaps = sizes[len(expected)] // 8, sizes[len(expected) + 3] > 0
        cells = rows * len(sensors)
        expected += rows * 8, cells * 8, cells * 4, cells * 4 * has_gaps
    return (
        sizes == expected
        and len(sizes) == len(_ROW_BYTES) + 4 * len(streams)
        and len(streams) == len(bundle.document["streams"])
    )
