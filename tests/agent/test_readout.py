"""The values that `moneq sensors` shows."""

import time

import pytest

from moneq.accounting.sensor import Sensor
from moneq.agent.reading import readout, trial
from moneq.backends.contract import Backend


@pytest.mark.timing
def test_a_rate_is_right_however_long_the_other_sensors_take():
    def slow_clock():
        time.sleep(0.1)
        return time.monotonic_ns() // 1000

    declared = [Sensor(name, "cpu", "Hz", slow_clock, is_counter=True) for name in "abc"]
    sources = trial.Trial(Backend(), []).run(declared).sources
    values, costs_s = zip(*readout.readings(sources), strict=True)
    assert values == pytest.approx([1e6] * 3, rel=0.1)
    assert min(costs_s) >= 0.1
