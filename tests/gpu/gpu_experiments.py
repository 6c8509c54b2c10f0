"""The measurements behind `make test-gpu`. They record, and test_real_nvidia.py judges.

`python gpu_experiments.py EXPERIMENT NAME PARAMETERS` runs one in a process of its own, so that
it has the loader's path that its test chose. It leaves NAME.json in the current folder, with
NAME.csv for raw readings and NAME.h5 for moneq's run. Times are of the monotonic clock.
"""

import csv
import json
import os
import statistics
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pynvml
from cuda_load import CudaDevice

import moneq

_HOST_PID_NAMESPACE = "pid:[4026531836]"  # Linux gives the first one a fixed number.
_FIELD_MEMBERS = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")  # By valueType.
_POLL_S = 0.002


class Experiments:
    """One GPU, loaded through CUDA and read through nvidia-ml-py. An experiment returns JSON."""

    def __init__(self, name):
        self._name, self._rows = name, []
        self._cuda = CudaDevice()
        pynvml.nvmlInit()
        gpu = self._gpu = pynvml.nvmlDeviceGetHandleByPciBusId(self._cuda.bus_id)
        # They give millijoules and milliwatts.
        self._readers = {
            "counter": lambda: pynvml.nvmlDeviceGetTotalEnergyConsumption(gpu),
            "field-186": lambda: self._field(pynvml.NVML_FI_DEV_POWER_INSTANT),
            "field-185": lambda: self._field(pynvml.NVML_FI_DEV_POWER_AVERAGE),
            "power-usage": lambda: pynvml.nvmlDeviceGetPowerUsage(gpu),
        }

    def identify(self):
        self._read("counter")  # The checks are of no use without one.
        pci, has_gpm = pynvml.nvmlDeviceGetPciInfo(self._gpu), False
        with suppress(pynvml.NVMLError):
            has_gpm = bool(pynvml.nvmlGpmQueryDeviceSupport(self._gpu).isSupportedDevice)
        return {
            "model": pynvml.nvmlDeviceGetName(self._gpu),
            "driver": pynvml.nvmlSystemGetDriverVersion(),
            "uuid": pynvml.nvmlDeviceGetUUID(self._gpu),
            "address": f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0",
            "limit_w": pynvml.nvmlDeviceGetEnforcedPowerLimit(self._gpu) / 1000,
            "has_gpm": has_gpm,
            "signals": self._signals(),
        }

    def compare(self, seconds):
        """Reads the counter just inside a run of moneq, around a memory copy."""
        copy = self._cuda.copy_kernel()
        with self._measuring(backends="nvml"):
            before_j = self._read("counter")
            self._cuda.run_for(copy, seconds)
            return {"energy_j": self._read("counter") - before_j}

    def read_rates(self, rates_hz, seconds, warm_up_s):
        """Reads the counter at each rate under one steady load, alone and with field 186."""
        spin, signals, windows = self._cuda.spin_kernel(), self._signals(), []
        power = "field-186" if "field-186" in signals else "power-usage"
        with self._cuda.in_background(lambda: self._cuda.time(spin, 10)):
            time.sleep(warm_up_s)
            before_w = self._mean_w(power, seconds / 15)
            for rate_hz in rates_hz:
                for with_power in (False, True):
                    series = f"{rate_hz} Hz with {power}" if with_power else f"{rate_hz} Hz"
                    read = ["counter", power] if with_power else ["counter"]
                    self._poll(read, 1 / rate_hz, seconds, series)
                    after_w = self._mean_w(power, seconds / 15)
                    windows.append({"series": series, "around_w": (before_w + after_w) / 2})
                    before_w = after_w
        return {"power": power, "windows": windows}

    def square_wave(self, half_period_s, cycles):
        """Polls each signal in turn while the load goes on and off, and returns its edges."""
        spin, busy = self._cuda.spin_kernel(), []

        def cycle():
            time.sleep(half_period_s)
            begun = time.monotonic()
            self._cuda.run_for(spin, half_period_s)
            busy.append((begun, time.monotonic()))

        with self._cuda.in_background(cycle):
            time.sleep(half_period_s)  # Until then, a mean could hold the kernel's calibration.
            for signal in self._signals():
                self._poll([signal], _POLL_S, 2 * half_period_s * cycles, signal)
        return {"busy": busy}

    def phases(self, calls_by_length, rest_s):
        """Tags phases of load with rests between them, and reads the counter at their edges."""
        spin, edge_j = self._cuda.spin_kernel(), {}
        with self._measuring(backends="nvml"):
            for seconds, calls in calls_by_length:
                region = f"{seconds} s"
                edge_j[region] = 0.0
                for _ in range(calls):
                    time.sleep(rest_s)
                    before_j = self._read("counter", f"{region} start")
                    with moneq.tag(region):
                        self._cuda.run_for(spin, seconds)
                    edge_j[region] += self._read("counter", f"{region} end") - before_j
            time.sleep(rest_s)
        return {"edge_j": edge_j}

    def processes(self):
        """Asks the driver which processes use the GPU, while this one does."""
        spin = self._cuda.spin_kernel()
        with self._measuring():
            self._cuda.run_for(spin, 1)
            try:
                listed = [p.pid for p in pynvml.nvmlDeviceGetComputeRunningProcesses(self._gpu)]
            except pynvml.NVMLError as error:
                listed = f"none (NVML's error {error.value})"
        is_contained = os.readlink("/proc/self/ns/pid") != _HOST_PID_NAMESPACE
        return {"pid": os.getpid(), "is_contained": is_contained, "listed": listed}

    def occupy(self):
        """Stays on the GPU, as another job would, until its standard input ends."""
        self._cuda.run_for(self._cuda.spin_kernel(), 0.1)
        Path("occupied").touch()
        sys.stdin.read()
        return {}

    def roofline(self, seconds):
        kernels = {"copy": self._cuda.copy_kernel(), "product": self._cuda.product_kernel()}
        with self._measuring(backends="nvml"):
            for region, launch in kernels.items():
                # The samples at the region's edges then hold no other work.
                self._cuda.run_for(launch, 0.5)
                with moneq.tag(region):
                    self._cuda.run_for(launch, seconds)
                self._cuda.run_for(launch, 0.5)
        return {}

    def overhead(self, seconds, pairs):
        """Times fixed work with and without moneq. The order alternates, so that drift cancels."""
        kernels = {
            "kernel-bound": self._cuda.spin_kernel(),
            "short launches": self._cuda.empty_kernel(),
        }
        programs = {}
        for program, launch in kernels.items():
            launches = 10
            while (took_s := self._cuda.time(launch, launches)) < seconds / 10:
                launches *= 2
            launches = round(launches * seconds / took_s)
            times = {"launches": launches, "bare_s": [], "measured_s": [], "start_and_stop_s": []}
            for pair in range(pairs):
                for is_measured in (True, False) if pair % 2 else (False, True):
                    if is_measured:
                        begun = time.monotonic()
                        with self._measuring():
                            took_s = self._cuda.time(launch, launches)
                        times["measured_s"].append(took_s)
                        times["start_and_stop_s"].append(time.monotonic() - begun - took_s)
                    else:
                        times["bare_s"].append(self._cuda.time(launch, launches))
            programs[program] = times
        return programs

    def save_readings(self):
        if self._rows:
            header = "series", "signal", "time_s", "cost_s", "value"
            with open(f"{self._name}.csv", "w", newline="") as file:
                csv.writer(file).writerows([header, *self._rows])

    @contextmanager
    def _measuring(self, **settings):
        Path(f"{self._name}.h5").unlink(missing_ok=True)  # moneq would keep it under a number.
        moneq.Initialize(output=f"{self._name}.h5", quiet=True, **settings)
        try:
            yield
        finally:
            moneq.Finalize()

    def _field(self, field_id):
        (answer,) = pynvml.nvmlDeviceGetFieldValues(self._gpu, [field_id])
        if answer.nvmlReturn:
            raise pynvml.NVMLError(answer.nvmlReturn)
        return getattr(answer.value, _FIELD_MEMBERS[answer.valueType])

    def _signals(self):
        """Returns the signals that this GPU and driver have."""
        found = []
        for signal, read in self._readers.items():
            with suppress(pynvml.NVMLError):
                read()
                found.append(signal)
        return found

    def _read(self, signal, series=""):
        """Returns joules or watts, and keeps the reading with the middle of its call's time."""
        begun = time.monotonic()
        value = self._readers[signal]() / 1000
        cost_s = time.monotonic() - begun
        self._rows.append((series, signal, begun + cost_s / 2, cost_s, value))
        return value

    def _poll(self, signals, interval_s, seconds, series):
        """Reads at the start, at every tick that it is not too late for, and at the end."""
        begun = time.monotonic()
        while True:
            is_last = time.monotonic() - begun >= seconds
            for signal in signals:
                self._read(signal, series)
            if is_last:
                return
            time.sleep(interval_s - (time.monotonic() - begun) % interval_s)

    def _mean_w(self, signal, seconds):
        first = len(self._rows)
        self._poll([signal], seconds / 10, seconds, "between")
        return statistics.mean(value for *_, value in self._rows[first:])


def main(experiment, name, parameters):
    experiments = Experiments(name)
    try:
        result = getattr(experiments, experiment)(**json.loads(parameters))
    finally:
        experiments.save_readings()
    Path(f"{name}.json").write_text(json.dumps(result, indent=1))


if __name__ == "__main__":
    main(*sys.argv[1:])
