"""For `make docs`: what the back ends find on simulated machines, as a page."""

import os
import re
import sys
import tempfile
from pathlib import Path

from fake_meters import Rig
from harness import available
from machines import MACHINES
from planted import Node
from stub_libraries import build

from moneq.backends import NAMES
from moneq.backends.contract import load_backend
from moneq.report.wording import small_quantity

HEAD = """# Sensor table

`make docs` writes this page from the back ends. [Sensors](../guide/sensors.md) explains them.

## Back ends

[What has been tested](../guide/sensors.md#what-has-been-tested) sums up the last column.
"""
MACHINES_HEAD = """## Sensors

What `moneq sensors` finds on simulated machines. `N` stands for any number, and a row that covers
several sensors is counted if any of them is. Where a driver does not state its period, moneq
assumes 100 ms for a known power sensor and 1 s for the rest."""


def markdown_table(headers, rows):
    lines = [headers, ["---"] * len(headers), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def numbered(text):
    """Returns a name or a scope with `N` for its numbers, so that its like share a row."""
    text = re.sub(r"\w{4}:\w\w:\w\w\.\w", "PCI", text)
    return re.sub(r"(-|mic|accel|cpu|dca|gt|tile|Chip |Socket )\d+", r"\1N", text)


def backends_of(machine, folder):
    """Returns the back ends to try. The real machine's own GPUs must not turn up on the page."""
    names = {"powercap", "msr", "perf", "cray_pm", "emon", "hwmon", *machine.libraries}
    if (folder / "sys/class/micras").exists():
        names.add("mic")
    if (folder / "sys/class/drm").exists():
        names.add("rocm_smi")
    return [name for name in NAMES if name in names]


def sensor_rows(machine, folder, libraries):
    machine.plant(Rig(Node(folder)))
    path = ":".join(str(libraries(name).parent) for name in machine.libraries)
    ours = ",".join(backends_of(machine, folder))
    variables = {"MONEQ_SYSROOT": folder, "MONEQ_BACKENDS": ours, "LD_LIBRARY_PATH": path}
    groups = {}
    for sensor in available(env=variables)["sensors"]:
        facts = (
            sensor["backend"],
            sensor["kind"],
            sensor["unit"],
            small_quantity(sensor["refresh_s"], "s"),
            small_quantity(sensor["resolution"], sensor["unit"]),
            sensor["limits"],
        )
        # Power and energy get a row each. The rest share one where they are alike.
        own = numbered(sensor["name"]) if sensor["unit"] in "JW" else ""
        groups.setdefault((own, *facts), []).append(sensor)
    for (_, backend, kind, _, period, step, limits), group in groups.items():
        names = dict.fromkeys(f"`{backend}/{numbered(sensor['name'])}`" for sensor in group)
        scopes = dict.fromkeys(numbered(sensor["scope"]) for sensor in group)
        counted = "Yes" if any(sensor["counted"] for sensor in group) else "No"
        yield [", ".join(names), kind, counted, period, step, "; ".join(scopes), limits]


def page(folder, libraries):
    """Returns the page's text. `libraries` builds a stub library by name, and returns its path."""
    backends = [
        (f"`{b.name}`", b.reads, b.needs, b.checked_against) for b in map(load_backend, NAMES)
    ]
    sections = [
        HEAD.rstrip(),
        markdown_table(("Back end", "Reads", "Needs", "Checked against"), backends),
        MACHINES_HEAD,
    ]
    headers = ("Sensor", "Kind", "Counted", "Updates", "Resolution", "Scope", "Limits")
    for number, (title, machine) in enumerate(MACHINES.items()):
        if machine.is_documented:
            rows = sensor_rows(machine, folder / str(number), libraries)
            sections += [f"### {title}", markdown_table(headers, list(rows))]
    return "\n\n".join(sections) + "\n"


if __name__ == "__main__":
    for variable in [variable for variable in os.environ if variable.startswith("MONEQ_")]:
        del os.environ[variable]
    with tempfile.TemporaryDirectory() as scratch:
        text = page(Path(scratch), lambda name: build(name, Path(tempfile.mkdtemp(dir=scratch))))
    Path(sys.argv[1]).write_text(text)
