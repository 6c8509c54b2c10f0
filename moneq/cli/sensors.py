"""List what can be read here, and for the rest why not and the remedy."""

import argparse
import json
import math
import os
import sys
from typing import Any

from moneq.agent.discovery import readout
from moneq.agent.discovery.inventory import Survey
from moneq.agent.discovery.scan import survey
from moneq.agent.discovery.trial import Source
from moneq.backends import entry_points
from moneq.client.messages import say
from moneq.common.diagnostics import as_error
from moneq.common.errors import Error
from moneq.settings import Settings, resolve


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.add_argument(
        "--check",
        action="store_true",
        help="load all CPUs for a few seconds, and test that the power sensors can be believed",
    )


def run(arguments: argparse.Namespace) -> None:
    from moneq.report.text import sensors as pages

    settings, problems, _ = resolve({}, os.environ)
    if problems and settings.strict:
        raise as_error(problems)
    for problem in problems:
        say(problem.message())

    # Plug-ins print, and that must not end up inside the JSON.
    with open(os.dup(1), "w", encoding=sys.stdout.encoding, errors="backslashreplace") as output:
        os.dup2(2, 1)
        found = survey(settings, [os.getpid()], entry_points.installed())
        listing = {
            "sensors": list(map(_describe, found.sources, readout.readings(found.sources))),
            "unavailable": [
                {"backend": obstacle.backend, "reason": obstacle.reason, "remedy": obstacle.remedy}
                for obstacle in found.obstacles
            ],
        }
        check = _check(found, settings) if arguments.check else {}
        if arguments.json:
            print(json.dumps(listing | ({"check": check} if check else {}), indent=2), file=output)
        else:
            print(pages.text(_coverage(found), listing, check), file=output)
    if check and not check["passed"]:
        raise Error(f"the check failed. {check['summary']}")


def _known(value: float) -> float | None:
    return None if math.isnan(value) else value


def _coverage(found: Survey) -> str:
    kinds = dict.fromkeys(source.sensor.kind for source in found.in_total)
    if found.is_estimated:
        return "No power sensor is in use, so a run's energy is estimated."
    if not kinds:
        return "No power sensor is in use, so a run records no energy."
    covered = "the whole node" if "node" in kinds else " + ".join(kinds)
    return f"A run's energy is measured, and covers {covered}."


def _describe(source: Source, reading: readout.Reading) -> dict[str, Any]:
    sensor = source.sensor
    return {
        "backend": source.backend.name,
        "name": sensor.name,
        "kind": sensor.kind,
        "unit": sensor.unit,
        "counted": source.counted,
        "value": _known(reading.value),
        "scope": sensor.scope,
        "resolution": sensor.resolution,
        "refresh_s": sensor.refresh_s,
        "read_cost_s": _known(reading.cost_s),
        "limits": sensor.limits,
    }


def _check(found: Survey, settings: Settings) -> dict[str, Any]:
    from moneq._version import VERSION
    from moneq.agent.discovery.self_test import examine
    from moneq.backends.machine import Machine, read_text

    verdicts = examine(found.sources, settings)
    failed = [verdict for verdict in verdicts if verdict.failures]
    tested = [v for v in verdicts if v.stats.sensor.is_countable and not v.stats.sensor.is_estimate]
    summary = f"{len(tested) - len(failed)} of {len(tested)} power sensors passed."
    summary = summary if tested else "There is no power sensor to test."
    lacking = {loss.backend for loss in found.losses} - {s.backend.name for s in found.sources}
    if silent := [name for name in settings.backends or () if name in lacking]:
        summary += f" MONEQ_BACKENDS names {', '.join(silent)}, which gave no sensor."
    machine, system = Machine(settings), os.uname()
    # No host name and no serial number, since this is for sending to others.
    facts = (
        f"moneq {VERSION}",
        f"Linux {system.release} {system.machine}",
        machine.processor.name,
        read_text(machine.path("/sys/class/dmi/id/product_name")),
    )
    return {
        "passed": not failed and not silent and bool(tested or not settings.strict),
        "summary": summary,
        "machine": ", ".join(filter(None, facts)),
        "sensors": [
            {
                "backend": verdict.stats.sensor.backend,
                "name": verdict.stats.sensor.name,
                "tested": verdict in tested,
                "rest_w": _known(verdict.rest_w),
                "load_w": _known(verdict.load_w),
                "gaps": verdict.stats.gaps,
                "failures": verdict.failures,
            }
            for verdict in verdicts
        ],
    }
