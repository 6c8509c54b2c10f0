"""Build a run's file from the bundles that its nodes saved beside it."""

import argparse
import glob
import os

from moneq._errors import Error, cause
from moneq._output import parts_folder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("output", metavar="OUTPUT", help="the file that the run was to write")


def run(arguments: argparse.Namespace) -> None:
    from moneq.store.merge import merge

    output = arguments.output
    folders = glob.glob(parts_folder(glob.escape(output), "[0-9a-f]" * 12))
    if not folders and not os.path.exists(output):
        raise Error(
            f"nothing to recover: there is no {parts_folder(output, '*')}. "
            "Give the path that the run was to write."
        )
    if not folders:
        print(f"moneq: {output} is there, and nothing is left to recover.")
    for folder in sorted(folders, key=os.path.getmtime, reverse=True):
        try:
            print(f"moneq: {merge(folder, output).summary}")
        except OSError as error:
            raise Error(f"cannot write {output} ({cause(error)}). {folder} is kept.") from None
