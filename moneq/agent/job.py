"""The job's processes on this node, as the agent sees them from outside."""

import os
from collections.abc import Sequence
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


class Rank:
    def __init__(self, pid: int) -> None:
        self.pid = pid
        # Its start time tells it from a later process with the same id.
        self._start_time = _stat(pid)[19:20]

    def is_alive(self) -> bool:
        if not self._start_time:  # This /proc does not show it, as in some containers.
            try:
                os.kill(self.pid, 0)
            except OSError:
                return False
            return True
        fields = _stat(self.pid)
        return bool(fields) and fields[0] not in "ZX" and fields[19:20] == self._start_time


def with_descendants(pids: Sequence[int]) -> list[int]:
    """Parents come before their children."""
    family = list(pids)
    for pid in family:
        for thread in list_folder(f"/proc/{pid}/task"):
            children = read_text(f"/proc/{pid}/task/{thread}/children").split()
            family.extend({int(child) for child in children} - {os.getpid(), *family})
    return family


def take_cpu_set(pids: Sequence[int]) -> None:
    """Run wherever a rank or its launcher may, instead of crowding one rank's core."""
    launchers = {int(fields[1]) for fields in map(_stat, pids) if fields} - {0}
    cpus = os.sched_getaffinity(0)
    for pid in {*pids, *launchers}:
        with suppress(OSError):
            cpus |= os.sched_getaffinity(pid)
    with suppress(OSError):
        os.sched_setaffinity(0, cpus)
