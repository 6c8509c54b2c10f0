"""Back ends find sensors, and say how to read them and what they mean.

`BACKENDS` has what must be known of each before it is imported. A new back end is a module of
this package and a row there.
"""

from typing import NamedTuple

ALL_BACKENDS = "*"  # As a key of the intervals that a user has set.


class GpuVendor(NamedTuple):
    """How the kernel shows a vendor's GPUs."""

    pci_id: str
    pci_line: bytes  # A pattern for a GPU's line in /proc/bus/pci/devices.


class Registration(NamedTuple):
    """A back end's class, and the signs of its hardware that detection.py looks for."""

    class_name: str
    sonames: tuple[str, ...] = ()  # Of its vendor's library, in order of preference.
    library_folder: str = ""  # Where that library lies if it is not on the loader's path.
    hardware_file: str = ""  # It exists only where the hardware does.
    gpu_vendor: GpuVendor | None = None
    reads_drm: bool = False  # It can read its vendor's cards in /sys/class/drm with no library.
    opt_in_setting: str = ""  # It is off unless this setting or MONEQ_BACKENDS asks for it.
    has_power_limits: bool = False


def _amd(class_name: str, library: str, versions: tuple[str, ...]) -> Registration:
    sonames = (*(f"{library}.{version}" for version in versions), library)
    vendor = GpuVendor("0x1002", rb"^\w+\t1002")
    return Registration(
        class_name, sonames, "{rocm}/lib", gpu_vendor=vendor, reads_drm=True, has_power_limits=True
    )


# By the module's name, in order of preference.
BACKENDS = {
    "powercap": Registration("Powercap", has_power_limits=True),
    "msr": Registration("Msr"),
    "perf": Registration("Perf"),
    "cray_pm": Registration("CrayPm"),
    "emon": Registration("Emon", ("libmoneq_emon.so",)),
    "mic": Registration("Mic", ("libmicmgmt.so.0",), hardware_file="/sys/class/micras"),
    "nvml": Registration(
        "Nvml",
        ("libnvidia-ml.so.1",),
        library_folder="/usr/lib/wsl/lib",
        hardware_file="/dev/nvidiactl",
        gpu_vendor=GpuVendor("0x10de", rb"^\w+\t10de"),
        has_power_limits=True,
    ),
    "rocm_smi": _amd("RocmSmi", "librocm_smi64.so", ("7", "6", "5", "1")),
    "amd_smi": _amd("AmdSmi", "libamd_smi.so", ("26", "25", "24", "23")),
    "level_zero": Registration(
        "LevelZero", ("libze_loader.so.1",), gpu_vendor=GpuVendor("0x8086", rb"\t(i915|xe)$")
    ),
    "dcgm": Registration("Dcgm", ("libdcgm.so.4", "libdcgm.so.3"), opt_in_setting="gpu_activity"),
    "hwmon": Registration("Hwmon"),
    "proc": Registration("Proc"),
    "counters": Registration("Counters", opt_in_setting="counters"),
    "estimate": Registration("Estimate"),
}
NAMES = tuple(BACKENDS)
