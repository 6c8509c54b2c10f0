"""Which ranks own the device that a sensor measures, and by which rule they share its energy."""

from collections.abc import Collection, Mapping, Sequence, Set
from enum import Enum, IntEnum, auto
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


def package_owners(cpus: Set[int], node_cpus: Set[int], ranks: Mapping[int, Set[int]]) -> Owners:
    """Returns the owners of a device on these `cpus`. `ranks` has the CPUs of each, if known."""
    bound = {slot: own & node_cpus or node_cpus for slot, own in ranks.items()}
    parts = {slot: len(own & cpus) / len(own) for slot, own in bound.items() if own & cpus}
    return Owners(parts, len(cpus))


class GpuUser(Enum):
    """A process on a GPU that cannot be traced to a rank."""

    OTHERS = auto()  # It cannot be the job's.
    SYSTEM = auto()  # A display server or a monitor, which is no job at all.
    PROXY = auto()  # An MPS server, which may work for any rank that is not listed itself.
    UNKNOWN = auto()  # It may be any rank's.


def gpu_owners(assigned: Collection[int], users: Collection[int | GpuUser]) -> Owners:
    """Returns a GPU's owners, from the ranks that may use it and the processes that do.

    A user that is a number is a process of the rank in that slot.
    """
    ranks = {user for user in users if isinstance(user, int)}
    may_be_jobs = bool(ranks) or GpuUser.PROXY in users or GpuUser.UNKNOWN in users
    if not ranks or GpuUser.UNKNOWN in users:
        ranks.update(assigned)
    is_others = GpuUser.OTHERS in users and not may_be_jobs
    return Owners(dict.fromkeys(sorted(ranks), 1.0), is_others=is_others)


def joint_owners(gpus: Sequence[Owners]) -> Owners:
    """Returns the owners of a meter that measures one or more of these GPUs."""
    ours = [owners.ranks for owners in gpus if not owners.is_others]
    ranks = sorted(set[int]().union(*ours)) if all(ours) else []
    return Owners(dict.fromkeys(ranks, 1.0), is_others=bool(gpus) and not ours)
