"""List what can be read here, and for the rest why not and the remedy."""

import argparse
import os
import sys

from moneq._version import VERSION
from moneq.agent.discovery.inventory import Inventory
from moneq.agent.discovery.scan import take_inventory
from moneq.agent.reading import readout
from moneq.backends import entry_points
from moneq.backends.machine import Machine, read_text
from moneq.client.messages import say
from moneq.common.diagnostics import as_error
from moneq.common.errors import Error
from moneq.report.listings import CheckedSensor, ListedSensor, SensorCheck, UnavailableBackend
from moneq.settings import Settings, resolve


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    about = "load all CPUs for a few seconds, and test that the power sensors can be believed"
    parser.add_argument("--check", action="store_true", help=about)


def run(arguments: argparse.Namespace) -> None:
    from moneq.report.json.sensors import sensors_json
    from moneq.report.text.sensors import sensors_text

    resolved = resolve({}, os.environ)
    if resolved.problems and resolved.settings.strict:
        raise as_error(resolved.problems)
    for problem in resolved.problems:
        say(problem.message())

    # Plug-ins print, and that must not end up inside the JSON.
    with open(os.dup(1), "w", encoding=sys.stdout.encoding, errors="backslashreplace") as output:
        os.dup2(2, 1)
        inventory = take_inventory(resolved.settings, [os.getpid()], entry_points.installed())
        sources = inventory.sources
        sensors = [
            ListedSensor(source.sensor, source.counted, reading.value, reading.cost_s)
            for source, reading in zip(sources, readout.readings(sources), strict=True)
        ]
        unavailable = [
            UnavailableBackend(o.backend, o.reason, o.remedy) for o in inventory.unavailable
        ]
        check = _check(inventory, resolved.settings) if arguments.check else None
        if arguments.json:
            print(sensors_json(sensors, unavailable, check), file=output)
        else:
            print(sensors_text(_coverage(inventory), sensors, unavailable, check), file=output)
    if check and not check.passed:
        raise Error(f"the check failed. {check.summary}")


def _coverage(inventory: Inventory) -> str:
    kinds = dict.fromkeys(source.sensor.kind for source in inventory.in_total)
    if inventory.is_estimated:
        return "No power sensor is in use, so a run's energy is estimated."
    if not kinds:
        return "No power sensor is in use, so a run records no energy."
    covered = "the whole node" if "node" in kinds else " + ".join(kinds)
    return f"A run's energy is measured, and covers {covered}."


def _check(inventory: Inventory, settings: Settings) -> SensorCheck:
    from moneq.agent.discovery.self_test import examine

    sensors = []
    for stats, rest_w, load_w, failures in examine(inventory.sources, settings):
        sensor = stats.sensor
        is_tested = sensor.is_countable and not sensor.is_estimate
        figures = rest_w, load_w, stats.gaps
        sensors.append(CheckedSensor(sensor.backend, sensor.name, is_tested, *figures, failures))
    tested = sum(1 for checked in sensors if checked.tested)
    failed = sum(1 for checked in sensors if checked.failures)
    summary = "There is no power sensor to test."
    if tested:
        summary = f"{tested - failed} of {tested} power sensors passed."
    in_use = {source.sensor.backend for source in inventory.sources}
    lacking = {failure.backend for failure in inventory.failures} - in_use
    if silent := [name for name in settings.backends or () if name in lacking]:
        summary += f" MONEQ_BACKENDS names {', '.join(silent)}, which gave no sensor."
    passed = not failed and not silent and (tested > 0 or not settings.strict)
    return SensorCheck(passed, summary, _machine_description(settings), sensors)


def _machine_description(settings: Settings) -> str:
    """Describes the node without its host name or serial number, since this is sent to others."""
    machine, system = Machine(settings), os.uname()
    product = read_text(machine.path("/sys/class/dmi/id/product_name"))
    kernel = f"Linux {system.release} {system.machine}"
    return ", ".join(filter(None, [f"moneq {VERSION}", kernel, machine.processor.name, product]))
