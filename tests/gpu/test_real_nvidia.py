"""moneq against nvidia-ml-py over a load: on a real GPU, and on the stand-in to keep it working."""

import ctypes
import json
import os
import sys
import time

import pytest
from fake_gpus import ACTIVITY, nvidia
from fake_meters import Rig
from harness import SUPPORT, execute, report, sensors
from planted import Node, write

COMPARISON = """
import json
import moneq, pynvml
from test_real_nvidia import {load} as load

pynvml.nvmlInit()
gpu = pynvml.nvmlDeviceGetHandleByIndex(0)
pci = pynvml.nvmlDeviceGetPciInfo(gpu)
moneq.Initialize(output="run.h5", backends="nvml")
before = pynvml.nvmlDeviceGetTotalEnergyConsumption(gpu)
with moneq.tag("load"):
    load({seconds})
after = pynvml.nvmlDeviceGetTotalEnergyConsumption(gpu)
moneq.Finalize()
theirs = {{
    "address": f"{{pci.domain:04x}}:{{pci.bus:02x}}:{{pci.device:02x}}.0",
    "energy_j": (after - before) / 1000,
    "limit_w": pynvml.nvmlDeviceGetEnforcedPowerLimit(gpu) / 1000,
}}
json.dump(theirs, open("theirs.json", "w"))
"""
HAS_COUNTER = (
    "import pynvml as n; n.nvmlInit(); "
    "n.nvmlDeviceGetTotalEnergyConsumption(n.nvmlDeviceGetHandleByIndex(0))"
)


def fill_memory(seconds):
    """Keeps the first GPU busy through the driver alone, so that no toolkit is needed."""
    cuda, context, memory = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
    size = 2**28
    assert cuda.cuInit(0) == 0
    assert cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    assert cuda.cuCtxSetCurrent(context) == 0
    assert cuda.cuMemAlloc_v2(ctypes.byref(memory), ctypes.c_size_t(size)) == 0
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        for value in range(50):
            assert cuda.cuMemsetD32_v2(memory, value, ctypes.c_size_t(size // 4)) == 0
        assert cuda.cuCtxSynchronize() == 0


def run_stand_in(seconds):
    rig = Rig(Node(os.environ["MONEQ_SYSROOT"]))
    nvidia(rig)
    rig.run(seconds)


@pytest.fixture(params=["real", "stand-in"])
def comparison(request, rig, install, library_masks, monkeypatch):
    if request.param == "real":
        monkeypatch.delenv("MONEQ_SYSROOT")
        path = os.environ["LD_LIBRARY_PATH"].removeprefix(str(library_masks)).lstrip(":")
        monkeypatch.setenv("LD_LIBRARY_PATH", path)
        monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
        if execute([sys.executable, "-c", HAS_COUNTER], status=None).returncode:
            pytest.skip("needs an NVIDIA GPU with an energy counter")
        source = COMPARISON.format(load="fill_memory", seconds=15)
    else:
        install("nvml")
        nvidia(rig, gpm=1, **ACTIVITY)
        source = COMPARISON.format(load="run_stand_in", seconds=1)
    write(rig.root.parent / "work/compare.py", source)
    execute(
        [sys.executable, "compare.py"], env={"PYTHONPATH": f"{SUPPORT}:{os.path.dirname(__file__)}"}
    )
    with open("theirs.json") as file:
        theirs = json.load(file)
    ours = sensors(report())
    return {n.partition("/")[2]: s for n, s in ours.items() if theirs["address"] in n}, theirs


def test_our_energy_and_limit_are_nvidia_ml_pys_and_memory_is_busy(comparison):
    ours, theirs = comparison
    prefix = "module-" * ("module-energy" in ours)
    counter, power = ours[f"{prefix}energy"], ours.get(f"{prefix}power-instant") or ours["power"]
    assert (counter["counted"], counter["gaps"], theirs["energy_j"] > 0) == (True, 0, True)
    # Each edge can fall on either side of one 100 ms step.
    assert counter["energy_j"] == pytest.approx(theirs["energy_j"], rel=0.02)
    assert power["energy_j"] == pytest.approx(theirs["energy_j"], rel=0.1)
    assert ours["power-limit"]["mean"] == pytest.approx(theirs["limit_w"])
    if "dram_active" in ours:  # Hopper and later
        assert ours["fp16_active"]["mean"] < 0.05 < ours["dram_active"]["mean"] <= 1
