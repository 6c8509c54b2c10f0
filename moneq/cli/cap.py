"""Show power limits, or set them for the length of one command."""

import argparse
import os
import re
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING

from moneq.cli.child_process import CannotRun, Child, shell_status, without_separator
from moneq.client.messages import say
from moneq.common.diagnostics import as_error
from moneq.common.errors import Error
from moneq.report.listings import ListedLimit, UnavailableBackend
from moneq.settings import Settings, resolve

if TYPE_CHECKING:
    from moneq.capping.limits import FoundLimit, LimitSearch

_KINDS = {"cpu": "processor package", "memory": "DRAM domain", "gpu": "GPU that the job may use"}
_MAX_WATTS = 10_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "moneq cap [--json]\n       moneq cap [--cpu W] [--memory W] [--gpu W] -- COMMAND…"
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    for kind, what in _KINDS.items():
        parser.add_argument(f"--{kind}", type=_watts, metavar="W", help=f"watts for each {what}")
    parser.add_argument("words", nargs=argparse.REMAINDER, metavar="COMMAND", help="what to run")


def _watts(text: str) -> float:
    match = re.fullmatch(r"\s*([0-9]{1,9}(?:\.[0-9]{0,9})?)\s*[wW]?\s*", text)
    if not match or not 1 <= float(match[1]) <= _MAX_WATTS:
        raise argparse.ArgumentTypeError(
            f"{text[:40]!r} is not valid. Use watts from 1 to {_MAX_WATTS}, such as 250 or 250W."
        )
    return float(match[1])


def run(arguments: argparse.Namespace) -> int:
    watts = {kind: getattr(arguments, kind) for kind in _KINDS if getattr(arguments, kind)}
    command = without_separator(arguments.words)
    if bool(watts) != bool(command) or (command and arguments.json):
        arguments.refuse("give a limit and a command, as in: moneq cap --gpu 250 -- ./solver")
    resolved = resolve({}, os.environ)
    if resolved.problems:  # A mistyped MONEQ_SYSROOT or MONEQ_BACKENDS would aim at other hardware.
        raise as_error(resolved.problems)
    if command:
        return _run_capped(command, watts, resolved.settings)
    _print_limits(_search(resolved.settings), arguments.json)
    return 0


def _search(settings: Settings) -> "LimitSearch":
    import ctypes

    from moneq.capping.limits import search

    # Vendors' libraries print, even about hardware that is just absent.
    kept = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    with open(os.devnull, "wb") as nowhere:
        for descriptor in kept:
            os.dup2(nowhere.fileno(), descriptor)
    try:
        return search(settings)
    finally:
        ctypes.CDLL(None).fflush(None)
        for descriptor, copy in kept.items():
            os.dup2(copy, descriptor)
            os.close(copy)


def _run_capped(command: list[str], watts: dict[str, float], settings: Settings) -> int:
    from moneq.capping import changes

    child, search = Child(command), _search(settings)
    for name, why in search.unavailable.items():
        if why.is_fault and "gpu" in watts:
            raise Error(f"{name}: {why.reason}. Nothing was changed. {why.remedy}")

    with ExitStack() as held:
        planned = changes.plan(search.found, watts, held, os.path.realpath(settings.sysroot))
        for found in search.found:
            if found.is_shared and found.limit.kind in watts:
                say(f"{found.title} is shared, and its limit holds for the other jobs on it too.")
        commands = "".join(f"\n  {change.limit.shell_command(change.old)}" for change in planned)
        say(f"if this process is killed, restore the limits with:{commands}")
        begun: list[changes.LimitChange] = []
        try:
            if not child.interruption():
                changes.apply(planned, begun)
            status = shell_status(child.interruption() or child.run())
        except CannotRun as error:
            say(str(error))
            status = error.status
        finally:
            failures = changes.restore(begun)
            for failure in failures:
                say(failure)
    return status or bool(failures)


def _print_limits(search: "LimitSearch", is_json: bool) -> None:
    from moneq.report.json.sensors import limits_json
    from moneq.report.text.sensors import limits_text

    limits = [_listed(found) for found in search.found]
    unavailable = [
        UnavailableBackend(name, why.reason, why.remedy) for name, why in search.unavailable.items()
    ]
    print(limits_json(limits, unavailable) if is_json else limits_text(limits, unavailable))


def _listed(found: "FoundLimit") -> ListedLimit:
    limit, present, is_enabled = found.limit, None, True
    with suppress(OSError):
        present = limit.read()
    with suppress(OSError):
        is_enabled = not limit.switch or bool(limit.switch.read())
    watts = found.watts(present), found.watts(limit.lowest), found.watts(limit.highest)
    return ListedLimit(found.backend, limit.name, limit.kind, *watts, is_enabled, found.is_ours)
