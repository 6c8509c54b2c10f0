"""Turns what a back end declares into what the sampler reads."""

import time
from collections.abc import Sequence

from moneq import _sampler
from moneq.backends import contract
from moneq.backends.contract import Sensor

_TRIES = 3


def open_reader(sensor: Sensor, job_pids: Sequence[int]) -> _sampler.Reader:
    """Raises OSError unless the sensor gives a number now."""
    reader = _reader(sensor.probe, job_pids)
    # One failed read must not cost the sensor for the whole run.
    for _ in range(_TRIES - 1):
        try:
            reader.read()
        except OSError:
            time.sleep(0.001)
        else:
            return reader
    reader.read()
    return reader


def channel(sensor: Sensor, reader: _sampler.Reader, counted: bool) -> _sampler.Channel:
    is_power = sensor.unit == "W"
    return _sampler.Channel(
        reader,
        scale=sensor.scale,
        is_counter=sensor.is_counter,
        is_energy=sensor.is_energy,
        counted=counted,
        wraps_at=sensor.wraps_at,
        # Drivers give huge or negative watts to say that they have no value.
        lowest=0.0 if is_power else float("-inf"),
        highest=10 * _sampler.MAX_PLAUSIBLE_WATTS if is_power else float("inf"),
    )


def _reader(probe: contract.Probe, job_pids: Sequence[int]) -> _sampler.Reader:
    match probe:
        case contract.TextNumber():
            return _sampler.TextReader(probe.path, probe.fields)
        case contract.FileBits():
            return _sampler.BitsReader(probe.path, probe.offset, probe.bits)
        case contract.PerfCounter():
            return _sampler.PerfReader(probe.pmu, probe.config, probe.cpu)
        case contract.JobCpuTime():
            return _sampler.JobCpuReader(job_pids)
        case contract.JobMemory():
            return _sampler.JobMemoryReader(job_pids)
