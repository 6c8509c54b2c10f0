"""Whether a sensor is sound, going by what it and the others on its device have read."""

import math
from collections.abc import Iterator, Sequence
from enum import Enum, auto

from moneq.accounting.sensor import SensorStats
from moneq.common.hardware import NODE

FROZEN_S = 2.0
# A sensor that lacks no more of the run than this share is as good as a whole one.
LOSS_TOLERANCE = 0.01

_DISAGREEMENT_TOLERANCE = 0.1
_COUNTER_ADVANTAGE = 1.1
_MIN_HIDDEN_STEPS = 10  # A standstill must have hidden this many of the counter's steps.


class Fault(Enum):
    ABSENT = auto()  # It only ever read zero, as meters do for hardware that is not there.
    UNREAD = auto()  # It gave nothing for most of the run.
    FROZEN = auto()  # It is a counter, and stood still while energy flowed.
    STALE = auto()  # Its device repeated one reading for most of the run.


def fault(stats: SensorStats, node: Sequence[SensorStats]) -> Fault | None:
    """Returns what is wrong with one of a node's sensors of power or energy, if anything."""
    sensor, run_s = stats.sensor, stats.covered_s + stats.lost_s
    is_counter = sensor.unit == "J"
    # A counter that answers for its own device alone may just have begun at zero.
    may_be_absent = sensor.kind == NODE or sensor.includes or not is_counter
    if may_be_absent and stats.latest == 0 and not stats.integral:
        return Fault.ABSENT
    if math.isnan(stats.latest) or stats.lost_s > stats.covered_s:
        return Fault.UNREAD
    if has_frozen(stats, node) and stats.still_s > LOSS_TOLERANCE * run_s:
        return Fault.FROZEN
    if not is_counter and stats.stale_s >= max(FROZEN_S, run_s / 2):
        return Fault.STALE
    return None


def usefulness(stats: SensorStats) -> float:
    """Ranks faulty sensors by the time for which they worked, with an advantage for a counter."""
    working_s = stats.covered_s
    if (still_s := max(stats.still_s, stats.stale_s)) >= FROZEN_S:
        working_s -= still_s
    return working_s * _COUNTER_ADVANTAGE if stats.sensor.unit == "J" else working_s


def has_frozen(stats: SensorStats, node: Sequence[SensorStats]) -> bool:
    """Returns whether a counter stood still while energy flowed, and did not make up for it."""
    sensor = stats.sensor
    if stats.still_s < max(FROZEN_S, 2 * sensor.refresh_s) or sensor.is_estimate:
        return False
    if not stats.integral:
        return True
    references = on_same_device(stats, node)
    if sensor.kind == NODE:  # A node always draws power, so its own mean will do.
        references.append(stats)
    watts = max((other.mean for other in references if other.covered_s), default=0.0)
    hidden_j = watts * stats.still_s
    return hidden_j > _MIN_HIDDEN_STEPS * sensor.resolution and stats.resumed < hidden_j / 2


def disagreements(node: Sequence[SensorStats]) -> Iterator[tuple[SensorStats, SensorStats]]:
    """Yields each sound counter that its device's power reading contradicts, with that reading.

    Two back ends may mean slightly different things by one device, so a pair is within one.
    """
    for counter in node:
        if counter.sensor.unit != "J" or fault(counter, node):
            continue
        for power in on_same_device(counter, node):
            is_own = power.sensor.backend == counter.sensor.backend and power.sensor.unit == "W"
            if is_own and not fault(power, node):
                if not _agree(counter, power):
                    yield counter, power
                break


def on_same_device(stats: SensorStats, node: Sequence[SensorStats]) -> list[SensorStats]:
    """Returns the other sensors of power or energy that measure this one's device."""
    device = stats.sensor.device
    return [
        other
        for other in node
        if device and other is not stats and other.sensor.is_energy
        if other.sensor.device == device
    ]


def _agree(one: SensorStats, other: SensorStats) -> bool:
    seconds = min(one.covered_s, other.covered_s)
    if not seconds:
        return True
    allowed_j = _DISAGREEMENT_TOLERANCE * max(one.mean, other.mean) * seconds
    return abs(one.mean - other.mean) * seconds <= allowed_j + max(one.slack_j, other.slack_j)
