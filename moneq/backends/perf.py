"""RAPL through perf events. The kernel has already applied the units and the 32-bit wraps."""

import re
from collections.abc import Iterator

from moneq.accounting.sensor import Sensor
from moneq.backends.contract import Unavailable
from moneq.backends.machine import Machine, parse_cpu_list, read_integer, read_text
from moneq.backends.probes import PerfCounter
from moneq.backends.support.rapl import RaplRoute, counter_locations, domain_sensor

_EVENTS = {
    "energy-pkg": "package",
    "energy-cores": "core",
    "energy-gpu": "uncore",
    "energy-ram": "dram",
    "energy-psys": "psys",
}
_OTHER_ROUTES = "Use the powercap or the msr back end."


class Perf(RaplRoute):
    # At 3, their default, Debian's kernels refuse even a process that has CAP_PERFMON.
    access_remedy = (
        "Ask your administrator to set kernel.perf_event_paranoid to 0 or lower, "
        "or to grant CAP_PERFMON and set kernel.perf_event_paranoid to 2 or lower."
    )

    def discover(self, machine: Machine) -> Iterator[Sensor]:
        folder = machine.path("/sys/bus/event_source/devices/power")
        pmu = read_integer(f"{folder}/type")
        if pmu is None:
            raise Unavailable(
                f"no power events in {folder}", "On Intel or AMD hardware, load the rapl module."
            )
        try:
            cpus = parse_cpu_list(read_text(f"{folder}/cpumask"))
        except ValueError:
            raise Unavailable(f"{folder}/cpumask lists no CPUs", _OTHER_ROUTES) from None
        locations = counter_locations(machine)
        for position, cpu in enumerate(cpus):
            for event, domain in _EVENTS.items():
                path = f"{folder}/events/{event}"
                config = re.fullmatch(r"event=0x([0-9a-fA-F]{1,16})", read_text(path))
                if config:
                    # CPUs that share a counter get one name, so it is counted once.
                    location = "" if domain == "psys" else locations.get(cpu, str(position))
                    probe = PerfCounter(path, pmu, int(config[1], 16), cpu)
                    yield domain_sensor(domain, location, probe, _joules_per_count(path), 2**64)


def _joules_per_count(event_path: str) -> float:
    try:
        scale = float(read_text(f"{event_path}.scale"))
    except ValueError:
        scale = 0.0
    if not 0 < scale < float("inf") or read_text(f"{event_path}.unit") not in ("Joules", ""):
        raise Unavailable(f"{event_path}.scale does not give joules per count", _OTHER_ROUTES)
    return scale
