"""What an export says of the run as a whole."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from moneq.store.read.run import Run
from moneq.store.summary import headline


class ExportSummary(NamedTuple):
    """What an export says of its run. The fields are public, as keys of JSON."""

    headline: str
    command: str
    complete: bool
    estimated: bool
    missing: list[str]
    start_unix_s: float | None
    duration_s: float | None
    energy_j: float | None
    warnings: list[str]


def summarise(run: Run, export_warnings: Sequence[str] = ()) -> ExportSummary:
    figures = (run.start_unix_s, run.duration_s, run.energy_j)
    start_s, duration_s, energy_j = (None if math.isnan(value) else value for value in figures)
    facts = headline(run), run.command, run.complete, run.estimated, run.missing
    return ExportSummary(*facts, start_s, duration_s, energy_j, [*export_warnings, *run.warnings])
