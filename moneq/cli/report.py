"""Show a run's energy by region, node and sensor."""

import argparse
import glob
import os

import moneq
from moneq._output import parts_folder
from moneq.cli.progress import track


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="the HDF5 file of a run")
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")


def run(arguments: argparse.Namespace) -> None:
    from moneq.report.document import json_lines
    from moneq.report.text import text

    if not os.path.exists(arguments.file) and glob.glob(
        parts_folder(glob.escape(arguments.file), "*")
    ):
        raise moneq.Error(
            f"{arguments.file} is not written yet. If its job has ended, run `moneq recover` on it."
        )
    loaded = moneq.load(arguments.file)
    if not arguments.json:
        print(text(loaded))
        return
    for line in json_lines(
        loaded, lambda nodes: track(nodes, "writing", "nodes", len(loaded.nodes))
    ):
        print(line)
