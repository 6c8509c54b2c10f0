"""From fake devices, through the real sampler and file, to a roofline and to a model."""

import json
import shutil
from pathlib import Path

import pytest
from fake_gpus import nvidia
from harness import command, measuring, program, report
from planted import SPIN, set_text

import moneq

pytestmark = pytest.mark.timing  # Real time is the point: the devices move as the program runs.

IDLE_W, BUSY_W = 40, 60
# The program plays the sensor too, so whatever takes its core spoils both duty and readings.
DUTY_CYCLES = f"""
import contextlib
with contextlib.suppress(PermissionError):
    os.nice(-20)
exec({SPIN!r})
package = first_package() if os.listdir(os.environ["MONEQ_SYSROOT"]) else None
moneq.Initialize(output=os.environ["OUT"])
drawn = lambda: {IDLE_W} * time.monotonic() + {BUSY_W} * time.process_time()
first = last = drawn()
for duty in map(float, os.environ["DUTIES"].split()):
    end = time.monotonic() + 0.6
    while time.monotonic() < end:
        spin(0.004 * duty)
        time.sleep(0.004 * (1 - duty))
        before, last = last, drawn()
        if package:
            package.add(last - before)
moneq.Finalize()
print(last - first)
"""


@pytest.mark.parametrize("has_gpm", [1, 0])
def test_a_roofline_has_each_regions_known_intensity_and_flops_per_joule(rig, install, has_gpm):
    install("nvml")
    install("dcgm")
    pipes = {"fp16": 0, "fp32": 0, "fp64": 0.5, "tensor": 0, "sm": 1}
    gpu = nvidia(rig, gpm=has_gpm, model="NVIDIA A100-SXM4-40GB", dram=0.125, **pipes)
    with measuring(output="run.h5", gpu_activity=True, interval="dcgm=200ms"):
        for name, dram in (("dense", 0.125), ("sparse", 1)):
            set_text(gpu / "dram", dram)
            with moneq.tag(name):
                rig.run(1.5)
    found = json.loads(command("roofline", "run.h5", "--json").stdout)
    regions = {region["name"]: region for region in found["regions"]}
    for name, dram in (("dense", 0.125), ("sparse", 1)):
        intensity = 0.5 * 9.7 / (dram * 1.555)
        assert regions[name]["median_intensity"]["fp64"] == pytest.approx(intensity)
        assert regions[name]["flop_per_j"] == pytest.approx(0.5 * 9.7e12 / 256, rel=0.15)
    assert regions["dense"]["compute_bound"] > 0.7 < regions["sparse"]["memory_bound"]


def test_a_model_from_a_node_with_a_sensor_estimates_one_without(perf_events, package, node):
    for number, duties in enumerate(("0.1 0.9", "0.5 0.2", "1 0.6")):
        env = {"OUT": f"{number}.h5", "DUTIES": duties, "MONEQ_COUNTERS": "task-clock"}
        program(DUTY_CYCLES, env=env)
    fit = json.loads(command("model", "fit", ".", "--json", "-o", "power.json").stdout)
    assert fit["coefficients"]["intercept"] == pytest.approx(IDLE_W, rel=0.15)
    assert fit["held_out_error"] < 0.1

    shutil.rmtree(node.root / "sys")
    env = {"OUT": "run.h5", "DUTIES": "0.7 0.3", "MONEQ_MODEL": Path("power.json")}
    drawn_j = float(program(DUTY_CYCLES, env=env).stdout)
    assert (report()["estimated"], report()["energy_j"]) == (True, pytest.approx(drawn_j, rel=0.1))
    assert f"{fit['held_out_error']:.1%} on data that its fit did not" in report()["warnings"][0]
