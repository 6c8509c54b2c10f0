"""`moneq sensors --check`, against hardware that is sound, frozen or in the wrong unit."""

import json
import os
import threading

import pytest
from fake_meters import Cray
from harness import command
from machines import W


@pytest.fixture
def check(rig):
    """Runs the check while the rig draws power."""

    def run(*words, status):
        is_over = threading.Event()

        def draw():
            while not is_over.is_set():
                rig.run(0.25)

        thread = threading.Thread(target=draw)
        thread.start()
        try:
            return command("sensors", "--check", *words, status=status)
        finally:
            is_over.set()
            thread.join()

    return run


@pytest.mark.slow
def test_sound_hardware_passes_with_a_report_that_can_be_sent(rig, check, spool):
    rig.node.processor(name="Planted 9000")
    rig.rapl(128)
    rig.node.zone("intel-rapl:0:1", "uncore")
    Cray(rig, {"": 640, "cpu": 128, "accel": 0})
    text = check(status=0).stdout
    assert "Planted 9000" in text
    assert "FAILED" not in text
    assert "7 of 7 power sensors passed." in text
    assert f" {os.uname().nodename} " not in text
    assert not list(spool.iterdir())


def test_a_frozen_counter_and_wrong_units_are_each_caught(rig, check):
    rig.rapl(128, 128, 0.128)
    # Planted counters do not wrap, and this one would leave the usual range after two seconds.
    rig.counter(rig.node.zone("intel-rapl:3", "package-3", range_uj=10**15).path, 128_000)
    rig.counters[1].is_frozen = True
    cray = Cray(rig, {"": 1280, "cpu": 512, "memory": 64, "accel0": 256})
    cray.counters["memory"].counts_per_joule = 10
    cray.counters["accel0"].is_frozen = True
    result = check("--json", status=1)
    failures = {
        sensor["name"]: " ".join(sensor["failures"])
        for sensor in json.loads(result.stdout)["check"]["sensors"]
        if sensor["failures"]
    }
    assert set(failures) == {
        "package-1",
        "package-2",
        "package-3",
        "memory_energy",
        "accel0_energy",
    }
    assert all("frozen" in failures[name] for name in ("package-1", "accel0_energy"))
    for name in ("package-2", "package-3", "memory_energy"):
        assert "unit" in failures[name], name
    assert result.stderr == "moneq: the check failed. 7 of 12 power sensors passed.\n"


@pytest.mark.slow
def test_two_routes_that_disagree_and_a_meter_below_its_parts_are_caught(rig, check):
    rig.rapl(128)
    rig.chip("amd_hsmp_hwmon", power1_input=13 * W)
    rig.chip("power_meter", power1_average=20 * W, power1_average_interval=50)
    text = " ".join(check(status=1).stdout.split())
    assert "but hwmon/amd_hsmp_hwmon/power1 gives 13 W" in text
    assert "J of its parts" in text


@pytest.mark.slow
def test_with_no_power_sensor_it_says_so_and_fails_only_in_strict_mode(check, monkeypatch):
    assert "There is no power sensor to test." in check(status=0).stdout
    monkeypatch.setenv("MONEQ_STRICT", "1")
    assert "no power sensor" in check(status=1).stderr


@pytest.mark.slow
def test_a_back_end_that_is_named_and_gives_nothing_fails(monkeypatch):
    monkeypatch.setenv("MONEQ_BACKENDS", "cray_pm,proc")
    assert "names cray_pm, which gave no sensor" in command("sensors", "--check", status=1).stderr
