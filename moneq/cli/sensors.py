"""List what can be read here, and for the rest why not and the remedy."""

import argparse
import json
import math
import os
import sys
import time
from typing import Any

from moneq import _settings
from moneq._errors import INSTEAD, Error
from moneq.agent.survey import Source, Survey, survey

_RATE_WINDOW_S = 0.1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def run(arguments: argparse.Namespace) -> None:
    settings, problems, _ = _settings.resolve({}, os.environ)
    if problems and settings.strict:
        raise Error("\n".join(problem.partition(INSTEAD)[0] for problem in problems))
    for problem in problems:
        print(f"moneq: {problem}", file=sys.stderr)

    found = survey(settings, [os.getpid()])
    values = _present_values(found.sources)
    sensors = list(map(_describe, found.sources, values))
    if arguments.json:
        unavailable = [
            {"backend": obstacle.backend, "reason": obstacle.reason, "remedy": obstacle.remedy}
            for obstacle in found.obstacles
        ]
        print(json.dumps({"sensors": sensors, "unavailable": unavailable}, indent=2))
    else:
        print(_text(found, sensors))


def _read(source: Source) -> float:
    try:
        return source.reader.read() * source.sensor.scale
    except OSError:
        return math.nan


def _present_values(sources: list[Source]) -> list[float]:
    """A counter that is not in joules means something only as a rate."""
    is_rate = [source.sensor.is_counter and source.sensor.unit != "J" for source in sources]
    begun, before = time.monotonic(), list(map(_read, sources))
    time.sleep(_RATE_WINDOW_S * any(is_rate))
    after, elapsed_s = list(map(_read, sources)), time.monotonic() - begun
    return [
        (last - first) / elapsed_s if rate else last
        for rate, first, last in zip(is_rate, before, after, strict=True)
    ]


def _describe(source: Source, value: float) -> dict[str, Any]:
    sensor = source.sensor
    return {
        "backend": source.backend.name,
        "name": sensor.name,
        "kind": sensor.kind,
        "unit": sensor.unit,
        "counted": source.counted,
        "value": None if math.isnan(value) else value,
        "resolution": sensor.resolution or sensor.scale,
        "refresh_s": source.backend.refresh_s,
        "limits": sensor.limits,
    }


def _text(found: Survey, sensors: list[dict[str, Any]]) -> str:
    from moneq.report.layout import bullets, page, table
    from moneq.store.wording import quantity

    kinds = dict.fromkeys(source.sensor.kind for source in found.in_total)
    if found.is_estimated:
        verdict = "No power sensor is in use, so a run's energy is estimated."
    elif kinds:
        verdict = f"A run's energy is measured, and covers {' + '.join(kinds)}."
    else:
        verdict = "No power sensor is in use, so a run records no energy."
    rows = [
        (
            f"{sensor['backend']}/{sensor['name']}",
            sensor["kind"],
            "yes" if sensor["counted"] else "no",
            "-" if sensor["value"] is None else quantity(sensor["value"], sensor["unit"]),
            f"{sensor['refresh_s'] * 1000:g} ms",
        )
        for sensor in sensors
    ]
    return page(
        [
            verdict,
            table(("Sensor", "Kind", "Counted", ">Now", ">Updates"), rows) if rows else "",
            bullets("Limits", (f"{s['name']}: {s['limits']}" for s in sensors if s["limits"])),
            bullets("Unavailable", map(str, found.obstacles)),
        ]
    )
