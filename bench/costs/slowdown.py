"""How much slower real programs run under `moneq run`, with a rank on every core."""

import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import stats
from support.machine import PROGRAMS, compile_c
from support.results import ResultTable, mpi_tool

import moneq

_HPCC_INPUT = Path("/usr/share/doc/hpcc/examples/_hpccinf.txt")
# A Lennard-Jones liquid. The first run is the warm-up.
_LAMMPS_INPUT = """
lattice fcc 0.8
region cube block 0 16 0 16 0 16
create_box 1 cube
create_atoms 1 box
mass 1 1.0
velocity all create 2.0 4711 loop geom
pair_style lj/cut 2.5
pair_coeff 1 1 1.0 1.0
fix move all nve
run 250
run 600
"""
_NOTE = """\
{rounds} pairs of runs on {ranks} ranks, in alternating order, with 95% confidence intervals.
The timed part follows a warm-up. The whole job also has the start of `moneq run`, and the file."""


class Program(NamedTuple):
    name: str
    mpiexec: str | None
    words: list[str]
    timed: str = r"seconds=(\S+)"  # Its last match is the seconds of the timed part.
    log: str = ""  # Where it reports, if not on standard output.


class Times(NamedTuple):
    timed_s: float
    whole_s: float


def _programs(ranks: int) -> Iterator[Program]:
    mpicc, mpiexec = mpi_tool("mpicc"), mpi_tool("mpiexec")
    kernels = compile_c("kernels.c", mpicc) if mpicc else "mpicc"
    yield Program("STREAM triad", mpicc and mpiexec, [kernels, "triad"])
    yield Program("DGEMM", mpiexec, [sys.executable, str(PROGRAMS / "dgemm.py")])
    yield Program("Allreduce loop", mpicc and mpiexec, [kernels, "allreduce"])

    debians = shutil.which("mpiexec.openmpi")  # They are built with that MPI.
    if _HPCC_INPUT.exists():
        text = _HPCC_INPUT.read_text()
        for key, value in {"Ns": 1500, "Ps": 1, "Qs": ranks}.items():
            text = re.sub(rf"^\d+( +{key})", rf"{value}\1", text, flags=re.M)
        Path("hpccinf.txt").write_text(text)
    hpl = r"HPL_time=(\S+)", "hpccoutf.txt"
    yield Program("hpcc (HPL is timed)", debians if _HPCC_INPUT.exists() else None, ["hpcc"], *hpl)
    Path("in.liquid").write_text(_LAMMPS_INPUT)
    yield Program("LAMMPS", debians, ["lmp", "-in", "in.liquid"], r"Loop time of (\S+)")


def _run(program: Program, ranks: int, is_measured: bool) -> Times:
    wrapper = [sys.executable, "-m", "moneq", "run", "-o", "job.h5", "--"] if is_measured else []
    threads = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
    words = [str(program.mpiexec), "-n", str(ranks), *wrapper, *program.words]
    begun_s = time.monotonic()
    text = subprocess.check_output(words, env=os.environ | threads, text=True)
    whole_s = time.monotonic() - begun_s
    if program.log:
        text = Path(program.log).read_text()
        os.unlink(program.log)
    if is_measured:
        if not moneq.load("job.h5").complete:
            raise RuntimeError(f"{program.name} was not recorded whole")
        os.unlink("job.h5")
    return Times(float(re.findall(program.timed, text)[-1]), whole_s)


def _pair(program: Program, ranks: int, measured_first: bool) -> tuple[Times, Times]:
    times = {own: _run(program, ranks, own) for own in (measured_first, not measured_first)}
    return times[True], times[False]


def _interval(differences: Sequence[float]) -> tuple[float, float, float]:
    """Their mean, and Student's 95% interval around it."""
    low, high = stats.ttest_1samp(differences, 0).confidence_interval(0.95)
    return float(np.mean(differences)), float(low), float(high)


def slowdown_tables(rounds: int) -> Iterator[ResultTable]:
    ranks, figures = len(os.sched_getaffinity(0)), {}
    cells: list[tuple[str, ...]] = []
    for program in _programs(ranks):
        if not (program.mpiexec and shutil.which(program.words[0])):
            cells.append((program.name, "not installed", "", "", ""))
            continue
        pairs = [_pair(program, ranks, turn % 2 == 1) for turn in range(rounds)]
        logs = [np.log(ours.timed_s / plain.timed_s) for ours, plain in pairs]
        slowdown = 100 * np.expm1(_interval(logs))
        added_s = _interval([ours.whole_s - plain.whole_s for ours, plain in pairs])
        timed_s, whole_s = np.median([plain for _, plain in pairs], axis=0)
        cells.append(
            (
                program.name,
                f"{timed_s:.2f} s",
                "{:+.1f}% ({:+.1f} to {:+.1f})".format(*slowdown),
                f"{whole_s:.2f} s",
                "{:+.2f} s ({:+.2f} to {:+.2f})".format(*added_s),
            )
        )
        figures[program.name] = [
            {"moneq": ours._asdict(), "plain": plain._asdict()} for ours, plain in pairs
        ]
    headers = ("Program", ">Timed part", ">Slowdown", ">Whole job", ">Added")
    note = _NOTE.format(rounds=rounds, ranks=ranks)
    yield ResultTable("Slowdown with every core busy", headers, cells, figures, note)
