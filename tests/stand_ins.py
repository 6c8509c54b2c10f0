"""Builds the libraries in devices/, which stand in for drivers and for vendors' libraries."""

import os
import subprocess
from pathlib import Path

from moneq.backends.emon import SHIM_SOURCE

DEVICES = Path(__file__).parent / "devices"

# By name: the file to build, and the compiler's arguments.
_RECIPES = {
    "driver.so": ("driver.so", [DEVICES / "driver.c"]),
    "mic": ("libmicmgmt.so.0", [DEVICES / "micmgmt.c"]),
    "old mic": ("libmicmgmt.so.0", ["-DOLD_VERSION", DEVICES / "micmgmt.c"]),
    "emon": ("libmoneq_emon.so", ["-I", DEVICES / "bgq", SHIM_SOURCE]),
}


def build(name, folder):
    file, arguments = _RECIPES[name]
    compiler = os.environ.get("CC", "cc").split()
    flags = ["-std=gnu11", "-O2", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-I", DEVICES]
    subprocess.run([*compiler, *flags, *arguments, "-o", folder / file], check=True)
    return folder / file
