"""Saves the processes on the GPU at a PCI address, as moneq and nvidia-ml-py read them.

It is apart from gpu_experiments.py, since every experiment there is on the GPU itself.
"""

import json
import sys
import time
from contextlib import suppress

import pynvml

from moneq.backends.contract import load_backend
from moneq.backends.machine import Machine
from moneq.common.hardware import device_name
from moneq.settings import Settings

READS = 20


def main(address):
    machine, device = Machine(Settings()), device_name(address)
    machine.may_load_libraries = True
    backend = load_backend("nvml")
    ours = backend.gpu_processes(machine, [device]).get(device, [])
    begun_s = time.process_time()
    for _ in range(READS):
        backend.gpu_processes(machine, [device])
    cost_s = (time.process_time() - begun_s) / READS

    pynvml.nvmlInit()
    gpu, theirs = pynvml.nvmlDeviceGetHandleByPciBusId(address), set()
    for kind in ("Compute", "Graphics", "MPSCompute"):
        with suppress(pynvml.NVMLError):
            theirs.update(
                p.pid for p in getattr(pynvml, f"nvmlDeviceGet{kind}RunningProcesses")(gpu)
            )
    with open("process-list.json", "w") as file:
        json.dump({"ours": ours, "theirs": sorted(theirs), "cost_s": cost_s}, file)


if __name__ == "__main__":
    main(sys.argv[1])
