"""Build a run's file from what an interrupted job left beside it and on this node."""

import argparse
import os
from functools import cache
from typing import TYPE_CHECKING

from moneq.cli.progress import track
from moneq.client.messages import say
from moneq.common.errors import Error, cause

if TYPE_CHECKING:
    from moneq.recovery import Remains


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "output", metavar="OUTPUT", help="the file that the run was to write, or its folder"
    )
    parser.add_argument("--to", metavar="FILE", help="write here instead, as on a full disk")


def run(arguments: argparse.Namespace) -> int:
    from moneq import recovery

    found = recovery.find(arguments.output, say)
    if not found and not os.path.exists(arguments.output):
        raise Error(
            f"nothing to recover: there is no {arguments.output}.*.parts, and no spool of it on "
            "this node. Give the path that the run was to write, or its folder. If that was "
            "removed, set MONEQ_SPOOL as the job did."
        )
    if not found:
        _tell(_nothing_left(arguments.output))
    return max((_recover(remains, arguments.to) for remains in found), default=0)


def _recover(remains: "Remains", to: str | None) -> int:
    try:
        published = remains.recover(
            to,
            lambda nodes: track(nodes, "merging", "nodes", len(nodes)),
            cache(lambda: say(f"waiting for whatever is still writing {remains.output}.")),
            say,
        )
    except Error as error:
        say(str(error))
        return 1
    except OSError as error:
        say(
            f"cannot write {to or remains.output} ({cause(error)}). The data is kept. Mend that "
            "and try again, or name another place with --to."
        )
        return 1
    if not published:
        _tell(_nothing_left(remains.output))
    elif published.is_new:
        print(f"moneq: {published.summary}")
    else:
        _tell(f"{published.path} is there, and has all that was saved.")
    if os.path.isdir(remains.parts):
        _tell(
            f"{remains.parts} is kept, since some nodes' spools may have more. Run this on those "
            "nodes too, or remove that folder."
        )
    return 0


def _nothing_left(output: str) -> str:
    return f"{output} is there, and nothing is left to recover."


def _tell(text: str) -> None:
    from moneq.common.text import printable

    print(f"moneq: {printable(text)}")
