"""Which ranks own the device that a sensor measures, and by which rule they share its energy."""

from collections.abc import Mapping
from enum import IntEnum
from typing import NamedTuple

from moneq.accounting.sensor import Sensor


class Sharing(IntEnum):
    """How owners share a sensor's energy. The sampler has the same numbers."""

    WEIGHT = 0  # By CPU time, plus an equal part of the thread time that nobody used.
    EQUAL = 1
    CPU_TIME = 2


class Owners(NamedTuple):
    """The ranks that own a device."""

    # By the index of a rank's slot: the part of its CPUs that lie on the device, or 1 for a GPU.
    # If it is empty, nothing tells, and all of the node's ranks are the owners.
    ranks: Mapping[int, float]
    threads: int = 0  # The device's hardware threads, where it is shared by weight.
    is_others: bool = False  # Only other jobs' processes are on it.


def sharing(sensor: Sensor) -> Sharing:
    if sensor.is_estimate or sensor.is_events:
        return Sharing.CPU_TIME
    return Sharing.EQUAL if sensor.kind == "gpu" else Sharing.WEIGHT
