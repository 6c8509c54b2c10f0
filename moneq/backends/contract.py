"""What a back end declares. Reading, unwrapping, counting and storing belong to the agent."""

import math
from collections.abc import Container, Iterable
from typing import NamedTuple

from moneq.backends.machine import Machine
from moneq.backends.probes import Probe

PART_KINDS = ("cpu", "memory", "gpu")
KINDS = ("node", *PART_KINDS, "other")
UNITS = ("J", "W", "V", "A", "degC", "Hz", "B", "rpm", "1")
NODE = "node"  # The device that a whole-node meter measures.


class Sensor(NamedTuple):
    """One quantity. Of several with one name in a back end, the first that reads is used.

    Of several on one device, the first that works is counted. So a counter goes before a gauge.
    """

    name: str
    kind: str
    unit: str
    probe: Probe
    scale: float = 1.0  # `unit` per raw count. For a counter not in joules, `unit` times seconds.
    is_counter: bool = False  # If it is not in joules, its rate is what is recorded.
    wraps_at: int | None = None  # The raw value at which a counter is 0 again.
    resolution: float = 0.0  # The smallest step in `unit`, if that is not `scale`.
    device: str = ""  # The hardware, named alike by every back end that reaches it.
    part_of: str = ""  # The device whose energy includes this one's.
    # Kinds of hardware that it and its like hold all of, whatever other back ends call them.
    includes: tuple[str, ...] = ()
    is_summable: bool = True  # False if it is only ever shown.
    is_draw: bool = True  # False for watts that are a limit or a peak.
    zero_is_gap: bool = False
    group: str = ""  # Each group has its own thread and period.
    refresh_s: float = 0.0  # If that is not the back end's.
    read_within_s: float = math.inf  # It loses energy if it is left alone for longer.
    limits: str = ""  # What a user should know before trusting it.

    @property
    def is_energy(self) -> bool:
        return self.unit in ("J", "W") and self.is_draw

    @property
    def is_countable(self) -> bool:
        """Without a device, nobody knows what it overlaps."""
        return self.is_energy and self.is_summable and bool(self.device)

    @property
    def scope(self) -> str:
        if self.part_of and self.part_of != NODE:
            return f"{self.device}, in {self.part_of}"
        return "whole node" if self.device == NODE else self.device or "unknown"


class Unavailable(Exception):
    """A back end has nothing to offer on this machine."""

    def __init__(self, reason: str, remedy: str) -> None:
        super().__init__(reason)
        self.reason = reason
        self.remedy = remedy


class Backend:
    name: str
    refresh_s: float  # How often the hardware updates its values.
    route_to = ""  # Back ends that reach the same counters share this, and one of them is used.
    is_estimate = False
    spans_hosts = False  # Its node is a card of several hosts, which share one agent.
    # A power or energy sensor whose first read fails with one of these is sampled all the same.
    passing_errors: Container[int] = ()
    access_remedy = "Ask your administrator for read access."
    # For the table in the docs.
    reads = needs = checked_against = ""

    def discover(self, machine: Machine) -> Iterable[Sensor]:
        """Yield the sensors that exist, readable or not, or raise `Unavailable`."""
        raise NotImplementedError


def completed(sensor: Sensor, backend: Backend) -> Sensor:
    """With its defaults filled in. Raises ValueError if it breaks the contract."""
    if not isinstance(sensor, Sensor):
        raise ValueError(f"discover gave {sensor!r}, which is no Sensor")
    sensor = sensor._replace(
        refresh_s=sensor.refresh_s or getattr(backend, "refresh_s", 0),
        is_counter=sensor.is_counter or sensor.unit == "J",
        device=NODE if sensor.kind == "node" else sensor.device,
    )
    texts = (sensor.name, sensor.device, sensor.part_of, sensor.group, sensor.limits)
    rules = {
        "its name, device, part_of, group and limits must be text": all(
            isinstance(text, str) for text in texts
        ),
        "it needs a name": bool(sensor.name),
        f"its kind must be one of {', '.join(KINDS)}": sensor.kind in KINDS,
        f"its unit must be one of {', '.join(UNITS)}": sensor.unit in UNITS,
        "its probe must be a TextNumber or a function": (
            callable(sensor.probe) or hasattr(sensor.probe, "_fields")
        ),
        "its scale must be above 0": _is_positive(sensor.scale),
        "its resolution must be above 0": _is_positive(sensor.resolution or 1),
        "refresh_s must be from 1e-6 to 86400": (
            _is_positive(sensor.refresh_s) and 1e-6 <= sensor.refresh_s <= 86400
        ),
        "only a counter wraps, at a whole number from 2 to 2**64": sensor.wraps_at is None
        or (sensor.is_counter and type(sensor.wraps_at) is int and 2 <= sensor.wraps_at <= 2**64),
        "a counter of energy has the unit J": not (sensor.is_counter and sensor.unit == "W"),
        "part_of needs a device, and must name another": not sensor.part_of
        or sensor.device not in ("", sensor.part_of),
        f"includes must be a tuple of {', '.join(PART_KINDS)}": (
            isinstance(sensor.includes, tuple) and all(k in PART_KINDS for k in sensor.includes)
        ),
    }
    for rule, is_kept in rules.items():
        if not is_kept:
            raise ValueError(f"sensor {sensor.name!r}: {rule}")
    return sensor


def _is_positive(number: object) -> bool:
    return isinstance(number, int | float) and 0 < number < math.inf
