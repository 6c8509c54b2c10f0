"""Show a run's energy by region, node and sensor."""

import argparse

from moneq.cli.progress import track


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="the HDF5 file of a run")
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")


def run(arguments: argparse.Namespace) -> None:
    from moneq.report.document import json_lines
    from moneq.report.text import text
    from moneq.store.live import latest

    with latest(
        arguments.file, lambda nodes: track(nodes, "merging", "nodes", len(nodes))
    ) as shown:
        if not arguments.json:
            print(text(shown))
            return
        for line in json_lines(
            shown, lambda nodes: track(nodes, "writing", "nodes", len(shown.nodes))
        ):
            print(line)
