"""Reads what several commands take: numbers, and the files of runs."""

import os
from typing import TYPE_CHECKING

from moneq.cli.progress import track

if TYPE_CHECKING:
    from moneq.analysis.compare.coverage import NamedRun

NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?"  # A pattern without a sign and without groups.


def is_run(path: str) -> bool:
    """Tells a run's file from a log or table. The name decides for a run that is not there yet."""
    import h5py

    return path.endswith(".h5") or (os.access(path, os.R_OK) and h5py.is_hdf5(path))


def read_runs(paths: list[str]) -> list["NamedRun"]:
    from moneq.store.read.run import Run

    return [(path, Run(path)) for path in track(paths, "reading", "files")]
