"""What one read costs in each back end, on the simulated machines of the tests."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import pytest
from support.machine import from_tests
from support.results import ResultTable

# The back end, its machine in tests/support/machines.py, and the milliseconds on real hardware in
# Wallace et al., "Comparison of Vendor Supplied Environmental Data Collection Mechanisms".
_CASES = (
    ("powercap", "Intel server", None),
    ("msr", "Intel server with msr_safe", 0.03),
    ("perf", "", None),
    ("hwmon", "POWER9", None),
    ("cray_pm", "Cray EX with A100", None),
    ("nvml", "NVIDIA GPUs", 1.3),
    ("dcgm", "NVIDIA GPUs with DCGM", None),
    ("rocm_smi", "MI250X", None),
    ("amd_smi", "MI300X with a table that only its library knows", None),
    ("level_zero", "Aurora", None),
    ("mic", "Xeon Phi, on the card", 0.04),
    ("mic", "Xeon Phi, from the host", 14.2),
    ("emon", "Blue Gene/Q", 1.10),
    ("proc", "", None),
    ("counters", "", None),
    ("estimate", "", None),
)
_NOTE = """\
The slowest sensor of each, as `moneq sensors` times it. Stand-ins read plain files, so they show
only moneq's share of a read, and nothing of the driver's or the device's."""


def _plant(backend: str, title: str, root: Path) -> str:
    """Returns the loader's path for its libraries."""
    machines, planted, rigs, stand_ins = from_tests(
        "machines", "planted", "fake_meters", "stub_libraries"
    )
    root.mkdir()
    node = planted.Node(root)
    if backend == "perf":
        node.perf({"energy-pkg": 75})
    if title:
        machines.MACHINES[title].plant(rigs.Rig(node))
        for library in machines.MACHINES[title].libraries:
            stand_ins.build(library, root)
    return str(root)


def _read_s(backend: str, root: Path, libraries: str) -> float:
    variables = {"MONEQ_BACKENDS": backend, "MONEQ_SYSROOT": root, "LD_LIBRARY_PATH": libraries}
    if backend == "counters":
        variables["MONEQ_COUNTERS"] = "task-clock,page-faults"
    words = [sys.executable, "-m", "moneq", "sensors", "--json"]
    text = subprocess.check_output(
        words, env=os.environ | {k: str(v) for k, v in variables.items()}
    )
    found = json.loads(text)
    if not found["sensors"]:
        raise LookupError(found["unavailable"][0]["reason"])
    return float(max(sensor["read_cost_s"] for sensor in found["sensors"]))


def read_tables(rounds: int) -> Iterator[ResultTable]:
    cells: list[tuple[str, ...]] = []
    figures = []
    for number, (backend, title, paper_ms) in enumerate(_CASES):
        root, paper = Path(f"machine-{number}").resolve(), f"{paper_ms:g} ms" if paper_ms else ""
        try:
            libraries = _plant(backend, title, root)
            times_s = sorted(_read_s(backend, root, libraries) for _ in range(rounds))
        except (LookupError, pytest.skip.Exception) as error:
            cells.append((backend, f"not measured: {error}", "", "", paper))
            continue
        spread = f"{times_s[0] * 1e6:.1f}-{times_s[-1] * 1e6:.1f}"
        source = title.partition(" with a ")[0] or "The real kernel"
        cells.append((backend, source, f"{median(times_s) * 1e6:.1f} µs", spread, paper))
        figures.append({"backend": backend, "machine": title, "read_s": times_s})
    headers = ("Back end", "Simulated machine", ">A read", ">Range", ">Hardware, in the paper")
    yield ResultTable("Cost per read", headers, cells, figures, _NOTE)
