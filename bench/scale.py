"""Finalize at scale: real jobs on emulated nodes, and made-up bundles for the largest machines.

Exits with 1 if a target is missed. The largest run needs 5 GB in the temporary folder.
"""

import argparse
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import NamedTuple

from support import simulated_job
from support.machine import planted_machine
from support.native import build
from support.results import mpich_tools, verdict

import moneq
from moneq.cli.progress import track
from moneq.common import files
from moneq.report.text.layout import table
from moneq.store import staging

REAL_NODES = (2, 4, 8, 16, 32)
MIRA = 49_152
MADE_UP_NODES = (1024, 9856, MIRA)
SAMPLES = 362
MOST_SECONDS = {1024: 0.33, MIRA: 15.0}
MOST_MEMORY, MOST_REPORT_S = 2**30, 2.0
# Of the time for each node in the largest job, over that in the next.
MOST_GROWTH = 1.25

# As in the writer's agent, h5py has been loaded before the end.
# The file's change time is when it got its name. The bundles are removed after that.
_MERGE = """
import json, os, re, sys, time
from moneq.store.write.merge import merge
begun = time.time()
merge(*sys.argv[1:])
published = os.stat(sys.argv[2]).st_ctime
times = published - begun, time.time() - published
peak = 1024 * int(re.search(r"VmHWM:(.*)kB", open("/proc/self/status").read())[1])
print(json.dumps([*times, peak]))
"""


class Merged(NamedTuple):
    wall_s: float
    removal_s: float
    memory: float
    file_bytes: float
    copy_s: float
    report_s: float


def real_rows(rounds: int) -> Iterator[tuple[object, ...]]:
    if not (tools := mpich_tools()):
        print("Only MPICH can emulate nodes, so the real jobs are left out.", file=sys.stderr)
        return
    mpicc, mpiexec = tools
    program = build("mpi", mpicc)
    for nodes in REAL_NODES:
        words = ["env", f"MPIR_CVAR_NUM_CLIQUES={nodes}", f"MONEQ_OUTPUT=real-{nodes}.h5"]
        words += [mpiexec, "-n", str(nodes), program, "finalize"]
        times = [list(map(float, subprocess.check_output(words).split())) for _ in range(rounds)]
        run = moneq.load(f"real-{nodes}.h5")
        assert (len(run.nodes), run.complete) == (nodes, True)
        ours, barrier = (median(column) for column in zip(*times, strict=True))
        yield nodes, f"{ours:.3f} s", f"{barrier:.3f} s", f"{ours / nodes * 1e3:.1f} ms"


def merge_once(nodes: int, samples: int) -> Merged:
    folder = tempfile.mkdtemp(dir=".")
    output, run_id = os.path.abspath(f"{folder}/run.h5"), os.urandom(6).hex()
    os.mkdir(parts := files.staging_folder_of(output, run_id))
    bundles = simulated_job.bundles(folder, run_id, output, nodes, samples)
    for node, bundle in enumerate(track(bundles, "making up", "bundles", nodes)):
        Path(staging.path_of(parts, node, staging.BUNDLE)).write_bytes(bundle)
    os.sync()  # As the agents would have.
    merged = json.loads(subprocess.check_output([sys.executable, "-c", _MERGE, parts, output]))

    begun = time.monotonic()
    subprocess.check_output([sys.executable, "-m", "moneq", "report", output])
    report_s = time.monotonic() - begun
    run = moneq.load(output)
    assert (len(run.nodes), run.complete) == (nodes, True)
    assert run.streams["rows"].tolist() == [samples] * nodes, "samples were dropped"
    assert math.isclose(run.energy_j, nodes * run.nodes["energy_j"][0])
    assert run.paths["calls"].tolist() == [run.ranks] * sum(map(len, simulated_job.PATHS))
    assert len(run.timeline("domain-8", nodes - 1).value) == samples

    size = os.path.getsize(output)
    result = Merged._make([*merged, size, _write_s(folder, size), report_s])
    shutil.rmtree(folder)
    return result


def _write_s(folder: str, size: int) -> float:
    """What the disk alone takes for as many bytes."""
    block, begun = os.urandom(2**20), time.monotonic()
    with open(f"{folder}/plain", "wb", buffering=0) as file:
        for _ in range(math.ceil(size / len(block))):
            file.write(block)
        os.fsync(file.fileno())
    return time.monotonic() - begun


def measure(nodes: int, samples: int, rounds: int) -> Merged:
    return Merged(
        *map(median, zip(*(merge_once(nodes, samples) for _ in range(rounds)), strict=True))
    )


def made_up_row(nodes: int, samples: int, merged: Merged) -> tuple[object, ...]:
    return (
        nodes,
        samples,
        f"{merged.file_bytes / 2**20:.0f} MiB",
        f"{merged.wall_s:.3g} s",
        f"{merged.wall_s / merged.copy_s:.2f}",
        f"{merged.wall_s / nodes * 1e6:.0f} µs",
        f"{merged.removal_s:.2g} s",
        f"{merged.memory / 2**20:.0f} MiB",
        f"{merged.report_s:.2f} s",
    )


def verdicts(results: dict[int, Merged], longer: Merged) -> dict[str, bool]:
    found = {
        f"{nodes} nodes in {most_s} s": results[nodes].wall_s <= most_s
        for nodes, most_s in MOST_SECONDS.items()
        if nodes in results
    }
    found["20 times the samples in 1.25 times the memory"] = (
        longer.memory <= 1.25 * results[min(results)].memory
    )
    if MIRA in results:
        per_node = [results[nodes].wall_s / nodes for nodes in MADE_UP_NODES]
        found[f"{MIRA} nodes in 1 GiB"] = results[MIRA].memory <= MOST_MEMORY
        found[f"their report in {MOST_REPORT_S:g} s"] = results[MIRA].report_s <= MOST_REPORT_S
        found["time grows linearly"] = per_node[-1] <= MOST_GROWTH * per_node[-2]
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="runs for each figure")
    parser.add_argument("--quick", action="store_true", help="only the smallest made-up job")
    arguments = parser.parse_args()
    rounds, sizes = max(arguments.rounds, 1), MADE_UP_NODES[: 1 if arguments.quick else None]

    with planted_machine():
        real = [] if arguments.quick else list(real_rows(rounds))
        results = {nodes: measure(nodes, SAMPLES, rounds) for nodes in sizes}
        longer = measure(sizes[0], 20 * SAMPLES, 1)

    if real:
        print(f"Real jobs, on {os.cpu_count()} cores\n")
        print(table((">Nodes", ">Finalize", ">MPI_Barrier", ">Per node"), real), end="\n\n")
    print(
        f"Made-up bundles of {simulated_job.SENSORS} sensors, through the real merge and writer\n"
    )
    headers = (">Nodes", ">Samples", ">File", ">Published", ">Over disk", ">Per node")
    rows = [made_up_row(nodes, SAMPLES, merged) for nodes, merged in results.items()]
    rows.append(made_up_row(sizes[0], 20 * SAMPLES, longer))
    print(table((*headers, ">Removal", ">Memory", ">Report"), rows), end="\n\n")
    found = verdicts(results, longer)
    for target, is_met in found.items():
        print(f"{target}: {verdict(is_met)}")
    return 0 if all(found.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
