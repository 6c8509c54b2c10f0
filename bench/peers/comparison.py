"""Runs every tool in turn, round after round, and lays the figures side by side."""

import sys
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from support.results import ResultTable

from peers import sandbox
from peers.inside.job import Job
from peers.inside.tools import TOOLS
from peers.packages import PEERS, Failure

T = TypeVar("T")
Round = dict[Job, dict[str, float]]


class Measure(NamedTuple):
    """A row. Rows with the same job share its runs."""

    name: str
    job: Job
    figure: str  # A key of the job's result.
    cell: Callable[[list[float]], str]
    needs_samples: bool = False

    def job_of(self, tool: str) -> Job | None:
        """Returns the job for a tool, or None if the tool does not offer this."""
        shortest_s = TOOLS[tool].shortest_interval_s
        if self.needs_samples and (shortest_s is None or shortest_s > self.job.interval_s):
            return None
        return self.job._replace(tool=tool)


def compare(
    title: str, measures: Sequence[Measure], note: str, rounds: int, budget_s: float
) -> ResultTable:
    try:
        sandbox.unshare()
    except Failure as failure:
        return ResultTable(title, ("Not measured",), [(str(failure),)], {"failure": str(failure)})

    jobs = [job for measure in measures for tool in TOOLS if (job := measure.job_of(tool))]
    results, failures = _run(list(dict.fromkeys(jobs)), rounds, budget_s)

    cells = []
    figures: dict[str, dict[str, object]] = {}
    for measure in measures:
        row, of_tools = [measure.name], figures.setdefault(measure.name, {})
        for tool in TOOLS:
            job = measure.job_of(tool)
            if job is None:
                row.append("not offered")
                of_tools[tool] = None
            elif job in failures:
                row.append("FAILED")
                of_tools[tool] = {"failure": failures[job]}
            else:
                values = [result[job][measure.figure] for result in results]
                row.append(measure.cell(values))
                of_tools[tool] = {measure.figure: values}
        cells.append(tuple(row))

    reasons = dict.fromkeys(f"{job.tool} FAILED: {reason}" for job, reason in failures.items())
    return ResultTable(
        title,
        ("Measure", *(f">{tool}" for tool in TOOLS)),
        cells,
        {"packages": PEERS, "rounds": len(results), "measures": figures},
        "\n".join([f"Rounds: {len(results)}. {note}", *reasons]),
        is_met=all(job.tool in PEERS for job in failures),
    )


def _run(jobs: list[Job], rounds: int, budget_s: float) -> tuple[list[Round], dict[Job, str]]:
    failures: dict[Job, str] = {}

    def each(step: Callable[[Job], T]) -> dict[Job, T]:
        done = {}
        for job in jobs:
            if job not in failures:
                try:
                    done[job] = step(job)
                except Failure as failure:
                    failures[job] = str(failure)
        return done

    each(sandbox.launcher)  # Installing is not on the budget.
    results: list[Round] = []
    begun = time.monotonic()
    for number in range(1, max(rounds, 1) + 1):
        print(f"Peers: round {number}", file=sys.stderr)
        results.append(each(sandbox.run))
        if (time.monotonic() - begun) * (number + 1) / number > budget_s:
            break
    return results, failures
