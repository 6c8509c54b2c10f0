"""Whether a sensor can be believed, going by what it and its neighbours have read."""

import math
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from typing import NamedTuple

from moneq.backends.contract import Backend, Sensor

FROZEN_S = 2.0
_TOLERANCE = 0.1
# A standstill must have hidden this many of the counter's steps.
_HIDDEN_STEPS = 10
# A counter that lacks less of the run than this is still better than integrated power.
_BEARABLE_SHARE = 0.01


class Meter(NamedTuple):
    """A sensor, with what it has read so far."""

    backend: Backend
    sensor: Sensor
    latest: float  # NaN if it never gave a value.
    integral: float = 0.0
    peak: float = math.nan
    covered_s: float = 0.0
    lost_s: float = 0.0
    gaps: int = 0
    resets: int = 0
    still_s: float = 0.0  # A counter's longest standstill,
    resumed: float = 0.0  # and the step that ended it.
    stale_s: float = 0.0  # The longest time for which its device repeated one scan.
    interval_s: float = 0.0

    @property
    def title(self) -> str:
        return f"{self.backend.name}: {self.sensor.name}"

    @property
    def mean(self) -> float:
        return self.integral / self.covered_s if self.covered_s else math.nan

    @property
    def step_s(self) -> float:
        return max(self.interval_s, self.sensor.refresh_s)

    @property
    def slack_j(self) -> float:
        """What its steps in time and in value can add or drop at the run's two edges."""
        resolution_j = self.sensor.resolution * (1 if self.sensor.is_counter else self.covered_s)
        return 2 * resolution_j + (2 * self.step_s * self.mean if self.covered_s else 0.0)


class Fault(Enum):
    ABSENT = auto()  # It only ever read zero, as meters do for hardware that is not there.
    UNREAD = auto()  # It gave nothing for most of the run.
    FROZEN = auto()
    STALE = auto()


def fault(meter: Meter, meters: Sequence[Meter]) -> Fault | None:
    sensor, run_s = meter.sensor, meter.covered_s + meter.lost_s
    # A counter that answers for its own device alone may just have begun at zero.
    may_be_absent = sensor.kind == "node" or sensor.includes or not sensor.is_counter
    if may_be_absent and meter.latest == 0 and not meter.integral:
        return Fault.ABSENT
    if math.isnan(meter.latest) or meter.lost_s > meter.covered_s:
        return Fault.UNREAD
    if has_frozen(meter, meters) and meter.still_s > _BEARABLE_SHARE * run_s:
        return Fault.FROZEN
    if not sensor.is_counter and meter.stale_s >= max(FROZEN_S, run_s / 2):
        return Fault.STALE
    return None


def worth(meter: Meter) -> float:
    """For choosing among faulty sensors: the time for which it worked. A counter has an edge."""
    still_s = max(meter.still_s, meter.stale_s)
    working_s = meter.covered_s - still_s * (still_s >= FROZEN_S)
    return working_s * (1 + _TOLERANCE * meter.sensor.is_counter)


def has_frozen(meter: Meter, meters: Sequence[Meter]) -> bool:
    """Whether a counter stood still while energy flowed, and did not make up for it."""
    sensor = meter.sensor
    if meter.still_s < max(FROZEN_S, 2 * sensor.refresh_s) or meter.backend.is_estimate:
        return False
    if not meter.integral:
        return True
    # A node always draws power, so its meter is its own witness.
    witnesses = [*on_device(meter, meters), *[meter] * (sensor.kind == "node")]
    watts = max((witness.mean for witness in witnesses if witness.covered_s), default=0.0)
    hidden_j = watts * meter.still_s
    return hidden_j > _HIDDEN_STEPS * sensor.resolution and meter.resumed < hidden_j / 2


def counter_and_power_pairs(meters: Sequence[Meter]) -> Iterator[tuple[Meter, Meter]]:
    """Two back ends may mean slightly different things by one device, so pairs are within one."""
    for counter in meters:
        if counter.sensor.unit == "J" and not fault(counter, meters):
            for power in on_device(counter, meters):
                is_own = power.backend is counter.backend and power.sensor.unit == "W"
                if is_own and not fault(power, meters):
                    yield counter, power
                    break


def agree(one: Meter, other: Meter) -> bool:
    seconds = min(one.covered_s, other.covered_s)
    if not seconds:
        return True
    allowed_j = _TOLERANCE * max(one.mean, other.mean) * seconds + max(one.slack_j, other.slack_j)
    return abs(one.mean - other.mean) * seconds <= allowed_j


def on_device(meter: Meter, meters: Sequence[Meter]) -> list[Meter]:
    device = meter.sensor.device
    return [
        other
        for other in meters
        if device and other is not meter and other.sensor.is_energy
        if other.sensor.device == device
    ]
