"""What the job uses, and how busy its node is. None of it is power."""

import os
from collections.abc import Iterator

from moneq.accounting.sensor import Sensor
from moneq.backends.contract import Backend
from moneq.backends.machine import Machine
from moneq.backends.probes import JobCpuTime, JobMemory, TextNumber

# user, nice, system, irq and softirq. Time in guests is already part of user.
_BUSY_FIELDS = (1, 2, 3, 6, 7)


class Proc(Backend):
    name = "proc"
    # The kernel counts load in steps of 10 ms, and /proc/stat is slow on a large node.
    refresh_s = 0.1
    reads = "The job's processes, and `/proc/stat`"
    needs = "Nothing"
    checked_against = "Real processes, and their own CPU clocks"

    def discover(self, machine: Machine) -> Iterator[Sensor]:
        threads = os.cpu_count() or 1
        share = f"A fraction of the node's {threads} hardware threads."
        yield Sensor(
            "job-cpu",
            "cpu",
            "1",
            JobCpuTime(),
            1e-9 / threads,
            is_counter=True,
            device="job",
            limits=share,
        )
        yield Sensor(
            "job-memory",
            "memory",
            "B",
            JobMemory(),
            1.0,
            resolution=os.sysconf("SC_PAGESIZE"),
            device="job",
            limits="Pages that processes share count once for each.",
        )
        yield Sensor(
            "node-load",
            "node",
            "1",
            TextNumber("/proc/stat", _BUSY_FIELDS),
            1 / (os.sysconf("SC_CLK_TCK") * threads),
            is_counter=True,
            limits=share,
        )


BACKEND = Proc()
