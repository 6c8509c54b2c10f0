"""Show how far sensors that see the same device agree, and the totals that they can make."""

import argparse

from moneq.cli.progress import track


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="the HDF5 file of a run")
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")


def run(arguments: argparse.Namespace) -> None:
    import json
    from dataclasses import asdict

    from moneq.analysis.validate.validation import validate
    from moneq.report.text.validation import text
    from moneq.store.read.run import Run

    shown = Run(arguments.file)
    validation = validate(shown, lambda nodes: track(nodes, "fitting", "nodes", len(nodes)))
    print(json.dumps(asdict(validation), indent=2) if arguments.json else text(shown, validation))
