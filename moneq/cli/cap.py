"""Show power limits, or set them for the length of one command."""

import argparse
import json
import os
import re
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any

from moneq.cli.child_process import CannotRun, Child, shell_status
from moneq.client.messages import say
from moneq.common.diagnostics import as_error
from moneq.common.errors import Error
from moneq.settings import Settings, resolve

if TYPE_CHECKING:
    from moneq.capping.limits import Found, Search

_KINDS = {"cpu": "processor package", "memory": "DRAM domain", "gpu": "GPU that the job may use"}
_MOST_WATTS = 10_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "moneq cap [--json]\n       moneq cap [--cpu W] [--memory W] [--gpu W] -- COMMAND…"
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    for kind, what in _KINDS.items():
        parser.add_argument(f"--{kind}", type=_watts, metavar="W", help=f"watts for each {what}")
    parser.add_argument("words", nargs=argparse.REMAINDER, metavar="COMMAND", help="what to run")
    parser.set_defaults(refuse=parser.error)


def _watts(text: str) -> float:
    match = re.fullmatch(r"\s*([0-9]{1,9}(?:\.[0-9]{0,9})?)\s*[wW]?\s*", text)
    if not match or not 1 <= float(match[1]) <= _MOST_WATTS:
        raise argparse.ArgumentTypeError(
            f"{text[:40]!r} is not valid. Use watts from 1 to {_MOST_WATTS}, such as 250 or 250W."
        )
    return float(match[1])


def run(arguments: argparse.Namespace) -> int:
    watts = {kind: getattr(arguments, kind) for kind in _KINDS if getattr(arguments, kind)}
    command = arguments.words[arguments.words[:1] == ["--"] :]
    if bool(watts) != bool(command) or (command and arguments.json):
        arguments.refuse("give a limit and a command, as in: moneq cap --gpu 250 -- ./solver")
    settings, problems, _ = resolve({}, os.environ)
    if problems:  # A mistyped MONEQ_SYSROOT or MONEQ_BACKENDS would aim at other hardware.
        raise as_error(problems)
    if command:
        return _run_capped(command, watts, settings)
    listing = _listing(_search(settings))
    print(json.dumps(listing, indent=2) if arguments.json else _text(listing))
    return 0


def _search(settings: Settings) -> "Search":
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

    try:
        child = Child(command)
    except CannotRun as error:
        say(str(error))
        return error.status
    found, unavailable = _search(settings)
    for name, why in unavailable.items():
        if why.is_fault and "gpu" in watts:
            raise Error(f"{name}: {why.reason}. Nothing was changed. {why.remedy}")

    with ExitStack() as held:
        planned = changes.plan(found, watts, held, os.path.realpath(settings.sysroot))
        for one in found:
            if one.is_shared and one.limit.kind in watts:
                say(f"{one.title} is shared, and its limit holds for the other jobs on it too.")
        commands = "".join(f"\n  {change.limit.by_hand(change.old)}" for change in planned)
        say(f"if this process is killed, restore the limits with:{commands}")
        begun: list[changes.Change] = []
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


def _describe(one: "Found") -> dict[str, Any]:
    limit, present = one.limit, None
    with suppress(OSError):
        present = limit.read()
    is_enabled = True
    with suppress(OSError):
        is_enabled = not limit.switch or bool(limit.switch.read())
    return {
        "backend": one.backend,
        "name": limit.name,
        "kind": limit.kind,
        "limit_w": one.watts(present),
        "min_w": one.watts(limit.lowest),
        "max_w": one.watts(limit.highest),
        "enabled": is_enabled,
        "usable": one.is_ours,
    }


def _listing(search: "Search") -> dict[str, Any]:
    return {
        "limits": list(map(_describe, search.found)),
        "unavailable": [
            {"backend": name, "reason": error.reason, "remedy": error.remedy}
            for name, error in search.unavailable.items()
        ],
    }


def _text(listing: dict[str, Any]) -> str:
    from moneq.report.text.layout import bullets, page, table

    rows = [
        (
            f"{limit['backend']}/{limit['name']}",
            limit["kind"],
            *(
                "-" if limit[k] is None else f"{limit[k]:g} W"
                for k in ("limit_w", "min_w", "max_w")
            ),
            "not this job's" if not limit["usable"] else "" if limit["enabled"] else "switched off",
        )
        for limit in listing["limits"]
    ]
    headers = ("Device", "Kind", ">Limit", ">Lowest", ">Highest", "Note")
    reasons = (f"{o['backend']}: {o['reason']}. {o['remedy']}" for o in listing["unavailable"])
    limits = table(headers, rows) if rows else "No power limit can be read here."
    return page([limits, bullets("Unavailable", reasons)])
