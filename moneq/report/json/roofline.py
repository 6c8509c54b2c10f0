"""The JSON of `moneq roofline`."""

import json
import math
from collections.abc import Iterator
from typing import Any

from moneq.analysis.roofline.checks import limits
from moneq.analysis.roofline.peaks import PEAKS, PIPES, TERA
from moneq.analysis.roofline.roofline import Roofline, Summary
from moneq.analysis.roofline.samples import MEASURES


def json_lines(found: Roofline) -> Iterator[str]:
    """A line for each entry of a list, since a system's log may have many thousands of jobs."""
    gpus = [
        {
            "name": roof.name,
            "tensor": roof.tensor,
            "peaks": {name: roof.peak(name) / TERA for name in PEAKS},
        }
        for roof in found.roofs
    ]
    head = _figures(found.total) | {"warnings": found.warnings, "limits": limits(found.roofs)}
    yield json.dumps(head | {"gpus": gpus}, indent=2).removesuffix("\n}") + ","
    lists = {"workloads": found.workloads, "jobs": found.jobs, "regions": found.regions}
    for key, summaries in lists.items():
        yield f'  "{key}": ['
        for number, summary in enumerate(summaries, 1):
            file, roof, name = summary.key
            entry = {} if key == "workloads" else {"name": name}
            entry |= {"file": file, "gpu": roof.name if roof else "", **_figures(summary)}
            yield f"    {json.dumps(entry)}{',' * (number < len(summaries))}"
        yield "  ]" + "," * (key != "regions")
    yield "}"


def _figures(summary: Summary) -> dict[str, Any]:
    return {
        **{
            name: summary.count(name)
            for name in ("samples", "dropped", "blank", "mig", "zero_dram")
        },
        "memory_bound": _number(summary.memory_bound()),
        "compute_bound": _number(summary.compute_bound()),
        "flop_share": {pipe: _number(summary.flop_share(pipe)) for pipe in PIPES},
        "median_intensity": {measure: _number(summary.median(measure)) for measure in MEASURES},
        "flop_per_s": _number(summary.flop_per_s),
        "flop_per_j": _number(summary.flop_per_j),
    }


def _number(value: float) -> float | None:
    return value if math.isfinite(value) else None
