"""Builds C programs against moneq, as users do."""

import os
import shlex
import subprocess
import sys

from stage import HERE

FAST = ["env", "MONEQ_INTERVAL=1ms"]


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
