"""The job's processes on this node, as the agent sees them from outside."""

import fcntl
import os
import signal
import socket
from collections.abc import Iterable, Sequence
from contextlib import suppress

from moneq.backends.machine import list_folder, read_text


def _stat(pid: int) -> list[str]:
    """The fields of /proc/PID/stat from the state on, or none if there is no such process."""
    return read_text(f"/proc/{pid}/stat").rpartition(")")[2].split()


def command_of(pid: int) -> list[str]:
    with suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as file:
        return os.fsdecode(file.read()).removesuffix("\0").split("\0")
    return []


def is_asleep(thread_id: int) -> bool:
    return _stat(thread_id)[:1] != ["R"]


def machine() -> tuple[str, str]:
    """The host's name, and what tells this boot of it from any other."""
    return os.uname().nodename, read_text("/proc/sys/kernel/random/boot_id")


class Rank:
    def __init__(self, pid: int, start_time: list[str] | None = None) -> None:
        self.pid = pid
        # It tells the rank from a later process with the same id.
        self.start_time = _stat(pid)[19:20] if start_time is None else start_time

    def is_alive(self) -> bool:
        if not self.start_time:  # This /proc does not show it, as in some containers.
            try:
                os.kill(self.pid, 0)
            except OSError:
                return False
            return True
        fields = _stat(self.pid)
        return bool(fields) and fields[0] not in "ZX" and fields[19:20] == self.start_time

    def watch_end(self) -> list[int]:
        """A descriptor that becomes readable when it ends, or none before Linux 5.3."""
        with suppress(AttributeError, OSError):
            return [os.pidfd_open(self.pid)]
        return []


def wake_on_traffic(channel: socket.socket) -> None:
    """If this agent is stopped, a rank's next request or its death has it go on."""
    with suppress(OSError):
        fcntl.fcntl(channel, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(channel, fcntl.F_SETSIG, signal.SIGCONT)
        fcntl.fcntl(channel, fcntl.F_SETFL, fcntl.fcntl(channel, fcntl.F_GETFL) | os.O_ASYNC)


def with_descendants(pids: Sequence[int]) -> list[int]:
    """Parents come before their children."""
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
    """Run on the `chosen` CPUs, or else wherever a rank or its launcher may.

    That is instead of crowding one rank's core. Returns False if the choice was refused.
    """
    if chosen:
        with suppress(OSError):
            os.sched_setaffinity(0, chosen)
            return True
    launchers = {int(fields[1]) for fields in map(_stat, pids) if fields} - {0}
    with suppress(OSError):
        os.sched_setaffinity(0, cpus_of({0, *pids, *launchers}))
    return not chosen
