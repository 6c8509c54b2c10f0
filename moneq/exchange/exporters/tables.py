"""Tables as CSV and Parquet, a batch of rows at a time."""

import csv
import json
from collections.abc import Iterable
from functools import cache
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moneq.common.extras import needed_for
from moneq.store.read.tables import Columns


def write_csv(path: str, batches: Iterable[Columns]) -> None:
    with open(path, "w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        for number, batch in enumerate(batches):
            if not number:
                writer.writerow(batch)
            writer.writerows(zip(*map(_cells, batch.values()), strict=True))


def write_parquet(path: str, batches: Iterable[Columns], summary: dict[str, Any]) -> None:
    with needed_for("export to Parquet"):
        import pyarrow as pa
        import pyarrow.parquet as pq

    rest = iter(batches)
    first = next(rest)
    types = {
        name: pa.string() if values.dtype == object else pa.from_numpy_dtype(values.dtype)
        for name, values in first.items()
    }
    schema = pa.schema(types, {"moneq": json.dumps(summary)})
    labels = [name for name, values in first.items() if values.dtype == object]
    with open(path, "wb") as file, pq.ParquetWriter(file, schema, use_dictionary=labels) as writer:
        for batch in chain([first], rest):
            # NaN becomes null, which a sum skips in every tool.
            arrays = [pa.array(batch[name], types[name], from_pandas=True) for name in types]
            writer.write_table(pa.table(arrays, schema=schema))


def _cells(values: NDArray[Any]) -> Iterable[Any]:
    if values.dtype == object:
        return map(_inert, values.tolist())
    cells = values.astype(object)
    if values.dtype.kind == "f":
        cells[np.isnan(values)] = None
    return cells


@cache
def _inert(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula, however it is quoted."""
    is_formula = text.startswith(("\t", "\r")) or text.lstrip().startswith(tuple("=+-@"))
    return "'" * is_formula + text.replace("\0", "\\x00")
