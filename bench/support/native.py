"""Builds C programs against moneq, as users do."""

import os
import shlex
import subprocess
import sys

from support.machine import PROGRAMS

FAST = ["env", "MONEQ_INTERVAL=1ms"]


def build(
    name: str, mpicc: str | None, is_disabled: bool = False, source: str = "native_rank.c"
) -> str:
    options = ["--cflags"] if is_disabled else ["--cflags", "--libs"]
    if not mpicc:
        options.append("--serial")
    config = [sys.executable, "-m", "moneq", "config", *options]
    flags = subprocess.check_output(config, text=True, env=os.environ | {"MPICC": mpicc or ""})
    compiler = [mpicc] if mpicc else os.environ.get("CC", "cc").split()
    words = ["-O2", "-Wall", "-Wextra", str(PROGRAMS / source), *shlex.split(flags)]
    if is_disabled:
        words.append("-DMONEQ_DISABLE")
    subprocess.run([*compiler, *words, "-o", name], check=True)
    return f"./{name}"
