"""Quick signs that a vendor's hardware may be here.

Without one, Initialize does not import that back end or load its library, which would each take
milliseconds. `moneq sensors` and MONEQ_BACKENDS try it regardless.
"""

import os
import re
from collections.abc import Callable

from moneq.backends.machine import Choices, Machine, list_folder, read_text

_SONAMES = {
    "emon": ["libmoneq_emon.so"],
    "mic": ["libmicmgmt.so.0"],
    "nvml": ["libnvidia-ml.so.1"],
    "dcgm": ["libdcgm.so.4", "libdcgm.so.3"],
    "rocm_smi": [f"librocm_smi64.so{version}" for version in (".7", ".6", ".5", ".1", "")],
    "amd_smi": [f"libamd_smi.so{version}" for version in (".26", ".25", ".24", ".23", "")],
    "level_zero": ["libze_loader.so.1"],
}
_OPT_IN = {"dcgm": "gpu_activity", "counters": "counters"}
_FILES = {"mic": "/sys/class/micras", "nvml": "/dev/nvidiactl"}
_AMD = "0x1002", rb"^\w+\t1002"
# A GPU's vendor, and its line in /proc/bus/pci/devices.
_GPUS = {
    "nvml": ("0x10de", rb"^\w+\t10de"),
    "rocm_smi": _AMD,
    "amd_smi": _AMD,
    "level_zero": ("0x8086", rb"\t(i915|xe)$"),
}
_GPUS_OFF_THE_BUS = ("/dev/dxg", "/dev/nvmap")  # WSL and Tegra


def library_names(backend: str) -> list[str]:
    """Sonames for the loader's path, and then their paths in the vendor's usual folder."""
    rocm = os.path.abspath(os.environ.get("ROCM_PATH") or "/opt/rocm") + "/lib"
    folder = {"nvml": "/usr/lib/wsl/lib", "rocm_smi": rocm, "amd_smi": rocm}.get(backend)
    return _SONAMES[backend] + [f"{folder}/{soname}" for soname in _SONAMES[backend] if folder]


def switched_on(settings: Choices) -> list[str]:
    """The back ends that their own settings add, whatever MONEQ_BACKENDS says."""
    return [backend for backend, setting in _OPT_IN.items() if getattr(settings, setting)]


def is_promising(backend: str, machine: Machine, is_loadable: Callable[[str], bool]) -> bool:
    if backend in _OPT_IN:
        return False
    if backend not in _SONAMES:
        return True
    if backend in _FILES and os.path.exists(machine.path(_FILES[backend])):
        return True
    gpus = _GPUS.get(backend)
    if gpus is _AMD and _has_card(machine.path("/sys/class/drm"), _AMD[0]):
        return True
    names = list(filter(is_loadable, library_names(backend)))
    # A cluster installs its libraries on every node. One that the user chose is tried anyway.
    return bool(names) and (not gpus or _is_users_own(names[0]) or _may_have_gpu(*gpus))


def _has_card(drm: str, vendor: str) -> bool:
    return any(read_text(f"{drm}/{card}/device/vendor") == vendor for card in list_folder(drm))


def _is_users_own(name: str) -> bool:
    folders = filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":"))
    is_in_rocm_path = os.path.isabs(name) and "ROCM_PATH" in os.environ
    return is_in_rocm_path or any(os.path.exists(f"{folder}/{name}") for folder in folders)


def _may_have_gpu(vendor: str, pci_pattern: bytes) -> bool:
    """False only if the kernel shows none. Libraries know nothing of MONEQ_SYSROOT."""
    if any(map(os.path.exists, _GPUS_OFF_THE_BUS)) or _has_card("/sys/class/drm", vendor):
        return True
    try:
        with open("/proc/bus/pci/devices", "rb") as file:
            return bool(re.search(pci_pattern, file.read(), re.M))
    except OSError:
        return True
