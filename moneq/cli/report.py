"""Show a run's energy by region, node and sensor."""

import argparse
import json

import moneq


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="the HDF5 file of a run")
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")


def run(arguments: argparse.Namespace) -> None:
    from moneq.report.document import document
    from moneq.report.text import text

    loaded = moneq.load(arguments.file)
    print(json.dumps(document(loaded), indent=2) if arguments.json else text(loaded))
