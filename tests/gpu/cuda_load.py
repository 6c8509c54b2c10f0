"""Loads for a GPU, through the CUDA driver alone, so that no toolkit or framework is needed."""

import ctypes
import struct
import threading
import time
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_float, c_int, c_size_t, c_uint, c_uint64, c_void_p
from pathlib import Path

PTX = Path(__file__).with_name("kernels.ptx")
MULTIPROCESSOR_COUNT = 16  # A CUdevice_attribute.

# The parameters as cuda.h declares them. Each function returns a CUresult.
PROTOTYPES = {
    "cuInit": "unsigned",
    "cuGetErrorName": "CUresult, const char **",
    "cuDeviceGet": "CUdevice *, int",
    "cuDeviceGetAttribute": "int *, CUdevice_attribute, CUdevice",
    "cuDeviceGetPCIBusId": "char *, int, CUdevice",
    "cuDevicePrimaryCtxRetain": "CUcontext *, CUdevice",
    "cuCtxSetCurrent": "CUcontext",
    "cuCtxSynchronize": "",
    "cuModuleLoadData": "CUmodule *, const void *",
    "cuModuleGetFunction": "CUfunction *, CUmodule, const char *",
    "cuMemAlloc_v2": "CUdeviceptr *, size_t",
    "cuMemsetD32_v2": "CUdeviceptr, unsigned, size_t",
    "cuMemcpyDtoH_v2": "void *, CUdeviceptr, size_t",
    "cuLaunchKernel": f"CUfunction, {'unsigned, ' * 7}CUstream, void **, void **",
}
# Every other type is a pointer.
NUMBER_TYPES = {
    "int": c_int,
    "unsigned": c_uint,
    "size_t": c_size_t,
    "CUresult": c_int,
    "CUdevice": c_int,
    "CUdevice_attribute": c_int,
    "CUdeviceptr": c_uint64,
}

_THREADS = 256
_SPIN_S = 0.002  # So a load ends within this time of its deadline.
_COPY_BYTES = 2**29  # Several times any GPU's cache.
_MATRIX_ORDER = 2048
_TILE = 64  # A block of the product computes this many rows and columns.


def parameter_types(function):
    """Returns the ctypes type of each of a function's parameters, with its name in C."""
    names = filter(None, PROTOTYPES[function].split(", "))
    return [(name, NUMBER_TYPES.get(name, c_void_p)) for name in names]


class CudaDevice:
    """The first GPU that CUDA shows. Its methods that return a function prepare a kernel."""

    def __init__(self):
        self._driver = ctypes.CDLL("libcuda.so.1")
        for function in PROTOTYPES:
            getattr(self._driver, function).argtypes = [t for _, t in parameter_types(function)]
        device, count, bus_id = c_int(), c_int(), ctypes.create_string_buffer(32)
        self._context, self._module = c_void_p(), c_void_p()
        self._call("cuInit", 0)
        self._call("cuDeviceGet", byref(device), 0)
        self._call("cuDeviceGetAttribute", byref(count), MULTIPROCESSOR_COUNT, device)
        self._call("cuDeviceGetPCIBusId", bus_id, len(bus_id), device)
        self._call("cuDevicePrimaryCtxRetain", byref(self._context), device)
        self._call("cuCtxSetCurrent", self._context)
        self._call("cuModuleLoadData", byref(self._module), PTX.read_bytes())
        self.bus_id, self._multiprocessors = bus_id.value.decode(), count.value

    def empty_kernel(self):
        return self._kernel("nothing", (1, 1), (1, 1))

    def spin_kernel(self):
        """Returns arithmetic that fills every multiprocessor for about 2 ms."""
        iterations = c_uint(10_000)
        grid = 8 * self._multiprocessors, 1
        launch = self._kernel("spin", grid, (_THREADS, 1), self._filled(4, 0.0), iterations)
        self.run_for(launch, 0.2)  # Its clock has to rise first.
        each_s = min(self.time(launch, 5) for _ in range(3)) / 5
        iterations.value = max(round(iterations.value * _SPIN_S / each_s), 1)
        return launch

    def copy_kernel(self):
        source, target = self._filled(_COPY_BYTES, 1.25), self._filled(_COPY_BYTES, 0.0)
        grid = _COPY_BYTES // (16 * _THREADS), 1
        launch = self._kernel("copy", grid, (_THREADS, 1), source, target)
        self._verify(launch, target, _COPY_BYTES, 1.25)
        return launch

    def product_kernel(self):
        """Returns a product of two FP32 matrices."""
        size, blocks = 4 * _MATRIX_ORDER**2, _MATRIX_ORDER // _TILE
        a, b, c = (self._filled(size, value) for value in (1.5, 2.0, 0.0))
        launch = self._kernel("product", (blocks, blocks), (16, 16), a, b, c, c_uint(_MATRIX_ORDER))
        self._verify(launch, c, size, 1.5 * 2.0 * _MATRIX_ORDER)
        return launch

    def time(self, launch, launches):
        """Returns the seconds that this many launches take, until the last has ended."""
        begun = time.monotonic()
        for _ in range(launches):
            launch()
        self._call("cuCtxSynchronize")
        return time.monotonic() - begun

    def run_for(self, launch, seconds):
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            self.time(launch, 1)

    @contextmanager
    def in_background(self, step):
        """Has another thread call `step` over and over, while the block runs."""
        is_over, errors = threading.Event(), []

        def repeat():
            try:
                self._call("cuCtxSetCurrent", self._context)
                while not is_over.is_set():
                    step()
            except OSError as error:
                errors.append(error)

        thread = threading.Thread(target=repeat)
        thread.start()
        try:
            yield
        finally:
            is_over.set()
            thread.join()
        if errors:
            raise errors[0]

    def _call(self, function, *arguments):
        if status := getattr(self._driver, function)(*arguments):
            name = c_char_p()
            self._driver.cuGetErrorName(status, byref(name))
            raise OSError(f"{function} failed with {(name.value or b'code').decode()} ({status})")

    def _filled(self, size, value):
        memory = c_uint64()
        (bits,) = struct.unpack("I", struct.pack("f", value))
        self._call("cuMemAlloc_v2", byref(memory), size)
        self._call("cuMemsetD32_v2", memory, bits, size // 4)
        return memory

    def _kernel(self, name, grid, block, *arguments):
        function = c_void_p()
        self._call("cuModuleGetFunction", byref(function), self._module, name.encode())
        pointers = (c_void_p * len(arguments))(*map(ctypes.addressof, arguments))

        def launch():
            # Naming `arguments` here also keeps alive what `pointers` points to.
            parameters = pointers if arguments else None
            self._call("cuLaunchKernel", function, *grid, 1, *block, 1, 0, None, parameters, None)

        return launch

    def _verify(self, launch, result, size, expected):
        """Runs a kernel once, since one that skips its work would still be a load of some kind."""
        self.time(launch, 1)
        for offset in (0, size // 2 + 4, size - 4):
            found = c_float()
            self._call("cuMemcpyDtoH_v2", byref(found), result.value + offset, 4)
            if found.value != expected:
                raise OSError(f"a kernel left {found.value} at byte {offset}, not {expected}")
