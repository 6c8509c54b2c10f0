"""The activity of a GPU's pipes, from NVML's performance monitor. Hopper and later have one."""

import struct
from collections.abc import Iterator
from ctypes import byref, c_uint, c_void_p

from moneq.accounting.sensor import Sensor
from moneq.backends.machine import Machine
from moneq.backends.probes import Checked, Field, Out, Window
from moneq.backends.support import nvidia_gpus
from moneq.backends.support.library import Library
from moneq.backends.support.nvidia_gpus import Gpu

_VERSION = 1
_HEAD = struct.Struct("IIPP")  # nvmlGpmMetricsGet_t
_SAMPLES_AT = 8
_METRIC = struct.Struct("IidPPP")  # nvmlGpmMetric_t
_RESULT_AT, _VALUE_AT = 4, 8
_ROOM = 1024  # The array has grown from 98 metrics to 477, under one version.
_SHORTEST_WINDOW_NS = 100_000_000


def is_in_use(machine: Machine, library: Library, gpu: Gpu) -> bool:
    support = (c_uint * 2)(_VERSION, 0)
    return (
        machine.settings.gpu_activity is not False
        and library.succeeds("nvmlGpmQueryDeviceSupport", c_void_p(gpu.handle), support)
        and bool(support[1])
    )


def activities(library: Library, gpu: Gpu) -> Iterator[Sensor]:
    first, second = c_void_p(), c_void_p()
    take = library.address("nvmlGpmSampleGet")
    if not take or not all(
        library.succeeds("nvmlGpmSampleAlloc", byref(sample)) for sample in (first, second)
    ):
        return
    pipes = nvidia_gpus.PIPES
    request = _HEAD.pack(_VERSION, len(pipes), 0, 0) + b"".join(
        _METRIC.pack(pipe.gpm_metric, 999, 0, 0, 0, 0) for pipe in pipes
    )
    memory = request.ljust(_HEAD.size + _ROOM * _METRIC.size, b"\0")
    samples = first.value or 0, second.value or 0
    call = library.call("nvmlGpmMetricsGet", Out(), memory=memory)._replace(
        window=Window(take, gpu.handle, samples, _SAMPLES_AT, _SHORTEST_WINDOW_NS)
    )
    for place, pipe in enumerate(pipes):
        start = _HEAD.size + place * _METRIC.size
        value, result = Field(call, "d", start + _VALUE_AT), Field(call, "i", start + _RESULT_AT)
        yield nvidia_gpus.activity(gpu, pipe, Checked(value, result, 0, 0), 0.01)
