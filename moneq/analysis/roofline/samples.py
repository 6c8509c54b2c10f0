"""Samples of a GPU's activity as a reader gives them, and what each one says under a roof."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from moneq.analysis.roofline.peaks import PEAKS, PIPES, Roof

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
Integers = NDArray[np.integer[Any]]

MEASURES = (*PIPES, "pseudo64")
FIELDS = tuple(f"{name}_active" for name in PEAKS)
COUNTS = ("samples", "dropped", "blank", "mig", "zero_dram", "out_of_range")
SUMS = (
    *("valid", "read", "busiest", "metered_flops", "metered_w"),
    *(f"{sum_}_{name}" for sum_ in ("flops", "active", "bound") for name in MEASURES),
)
_FULL = 1 + 1e-9  # 100 % may be a little over 1 after rounding.


class Shares(NamedTuple):
    """Which samples are whose. One may be in several regions, and in each for a part."""

    names: Sequence[str]
    owner: Integers  # A position in `names`.
    sample: Integers
    share: Floats | None = None


class Batch(NamedTuple):
    """Samples of GPUs of one model."""

    activity: Floats  # A row for each of `FIELDS`, with NaN for a blank.
    is_logged: Flags  # By `FIELDS`. A pipe that is not counts as idle.
    watts: Floats  # NaN if unknown.
    is_mig: Flags
    model: str = ""
    weight: Floats | None = None  # In sampling intervals. None if all weigh the same.
    jobs: Shares | None = None
    regions: Shares | None = None


@dataclass
class Source:
    """A file. `batches` can be gone through once, and may add warnings on the way."""

    path: str
    batches: Iterable[Batch] = ()
    warnings: list[str] = field(default_factory=list)


class Valid(NamedTuple):
    """The samples in which some pipe was active. They are kept, for exact medians."""

    roof: Roof
    activity: Floats

    def flops(self, measure: str) -> Floats:
        return _load(self.activity, self.roof, measure) * self.roof.peak(measure)

    def intensity(self, measure: str) -> Floats:
        """0 where the pipe was idle, and infinite where only the memory was."""
        flops = self.flops(measure)
        with np.errstate(divide="ignore", over="ignore"):
            moved = self.activity[-1] * self.roof.peak("dram")
            np.divide(flops, moved, out=flops, where=flops > 0)
        return flops


class Judged(NamedTuple):
    is_valid: Flags
    counts: Flags  # A row for each of `COUNTS`.
    terms: Floats  # A row for each of `SUMS`.
    valid: Valid


def judge(batch: Batch, roof: Roof) -> Judged:
    activity = np.where(batch.is_logged[:, None], batch.activity, 0.0)
    is_wild = ((activity < 0) | (activity > _FULL)).any(0) & ~batch.is_mig
    is_blank = np.isnan(activity).any(0) | is_wild | (not is_enough(batch.is_logged))
    is_blank &= ~batch.is_mig
    is_read = ~(is_blank | batch.is_mig)
    activity = np.where(is_read, abs(activity), 0.0)  # -0.000 would make an intensity negative.
    is_valid, dram = np.asarray((activity[:-1] > 0).any(0)), activity[-1]

    loads = np.array([_load(activity, roof, measure) for measure in MEASURES])
    flops = loads * [[roof.peak(measure)] for measure in MEASURES]
    is_metered = is_read & (batch.watts > 0)
    terms = [
        *(is_valid, is_read, activity.max(0) * is_valid),
        *(flops[:-1].sum(0) * is_metered, np.where(is_metered, batch.watts, 0.0)),
        # Below the balance, with the peaks cancelled, so that rounding cannot tip a tie.
        *(*flops, *(loads > 0), *((loads > 0) & (loads < dram))),
    ]
    counts = [
        is_valid,
        is_read & ~is_valid,
        is_blank,
        batch.is_mig,
        is_valid & (dram == 0),
        is_wild,
    ]
    valid = Valid(roof, activity.compress(is_valid, axis=1))
    return Judged(is_valid, np.array(counts), np.array(terms, float), valid)


def is_enough(is_logged: Flags) -> bool:
    """The tensor pipe alone, which many tools log by default, would miss most programs' work."""
    return bool(is_logged[-1] and is_logged[: PIPES.index("tensor")].any())


def _load(activity: Floats, roof: Roof, measure: str) -> Floats:
    """The share of the measure's peak."""
    if measure in PIPES:
        return np.asarray(activity[PIPES.index(measure)])
    factors = np.multiply(roof.worths, roof.peaks[:-1]) / roof.peak(measure)
    return np.asarray((factors[:, None] * activity[:-1]).sum(0))
