"""The tables of the file: each column's name, type and unit."""

import struct
from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple

FORMAT = "moneq"
FORMAT_VERSION = 1

TEXT = "text"  # UTF-8, as wide as the table's longest.


class Column(NamedTuple):
    name: str
    type: str
    unit: str = ""
    row_of: str = ""  # The table that this column is a row number of.


def _text(name: str) -> Column:
    return Column(name, TEXT)


def _count(name: str) -> Column:
    return Column(name, "<i8")


def _flag(name: str) -> Column:
    return Column(name, "?")


def _seconds(name: str) -> Column:
    return Column(name, "<f8", "s")


def _joules(name: str) -> Column:
    return Column(name, "<f8", "J")


def _events(name: str) -> Column:
    return Column(name, "<f8", "events")


def _in_sensor_unit(name: str) -> Column:
    return Column(name, "<f8", "the sensor's")


_RANK = Column("rank", "<i4")
_NODE = Column("node", "<i4", row_of="nodes")
_REGION = Column("region", "<i4", row_of="regions")
_SENSOR = Column("sensor", "<i4", row_of="sensors")
_TIMELINE = Column("timeline", "<i4")
_ENERGIES = (_joules("energy_j"), _joules("self_j"))

TABLES: dict[str, tuple[Column, ...]] = {
    "warnings": (_text("text"),),
    "kinds": (_text("kind"), _joules("energy_j")),
    "regions": (
        _text("name"),
        _count("calls"),
        _seconds("time_s"),
        *_ENERGIES,
        _flag("too_short"),
        _flag("left_open"),
        _joules("uncertainty_j"),
        *(Column(f"fitted_{name}_w", "<f8", "W") for name in ("power", "low", "high")),
    ),
    "nodes": (
        _text("name"),
        _flag("complete"),
        _flag("estimated"),
        _count("tagging_ranks"),
        _seconds("start_s"),
        _seconds("duration_s"),
        _joules("energy_j"),
        _joules("untagged_j"),
        _seconds("cpu_time_s"),
        _seconds("clock_offset_s"),
        _seconds("clock_error_s"),
        _flag("shared"),
    ),
    "sensors": (
        *map(_text, ("backend", "name", "kind", "unit", "device", "part_of", "limits")),
        _in_sensor_unit("resolution"),
        _in_sensor_unit("wraps_at"),
        _seconds("refresh_s"),
        _TIMELINE,
        Column("column", "<i4"),
        _text("model"),
        _text("includes"),
    ),
    "rank_nodes": (_RANK, _NODE),
    "node_sensors": (
        _NODE,
        _SENSOR,
        _flag("counted"),
        _joules("energy_j"),
        _in_sensor_unit("mean"),
        _in_sensor_unit("peak"),
        *map(_count, ("samples", "missed_ticks", "gaps", "resets")),
        _seconds("lost_s"),
    ),
    "node_regions": (_NODE, _REGION, *_ENERGIES),
    "sensor_regions": (_NODE, _SENSOR, _REGION, *_ENERGIES),
    "counter_regions": (_NODE, _SENSOR, _REGION, *map(_events, ("count", "self_count"))),
    "rank_regions": (_RANK, _REGION, _count("calls"), _seconds("time_s"), _seconds("self_s")),
    "calls": (_RANK, _REGION, Column("thread", "<i4"), _seconds("start_s"), _seconds("end_s")),
    "streams": (
        _NODE,
        _TIMELINE,
        *map(_count, ("first_row", "rows", "samples_per_row")),
        _seconds("interval_s"),
    ),
}

# Nodes send these too. The file keeps only what store/write/uncertainty.py makes of them.
ALL_TABLES = TABLES | {
    "errors": (
        _REGION,
        *map(_joules, ("bias_j", "systematic_j")),
        Column("variance_j2", "<f8", "J2"),
        _joules("prior_j"),
        _flag("is_fitted"),
    )
}


@cache
def row_layout(table: str) -> struct.Struct:
    """Of a table with no text, in this machine's byte order."""
    codes = {"<i4": "i", "<i8": "q", "<f8": "d", "?": "?"}
    return struct.Struct("=" + "".join(codes[column.type] for column in ALL_TABLES[table]))


def pack(table: str, rows: Iterable[Sequence[object]]) -> bytes:
    layout = row_layout(table)
    return b"".join([layout.pack(*row) for row in rows])
