"""Writes a run in the format that the output's suffix names."""

import math
from collections.abc import Iterable
from typing import Any

from moneq.exchange.exporters import moneq_text, perfetto, tables
from moneq.exchange.exporters.guard import replacing_export
from moneq.exchange.exporters.trace import Trace
from moneq.store.read.run import Run
from moneq.store.read.series import Node
from moneq.store.read.tables import sample_batches, whole
from moneq.store.summary import headline


def export_table(run: Run, nodes: Iterable[Node], table: str, path: str, suffix: str) -> None:
    batches = sample_batches(nodes) if table == "samples" else [whole(run, table)]
    with replacing_export(path) as draft:
        if suffix == ".csv":
            tables.write_csv(draft, batches)
        else:
            tables.write_parquet(draft, batches, _summary(run, []))


def export_trace(run: Run, nodes: Iterable[Node], path: str, suffix: str) -> list[str]:
    """Returns warnings of what the trace lacks."""
    trace = Trace(run)
    summary = _summary(run, trace.warnings)
    if suffix == ".otf2":
        from moneq.exchange.exporters import otf2_archive

        otf2_archive.write(path, run, nodes, trace, summary)
    elif suffix == ".json":
        with replacing_export(path) as draft:
            perfetto.write(draft, run, nodes, trace, summary)
    else:
        with replacing_export(path) as draft:
            return trace.warnings + moneq_text.write(draft, run, nodes, trace)
    return trace.warnings


def _summary(run: Run, warnings: list[str]) -> dict[str, Any]:
    """Its keys are public. Most are those of the JSON report."""
    figures = {key: getattr(run, key) for key in ("start_unix_s", "duration_s", "energy_j")}
    return {
        "headline": headline(run),
        **{key: getattr(run, key) for key in ("command", "complete", "estimated", "missing")},
        **{key: None if math.isnan(value) else value for key, value in figures.items()},
        "warnings": warnings + run.warnings,
    }
