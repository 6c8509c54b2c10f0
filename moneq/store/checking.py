"""Whether a bundle has the shape that the writer relies on. Its checksum shows only that it is
as it was written.
"""

import json
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from moneq import _bundle
from moneq._bundle import Bundle, Document
from moneq._errors import Error
from moneq.store import schema

_Test = Callable[[Any], bool]

_MOST_NODES = 2**20
_CELL_BYTES = (8, 4, 4)  # Of a timeline's value, peak and gaps.


def _of_type(kind: type) -> _Test:
    return lambda value: type(value) is kind


def _whole(lowest: int, highest: int) -> _Test:
    return lambda value: type(value) is int and lowest <= value <= highest


def _list(test: _Test) -> _Test:
    return lambda values: type(values) is list and all(map(test, values))


def _row(*tests: _Test) -> _Test:
    return lambda row: (
        type(row) is list
        and len(row) == len(tests)
        and all(test(value) for test, value in zip(tests, row, strict=True))
    )


def _fields(**tests: _Test) -> _Test:
    return lambda fields: (
        type(fields) is dict and all(test(fields.get(key)) for key, test in tests.items())
    )


def _text(value: Any) -> bool:
    return type(value) is str


def _attribute(value: Any) -> bool:
    return type(value) is str and "\0" not in value


def _real(value: Any) -> bool:
    return type(value) is float or (type(value) is int and abs(value) < 2**64)


def _joules_by_kind(value: Any) -> bool:
    return type(value) is dict and all(map(_real, value.values()))


_FLAG, _COUNT, _RANK = _of_type(bool), _whole(0, 2**62), _whole(0, 2**31 - 1)
_BY_COLUMN_TYPE = {schema.TEXT: _text, "?": _FLAG, "<i8": _COUNT, "<f8": _real}
_TEXTS = _list(_text)

_is_run = _fields(
    **dict.fromkeys(("id", "output", "command", "version"), _attribute),
    settings=_of_type(dict),
    ranks=_RANK,
    nodes=_whole(0, _MOST_NODES),
)
_is_notice = _fields(name=_text, lost=_text, ranks=_list(_RANK))
_is_node = _fields(
    **{column.name: _BY_COLUMN_TYPE[column.type] for column in schema.TABLES["nodes"]},
    **dict.fromkeys(("shown", "unshown", "losses", "warnings"), _TEXTS),
    byte_order=lambda value: value in ("<", ">"),
    origin_unix_s=_real,
    is_metered=_FLAG,
    missing=_list(_attribute),
    by_kind_j=_joules_by_kind,
    regions=_list(_row(*(_BY_COLUMN_TYPE[column.type] for column in schema.TABLES["regions"]))),
    streams=_list(_row(_COUNT, _real)),
)
_is_sensor = _fields(
    **{c.name: _text if c.type == schema.TEXT else _real for c in schema.TABLES["sensors"][:-2]}
)
_ROW_BYTES = [schema.row_layout(table).size for table in _bundle.TABLES]


def check(bundle: Bundle) -> Bundle:
    """Raises Error. Row numbers are checked later, for many nodes at once."""
    document = bundle.document
    is_sound = _is_notice(document) if "lost" in document else _is_node(document) and _fits(bundle)
    if not (is_sound and _is_run(bundle.run)):
        raise Error(_bundle.DAMAGED)
    return bundle


@lru_cache(maxsize=64)
def sensors_by_stream(text: bytes) -> list[list[Document]]:
    try:
        streams: list[list[Document]] = json.loads(text)
    except (ValueError, RecursionError):
        raise Error(_bundle.DAMAGED) from None
    if not _list(_list(_is_sensor))(streams) or not all(streams):
        raise Error(_bundle.DAMAGED)
    return streams


def _fits(bundle: Bundle) -> bool:
    streams, sizes = sensors_by_stream(bundle.sensors), list(map(len, bundle.arrays))
    expected = [size - size % row for size, row in zip(sizes, _ROW_BYTES, strict=False)]
    if not len(sizes) - len(_ROW_BYTES) == 4 * len(streams) == 4 * len(bundle.document["streams"]):
        return False
    for sensors in streams:
        rows, has_gaps = sizes[len(expected)] // 8, sizes[len(expected) + 3] > 0
        value, peak, gaps = (rows * len(sensors) * size for size in _CELL_BYTES)
        expected += [rows * 8, value, peak, gaps * has_gaps]
    return sizes == expected
