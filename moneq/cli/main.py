"""Picks the subcommand, and turns failures into one line and an exit status."""

import argparse
import importlib
import io
import os
import signal
import sys

from moneq._errors import Error
from moneq._version import VERSION

_COMMANDS = (
    *("sensors", "run", "report", "compare", "validate", "export", "import"),
    *("roofline", "model", "recover", "config", "cap"),
)


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="moneq", description="A power and energy profiler for MPI programs."
    )
    parser.add_argument("--version", action="version", version=f"moneq {VERSION}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    # Only the chosen one is imported, since `moneq run` starts once for every rank.
    names = [name for name in _COMMANDS if [name] == sys.argv[1:2]] or _COMMANDS
    modules = {name: importlib.import_module(f"moneq.cli.{name}") for name in names}
    for name, module in modules.items():
        module.add_arguments(
            commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        )
    arguments = parser.parse_args()

    if isinstance(sys.stdout, io.TextIOWrapper):  # A region's name may not fit the locale.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status: int | None = modules[arguments.command].run(arguments)
        if sys.stdout:
            sys.stdout.flush()
    except BrokenPipeError:  # As after `| head`. Python would complain again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (Error, OSError) as error:
        print(f"moneq: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return status or 0
