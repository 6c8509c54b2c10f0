"""What moneq costs a C program: a tag pair, and the resident memory of a rank and `moneq run`."""

import os
import shlex
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from rows import Row, mpi_tool, printed_number

HERE = Path(__file__).resolve().parent
FAST = ["env", "MONEQ_INTERVAL=1ms"]
# Only MPICH heeds it.
TWO_NODES = ["MPIR_CVAR_NUM_CLIQUES=2", "MPIR_CVAR_CLIQUES_BY_BLOCK=1"]


def build(
    name: str, mpicc: str | None, is_disabled: bool = False, source: str = "native_rank.c"
) -> str:
    options = ["--cflags", *["--libs"] * (not is_disabled), *["--serial"] * (not mpicc)]
    config = [sys.executable, "-m", "moneq", "config", *options]
    flags = subprocess.check_output(config, text=True, env=os.environ | {"MPICC": mpicc or ""})
    compiler = [mpicc] if mpicc else os.environ.get("CC", "cc").split()
    words = [
        "-O2",
        "-Wall",
        "-Wextra",
        *["-DMONEQ_DISABLE"] * is_disabled,
        str(HERE / source),
        *shlex.split(flags),
    ]
    subprocess.run([*compiler, *words, "-o", name], check=True)
    return f"./{name}"


def native_rows(rounds: int) -> Iterator[Row]:
    serial = build("serial", None)
    outputs = (subprocess.check_output([*FAST, serial, "tags"]).split() for _ in range(rounds))
    pairs = [(float(ours), float(theirs)) for ours, theirs in outputs]
    yield Row("Tag pair in C", "ns", "two clock reads", pairs, most=100)

    cases = {"alone": (FAST, serial, build("serial_off", None, is_disabled=True))}
    mpicc, mpiexec = mpi_tool("mpicc"), mpi_tool("mpiexec")
    if mpicc and mpiexec:
        programs = build("mpi", mpicc), build("mpi_off", mpicc, is_disabled=True)
        cases["4 ranks"] = ([*FAST, mpiexec, "-n", "4"], *programs)
        cases["4 ranks, 2 nodes"] = ([*FAST, *TWO_NODES, mpiexec, "-n", "4"], *programs)
    for name, (launcher, ours, theirs) in cases.items():
        pairs = [
            (printed_number(*launcher, ours, "memory"), printed_number(*launcher, theirs, "memory"))
            for _ in range(rounds)
        ]
        yield Row(f"A C rank's peak memory, {name}", "MiB", "compiled away", pairs, most_added=2)

    parents_peak = ["sh", "-c", "awk '/VmHWM/ { print $2 * 1024 }' /proc/$PPID/status"]
    wrappers = (
        [sys.executable, "-m", "moneq", "run", "--"],
        [sys.executable, "-c", "import subprocess, sys; subprocess.run(sys.argv[1:])"],
    )
    pairs = [
        (printed_number(*wrappers[0], *parents_peak), printed_number(*wrappers[1], *parents_peak))
        for _ in range(rounds)
    ]
    yield Row("Peak memory of moneq run", "MiB", "subprocess.run", pairs)
