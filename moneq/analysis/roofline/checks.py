"""Words the errors and warnings of a roofline, and the limits of the method."""

from collections.abc import Collection, Iterable, Iterator, Sequence

from moneq.analysis.roofline.peaks import Roof
from moneq.analysis.roofline.samples import FIELDS, SampleSums, is_enough
from moneq.common.errors import Error
from moneq.common.text import printable, some_of
from moneq.store.read.arrays import Flags

HOW_TO_LOG = (
    "Log with `dcgmi dmon -e 155,1004,1005,1006,1007,1008`, or record a run with "
    "MONEQ_GPU_ACTIVITY=1."
)
_NEARLY_IDLE = 0.02


def check_fields(path: str, is_logged: Flags) -> None:
    """Raises `Error` unless the logged fields are enough for a roofline."""
    if is_enough(is_logged):
        return
    lacking = ", ".join(name for name, has in zip(FIELDS, is_logged, strict=True) if not has)
    what = "the DRAM" if is_logged[:3].any() else "the FP pipes"
    raise Error(
        f"{printable(path)} has no activity of {what}, which a roofline needs. It lacks "
        f"{lacking}. {HOW_TO_LOG}"
    )


def check_file(path: str, is_logged: Flags, sums: SampleSums) -> None:
    """Raises `Error` if a file that has been read gives no roofline."""
    name = printable(path)
    if not (sums.samples or sums.dropped or sums.blank or sums.mig):
        raise Error(f"{name} has no samples. Check that its tool ran for more than one interval.")
    if not sums.read and sums.mig:
        raise Error(
            f"{name} has activity only of MIG slices, whose peaks are not their GPU's. Log the "
            "whole GPU too."
        )
    if sums.out_of_range > sums.samples:
        raise Error(
            f"{name} has activities outside 0 to 1 in {_samples(sums.out_of_range)}. If they "
            'are percentages, say so in the header, as in "fp64_active [%]".'
        )
    if not sums.read:
        raise Error(
            f"{name} has a blank activity in each of its {_samples(sums.blank)}. The GPU may "
            "lack these counters, or another profiler may have held them. Try `dcgmi profile -l`."
        )
    check_fields(path, is_logged)


def idle_error(paths: Sequence[str], sums: SampleSums) -> Error:
    return Error(
        f"the GPUs of {printable(some_of(paths, quote=''))} were idle: no FP or tensor pipe was "
        f"active in {_samples(sums.dropped)}. Record while the program computes on the GPU."
    )


def is_nearly_idle(sums: SampleSums) -> bool:
    return sums.busiest < _NEARLY_IDLE * sums.valid


def file_warnings(sums: SampleSums, lacking: Collection[str], roofs: list[Roof]) -> Iterator[str]:
    if not sums.samples:
        yield "the GPUs were idle: no FP or tensor pipe was ever active."
    elif is_nearly_idle(sums):
        busiest = sums.busiest / sums.valid
        yield (
            f"the GPUs were nearly idle: the busiest of the pipes and DRAM averages {busiest:.2%}. "
            "Neither roof limits such work, and rounding in the activities sways its intensity."
        )
    for roof in roofs:
        if roof.is_assumed:
            yield f"the GPU is not named, so it is taken as an {roof.name}. If not, give --gpu."
    if names := [name for name in FIELDS if name in lacking]:
        yield f"there is no {' or '.join(names)}, so that work is not counted."
    if sums.out_of_range:
        yield f"an activity outside 0 to 1 counts as blank, in {_samples(sums.out_of_range)}."
    if sums.zero_dram:
        yield (
            f"DRAM activity is zero in {_samples(sums.zero_dram)}. There the intensity is "
            "infinite, which counts as compute-bound."
        )


def limits(roofs: Iterable[Roof]) -> list[str]:
    """Returns what the method cannot see."""
    precisions = " or ".join(dict.fromkeys(roof.tensor.upper() for roof in roofs))
    return [
        "Operations are estimated as a pipe's activity times its peak. That assumes the boost "
        "clock, full warps and fused multiply-adds, so the true count is usually lower.",
        f"The tensor pipe does not tell its precision. Its work counts as {precisions} here, and "
        "--tensor changes that.",
        "A sample is a mean over its interval, so kernels of different kinds blend into one "
        "intensity. Before Hopper, sampling faster than every 100 ms can give false zeros.",
        "Only DRAM traffic counts. Memory-bound means left of the balance: caches, latency, "
        "integer work or the host may be the real limit.",
        "FLOP/J counts the operations of all pipes, and the GPUs' own energy with their idle time.",
    ]


def _samples(count: float) -> str:
    return f"{count:,.0f} {'sample' if count == 1 else 'samples'}"
