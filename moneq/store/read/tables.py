"""A run's tables with names in place of row numbers, as pandas, CSV and Parquet get them."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moneq.store import schema
from moneq.store.read.run import Run
from moneq.store.read.series import Node, Series, by_node, node_names

Columns = dict[str, NDArray[Any]]  # Text is `str` in arrays of objects.

TABLES = ("samples", "regions", "nodes", *schema.LONG_TABLES)

_BATCH_ROWS = 2**16
_LABELS = {
    **dict.fromkeys(("node", "backend", "sensor", "kind", "unit"), "O"),
    **dict.fromkeys(("counted", "estimated"), "?"),
}
_FIGURES = {
    **dict.fromkeys(("time_s", "value", "peak", "power_w", "energy_j"), "f8"),
    "gaps": "i8",
}


def whole(run: Run, table: str) -> Columns:
    """Returns the columns of one of `TABLES`. Raises KeyError for another name."""
    if table not in TABLES:
        raise KeyError(f"there is no table {table!r}. Use one of {', '.join(TABLES)}.")
    if table != "samples":
        return _named(run, table)
    batches = list(sample_batches(by_node(run)))
    return {
        name: np.concatenate([batch.pop(name) for batch in batches]) for name in list(batches[0])
    }


def sample_batches(nodes: Iterable[Node]) -> Iterator[Columns]:
    """Yields the table `samples` in at least one batch, so that an empty one has its columns."""
    labels: list[tuple[Any, ...]] = []
    figures: list[list[NDArray[Any]]] = []
    rows = 0
    for node in nodes:
        for series in node.series:
            for start in range(0, len(series.energy_j), _BATCH_ROWS):
                if rows >= _BATCH_ROWS:
                    yield _batch(labels, figures)
                    labels, figures, rows = [], [], 0
                sensor = series.sensor
                described = sensor.backend, sensor.name, sensor.kind, sensor.unit
                labels.append((node.name, *described, series.counted, series.estimated))
                figures.append([array[start : start + _BATCH_ROWS] for array in _figures(series)])
                rows += len(figures[-1][0])
    yield _batch(labels, figures)


def _figures(series: Series) -> list[NDArray[Any]]:
    line = series.timeline
    return [line.time_s, line.value, line.peak, line.power_w, series.energy_j, line.gaps]


def _batch(labels: list[tuple[Any, ...]], figures: list[list[NDArray[Any]]]) -> Columns:
    table = np.array(labels, list(_LABELS.items()))
    lengths = [len(arrays[0]) for arrays in figures]
    return {name: np.repeat(table[name], lengths) for name in _LABELS} | {
        name: np.concatenate([np.empty(0, dtype), *(arrays[place] for arrays in figures)])
        for place, (name, dtype) in enumerate(_FIGURES.items())
    }


def _named(run: Run, name: str) -> Columns:
    table, nodes = getattr(run, name), np.array(node_names(run), object)
    columns: Columns = {}
    for column in schema.TABLES[name]:
        values = table[column.name]
        if column.row_of == "sensors":
            sensors = run.sensors[values]
            columns |= {"backend": sensors["backend"], "sensor": sensors["name"]}
            columns |= {"kind": sensors["kind"], "unit": sensors["unit"]}
        elif column.row_of:
            names = nodes if column.row_of == "nodes" else run.regions["name"]
            columns[column.name] = names[values]
        else:
            columns[column.name] = values
    if name == "nodes":
        columns["name"] = nodes
    elif name == "regions":
        columns["estimated"] = np.full(len(table), run.estimated)
    elif "energy_j" in columns:
        columns["estimated"] = run.nodes["estimated"][table["node"]]
        if "sensor" in columns:
            columns["counted"] = _is_counted(run, table)
            columns["estimated"] &= columns["counted"]
            columns["estimated"] |= columns["backend"] == "estimate"
    return columns


def _is_counted(run: Run, table: NDArray[np.void]) -> NDArray[np.bool_]:
    def keys(rows: NDArray[np.void]) -> Any:
        return rows["node"].astype(np.int64) * len(run.sensors) + rows["sensor"]

    return np.isin(keys(table), keys(run.node_sensors[run.node_sensors["counted"]]))
