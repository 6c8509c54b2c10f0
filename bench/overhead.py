"""What moneq costs, each figure beside a reference that is measured in turn with it.

Exits with 1 if a target is missed.
"""

import argparse
import ctypes
import os
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from back_ends import absent_rows, stuck_rows
from rows import Row, mpi_tool, printed_number

import moneq
from moneq.report.layout import table
from native import native_rows

HERE = Path(__file__).resolve().parent
ZONES = {"0": "package-0", "0:0": "dram", "1": "package-1", "1:0": "dram"}
# The agent loads numpy and h5py at the start of a run, which is no cost of a sample.
SETTLE_S = 0.7
WINDOW_S = 1.5
TAG_PAIRS = 300_000


def plant_zones(sysroot: Path) -> None:
    for number, name in ZONES.items():
        zone = sysroot / f"sys/class/powercap/intel-rapl:{number}"
        zone.mkdir(parents=True)
        (zone / "name").write_text(f"{name}\n")
        (zone / "max_energy_range_uj").write_text("262143328850\n")
        (zone / "energy_uj").write_text("81723456789\n")


def agent_clock() -> int:
    """The CPU clock of the whole agent, which is the other process with our spool mapped."""
    for maps in Path("/proc").glob("[0-9]*/maps"):
        pid, clock = int(maps.parent.name), ctypes.c_int()
        try:
            is_agent = pid != os.getpid() and os.environ["MONEQ_SPOOL"] in maps.read_text()
        except OSError:
            continue
        if is_agent and ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)) == 0:
            return clock.value
    raise RuntimeError("the agent is not running")


def cpu_per_sample(interval_s: float, backends: str) -> float:
    """With two regions open, so that every sample charges them."""
    moneq.Initialize(interval=interval_s, backends=backends)
    clock = agent_clock()
    with moneq.tag("outer"):
        time.sleep(SETTLE_S)
        with moneq.tag("window"):
            begun = time.clock_gettime(clock)
            time.sleep(WINDOW_S)
            cpu_s = time.clock_gettime(clock) - begun
    run = moneq.load(str(moneq.Finalize()))
    window, time_s = run.calls[0], run.timeline("package-0").time_s
    return cpu_s / int(np.sum((time_s > window["start_s"]) & (time_s <= window["end_s"])))


def sampling_rows(rounds: int) -> Iterator[Row]:
    counters = sorted(Path().glob("sys/class/powercap/*/energy_uj"))
    compiler = os.environ.get("CC", "cc").split()
    subprocess.run([*compiler, "-O2", str(HERE / "bare_loop.c"), "-o", "bare_loop"], check=True)
    for interval_s, backends in [(0.001, "powercap"), (0.01, "powercap"), (0.01, "powercap,proc")]:
        bare = ["./bare_loop", round(interval_s * 1e9), round(WINDOW_S / interval_s), *counters]
        pairs = [
            (cpu_per_sample(interval_s, backends), printed_number(*bare) * 1e-9)
            for _ in range(rounds)
        ]
        # With proc the agent makes reads that the loop does not, so that row has no target.
        same_reads = backends == "powercap"
        measure = f"CPU per sample at {interval_s * 1000:g} ms{'' if same_reads else ', with proc'}"
        yield Row(measure, "µs", "bare C loop", pairs, most_ratio=1.5 if same_reads else None)


def tag_rows(rounds: int) -> Iterator[Row]:
    def seconds(statement: str) -> float:
        modules = {"moneq": moneq, "time": time}
        timer = timeit.Timer(statement, timer=time.process_time, globals=modules)
        return timer.timeit(TAG_PAIRS) / TAG_PAIRS

    statements = {
        "start_tag and end_tag": 'moneq.start_tag("solve"); moneq.end_tag("solve")',
        "with tag": 'with moneq.tag("solve"): pass',
    }
    moneq.Initialize(interval="1ms")
    time.sleep(SETTLE_S)
    for name, statement in statements.items():
        pairs = [
            (seconds(statement), seconds("time.monotonic(); time.monotonic()"))
            for _ in range(rounds)
        ]
        yield Row(f"Tag pair: {name}", "µs", "two clock reads", pairs, most=0.3)
    calls = moneq.load(str(moneq.Finalize())).regions["calls"].sum()
    if calls != len(statements) * rounds * TAG_PAIRS:
        raise RuntimeError("the tags that were timed were not all recorded")


def life_cycle_rows(rounds: int) -> Iterator[Row]:
    def timed(*command: object) -> Callable[[], float]:
        return lambda: printed_number(*command)

    script = [sys.executable, HERE / "life_cycle.py"]
    cases = {"at once": timed(*script, 0), "1 s apart": timed(*script, 1)}
    if mpiexec := mpi_tool("mpiexec"):
        cases["at once, 2 ranks"] = timed(mpiexec, "-n", 2, *script, 0, "mpi")
        cases["1 s apart, 2 ranks"] = timed(mpiexec, "-n", 2, *script, 1, "mpi")
    reference = timed(
        sys.executable,
        "-c",
        "import time; t = time.perf_counter(); import h5py; print(time.perf_counter() - t)",
    )
    for name, case in cases.items():
        pairs = [(case(), reference()) for _ in range(rounds)]
        yield Row(f"Initialize + Finalize, {name}", "s", "import h5py", pairs, most=0.3)


PARTS = {
    "sampling": sampling_rows,
    "tags": tag_rows,
    "native": native_rows,
    "life-cycle": life_cycle_rows,
    "absent": absent_rows,
    "stuck": stuck_rows,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15, help="pairs measured for each figure")
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}")
    arguments = parser.parse_args()
    rounds = max(arguments.rounds, 1)
    if not set(arguments.parts) <= set(PARTS):
        parser.error(f"a PART is one of {', '.join(PARTS)}")

    with (
        tempfile.TemporaryDirectory() as folder,
        tempfile.TemporaryDirectory(dir="/dev/shm") as spool,
    ):
        os.chdir(folder)
        for name in [name for name in os.environ if name.startswith("MONEQ_")]:
            del os.environ[name]
        os.environ.update(
            MONEQ_SYSROOT=folder, MONEQ_SPOOL=spool, MONEQ_QUIET="1", MONEQ_STRICT="1"
        )
        plant_zones(Path(folder))
        rows = [row for part in arguments.parts or PARTS for row in PARTS[part](rounds)]

    headers = ("Measure", ">moneq", "Reference", ">Ratio (range)", "Target")
    print(table(headers, (row.cells() for row in rows)))
    print(f"\nMedians of {rounds} rounds, on {len(ZONES)} planted RAPL files.")
    return 0 if all(row.is_met for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
