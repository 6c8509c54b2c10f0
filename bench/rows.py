"""A benchmark's result: our figure beside a reference that was measured in turn with it."""

import os
import shutil
import subprocess
import sys
from statistics import median
from typing import NamedTuple

UNITS = {"ns": 1e9, "µs": 1e6, "ms": 1e3, "s": 1.0, "MiB": 2**-20}


class Row(NamedTuple):
    measure: str
    unit: str
    reference: str
    rounds: list[tuple[float, float]]  # Our seconds or bytes, and the reference's.
    most: float | None = None
    most_ratio: float | None = None
    most_added: float | None = None

    @property
    def ours(self) -> float:
        return median(ours for ours, _ in self.rounds) * UNITS[self.unit]

    @property
    def added(self) -> float:
        return median(ours - theirs for ours, theirs in self.rounds) * UNITS[self.unit]

    @property
    def ratios(self) -> list[float]:
        return sorted(ours / theirs for ours, theirs in self.rounds)

    @property
    def is_met(self) -> bool:
        if self.most_ratio:
            return median(self.ratios) <= self.most_ratio
        if self.most_added:
            return self.added <= self.most_added
        return self.most is None or self.ours <= self.most

    def cells(self) -> tuple[str, ...]:
        theirs = median(theirs for _, theirs in self.rounds) * UNITS[self.unit]
        target = ""
        if self.most_added:
            target = f"{self.added:+.1f} of +{self.most_added} {self.unit}"
        elif self.most or self.most_ratio:
            target = f"{self.most} {self.unit}" if self.most else f"{self.most_ratio}x"
        return (
            self.measure,
            f"{self.ours:.3g} {self.unit}",
            f"{self.reference}: {theirs:.3g} {self.unit}",
            f"{median(self.ratios):.2f} ({self.ratios[0]:.2f}-{self.ratios[-1]:.2f})",
            target and f"{target}: {'met' if self.is_met else 'MISSED'}",
        )


def mpi_tool(name: str) -> str | None:
    return shutil.which(name, path=f"{os.path.dirname(sys.executable)}:{os.getenv('PATH')}")


def mpich_tools() -> tuple[str, str] | None:
    """mpicc and mpiexec, if they are those of the one MPI that can emulate nodes."""
    mpicc, mpiexec = mpi_tool("mpicc"), mpi_tool("mpiexec")
    if mpicc and mpiexec and b"HYDRA" in subprocess.check_output([mpiexec, "--version"]):
        return mpicc, mpiexec
    return None


def printed_number(*command: object) -> float:
    return float(subprocess.check_output(list(map(str, command))))
