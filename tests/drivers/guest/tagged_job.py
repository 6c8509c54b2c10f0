"""An MPI program that changes the planted power between its regions, and times them itself.

Rank 0 prints each rank's record as JSON. The tests work out the planted joules from that alone.
Its argument is the CPU seconds that each rank spends. It sleeps for the rest, which is faster to
emulate.
"""

import json
import os
import sys
import time
from contextlib import contextmanager

from mpi4py import MPI
from planted_node import Node

import moneq

world = MPI.COMM_WORLD
node = Node()
calls, steps = [], []


@contextmanager
def region(name):
    with moneq.tag(name):
        start_s = time.monotonic()
        yield
        calls.append({"region": name, "start_s": start_s, "end_s": time.monotonic()})


def draw(level):
    if world.rank == 0:
        steps.append(node.draw(level))


draw("idle")
moneq.Initialize()
start_s, start_cpu_s = time.monotonic(), time.process_time()
first_registers = node.energy_registers()

with region("assemble"):
    draw("low")
    time.sleep(3)
world.Barrier()
with region("solve"):
    draw("high")
    time.sleep(2)
    if world.rank == 1:
        with region("halo"):
            time.sleep(2)
    else:
        time.sleep(2)
world.Barrier()
draw("idle")
time.sleep(1)
while time.process_time() - start_cpu_s < float(sys.argv[1]):
    sum(range(10_000))

last_registers = node.energy_registers()
end_s, end_cpu_s = time.monotonic(), time.process_time()
moneq.Finalize()

records = world.gather(
    {
        "uid": os.geteuid(),
        "start_s": start_s,
        "end_s": end_s,
        "cpu_time_s": end_cpu_s - start_cpu_s,
        "calls": calls,
        "steps": steps,
        "first_registers": first_registers,
        "last_registers": last_registers,
    }
)
if world.rank == 0:
    print(json.dumps(records))
