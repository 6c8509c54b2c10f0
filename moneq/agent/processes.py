"""The job's processes on this node as the agent sees them, and the agent's own process."""

import fcntl
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from moneq.backends.machine import list_folder, read_text

if TYPE_CHECKING:
    import signal as signal
else:  # The same names, without the enumerations that would be 2% of the agent's start.
    import _signal as signal

# Batch systems send these to every process of a job. The program may catch them and still
# finalize, so the agent goes by its ranks alone, and takes them as a warning.
JOB_SIGNALS = (
    signal.SIGTERM,
    signal.SIGINT,
    signal.SIGHUP,
    signal.SIGQUIT,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGXCPU,
)


def stat_fields(pid: int) -> list[str]:
    """Returns the fields of /proc/PID/stat from the state on, or none if the process is gone."""
    return read_text(f"/proc/{pid}/stat").rpartition(")")[2].split()


def command_of(pid: int) -> list[str]:
    with suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as file:
        return os.fsdecode(file.read()).removesuffix("\0").split("\0")
    return []


def is_asleep(thread_id: int) -> bool:
    return stat_fields(thread_id)[:1] != ["R"]


def boot_id() -> str:
    """Returns what tells this boot of the host from any other."""
    return read_text("/proc/sys/kernel/random/boot_id")


class RankProcess(NamedTuple):
    pid: int
    start_time: list[str]  # It tells the rank from a later process with the same id.

    @classmethod
    def of(cls, pid: int) -> "RankProcess":
        return cls(pid, stat_fields(pid)[19:20])

    def is_alive(self) -> bool:
        if not self.start_time:  # This /proc does not show it, as in some containers.
            try:
                os.kill(self.pid, 0)
            except OSError:
                return False
            return True
        fields = stat_fields(self.pid)
        return bool(fields) and fields[0] not in "ZX" and fields[19:20] == self.start_time

    def watch_end(self) -> list[int]:
        """Returns a descriptor that becomes readable when it ends, or none before Linux 5.3."""
        with suppress(AttributeError, OSError):
            return [os.pidfd_open(self.pid)]
        return []


def signal_on_traffic(descriptor: int, number: int) -> None:
    """Has the kernel signal this process when there is something to read, or the peer closes."""
    fcntl.fcntl(descriptor, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(descriptor, fcntl.F_SETSIG, number)
    fcntl.fcntl(descriptor, fcntl.F_SETFL, fcntl.fcntl(descriptor, fcntl.F_GETFL) | os.O_ASYNC)


def wake_on_traffic(channel: int) -> None:
    """Has a rank's next request, or its death, resume this agent if it has been stopped."""
    with suppress(OSError):
        signal_on_traffic(channel, signal.SIGCONT)


def close_all_but(*kept: int) -> None:
    """Closes every descriptor but these and the standard three."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if descriptor > 2 and descriptor not in kept:
            with suppress(OSError):
                os.close(descriptor)


def with_descendants(pids: Sequence[int]) -> list[int]:
    """Returns the processes and all their descendants, with parents before their children."""
    family = list(pids)
    for pid in family:
        for thread in list_folder(f"/proc/{pid}/task"):
            children = read_text(f"/proc/{pid}/task/{thread}/children").split()
            family.extend({int(child) for child in children} - {os.getpid(), *family})
    return family


def cpus_of(pids: Iterable[int]) -> set[int]:
    cpus = set()
    for pid in pids:
        with suppress(OSError):
            cpus |= os.sched_getaffinity(pid)
    return cpus


def take_cpu_set(pids: Sequence[int], chosen: Sequence[int] | None) -> bool:
    """Moves this process to the `chosen` CPUs, or else to all that a rank or its launcher has.

    That is instead of crowding one rank's core. Returns False if the choice was refused.
    """
    if chosen:
        with suppress(OSError):
            os.sched_setaffinity(0, chosen)
            return True
    launchers = {int(fields[1]) for fields in map(stat_fields, pids) if fields} - {0}
    with suppress(OSError):
        os.sched_setaffinity(0, cpus_of({0, *pids, *launchers}))
    return not chosen
