"""List what can be read here, and for the rest why not and the remedy."""

import argparse
import json
import math
import os
import sys
import time
from contextlib import suppress
from functools import partial
from typing import Any

from moneq import _plugins, _settings
from moneq._errors import INSTEAD, Error
from moneq.agent import readers
from moneq.agent.exploring import READ_TIMEOUT_S, Source
from moneq.agent.patience import within
from moneq.agent.survey import Survey, survey

_RATE_WINDOW_S = 0.1
_TIMED_READS = 9
_TIMING_BUDGET_S = 0.005


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.add_argument(
        "--check",
        action="store_true",
        help="load all CPUs for a few seconds, and test that the power sensors can be believed",
    )


def run(arguments: argparse.Namespace) -> None:
    from moneq.report import sensors as pages

    settings, problems, _ = _settings.resolve({}, os.environ)
    if problems and settings.strict:
        raise Error("\n".join(problem.partition(INSTEAD)[0] for problem in problems))
    for problem in problems:
        print(f"moneq: {problem}", file=sys.stderr)

    # Vendors' libraries and plug-ins print, and that must not end up inside the JSON.
    with open(os.dup(1), "w", encoding=sys.stdout.encoding, errors="backslashreplace") as output:
        os.dup2(2, 1)
        found = survey(settings, [os.getpid()], _plugins.installed())
        listing = {
            "sensors": list(map(_describe, found.sources, _present_values(found.sources))),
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


def _read(source: Source) -> float:
    with suppress(OSError):
        raw = within(READ_TIMEOUT_S, source.reader.read)
        if readers.channel(source.sensor, source.reader).accepts(raw):
            return raw * source.sensor.scale
    return math.nan


def _present_values(sources: list[Source]) -> list[float]:
    """A counter that is not in joules means something only as a rate."""
    values = [source.first_value for source in sources]
    rates = [i for i, s in enumerate(sources) if s.sensor.is_counter and s.sensor.unit != "J"]
    begun, before = time.monotonic(), [_read(sources[i]) for i in rates]
    time.sleep(_RATE_WINDOW_S * bool(rates))
    for i, first in zip(rates, before, strict=True):
        values[i] = (_read(sources[i]) - first) / (time.monotonic() - begun)
    return values


def _median_read_s(source: Source) -> float:
    """A read that serves several sensors is charged to each of them whole."""
    times_s: list[float] = []
    while len(times_s) < _TIMED_READS and sum(times_s) < _TIMING_BUDGET_S:
        begun = time.perf_counter()
        source.reader.read()
        times_s.append(time.perf_counter() - begun)
    return sorted(times_s)[len(times_s) // 2]


def _describe(source: Source, value: float) -> dict[str, Any]:
    sensor, cost_s = source.sensor, None
    with suppress(OSError):
        cost_s = within(READ_TIMEOUT_S, partial(_median_read_s, source))
    return {
        "backend": source.backend.name,
        "name": sensor.name,
        "kind": sensor.kind,
        "unit": sensor.unit,
        "counted": source.counted,
        "value": _known(value),
        "scope": sensor.scope,
        "resolution": sensor.resolution,
        "refresh_s": sensor.refresh_s,
        "read_cost_s": cost_s,
        "limits": sensor.limits,
    }


def _check(found: Survey, settings: _settings.Settings) -> dict[str, Any]:
    from moneq._version import VERSION
    from moneq.agent.checkup import examine
    from moneq.backends.machine import Machine, read_text

    verdicts = examine(found.sources, settings)
    failed = [verdict for verdict in verdicts if verdict.failures]
    tested = [
        v for v in verdicts if v.meter.sensor.is_countable and not v.meter.backend.is_estimate
    ]
    summary = f"{len(tested) - len(failed)} of {len(tested)} power sensors passed."
    machine, system = Machine(settings.sysroot), os.uname()
    # No host name and no serial number, since this is for sending to others.
    facts = (
        f"moneq {VERSION}",
        f"Linux {system.release} {system.machine}",
        machine.processor.name,
        read_text(machine.path("/sys/class/dmi/id/product_name")),
    )
    return {
        "passed": not failed and bool(tested or not settings.strict),
        "summary": summary if tested else "There is no power sensor to test.",
        "machine": ", ".join(filter(None, facts)),
        "sensors": [
            {
                "backend": verdict.meter.backend.name,
                "name": verdict.meter.sensor.name,
                "tested": verdict in tested,
                "rest_w": _known(verdict.rest_w),
                "load_w": _known(verdict.load_w),
                "gaps": verdict.meter.gaps,
                "failures": verdict.failures,
            }
            for verdict in verdicts
        ],
    }
