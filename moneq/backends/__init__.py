"""Back ends find sensors, and say how to read them and what they mean."""

# In order of preference. Each is a module here, with a `Backend` as its BACKEND.
NAMES = (
    *("powercap", "msr", "perf"),
    *("cray_pm", "emon", "mic"),
    *("nvml", "rocm_smi", "amd_smi", "level_zero", "dcgm"),
    "hwmon",
    *("proc", "counters", "estimate"),
)
ALL_BACKENDS = "*"  # As a key of the intervals that a user has set.
