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
    measured_j: float | None
    others_j: float | None
    split: list[str]
    labels: dict[str, str]
    job: dict[str, str]
    exit_status: int | None


def summarise(run: Run, export_warnings: Sequence[str] = ()) -> ExportSummary:
    facts = {key: getattr(run, key) for key in ExportSummary._fields if key != "headline"}
    facts |= {"headline": headline(run), "warnings": [*export_warnings, *run.warnings]}
    unknown = [key for key, own in facts.items() if isinstance(own, float) and math.isnan(own)]
    facts.update(dict.fromkeys(unknown))
    return ExportSummary(**facts)
