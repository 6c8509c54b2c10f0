"""Keeps sums and exact quartiles for groups of samples, such as jobs or regions."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from moneq.analysis.roofline.peaks import Roof
from moneq.analysis.roofline.samples import (
    SUM_COLUMNS,
    Classified,
    RowShares,
    SampleSums,
    ValidSamples,
)
from moneq.store.read.arrays import Floats, Integers

Weights = NDArray[np.float32]

# Of histograms, in FLOP/B. The first and last bins also hold what lies beyond them.
EDGES = 10 ** np.linspace(-4, 5, 73)
_QUARTILES = np.array([0.25, 0.5, 0.75])
_MAX_POINTS = 400


class GroupKey(NamedTuple):
    file: str = ""
    roof: Roof | None = None  # None for samples under several.
    name: str = ""  # Of a job or region.


class Distribution(NamedTuple):
    """The intensities of one group and measure, less the samples with no DRAM activity."""

    shares: Floats  # Of the samples in which the pipe was active, between `EDGES`.
    intensity: Floats  # Of some of them.
    flops: Floats


class _Chunk(NamedTuple):
    """Valid samples in the order of their groups."""

    valid: ValidSamples
    samples: Integers | slice
    groups: Integers
    sizes: Integers
    weight: Weights | None

    def active(self, measure: str) -> tuple[Integers, Integers, Floats]:
        """Returns the indices at which the pipe was active, with their groups and intensities."""
        intensity = self.valid.intensity(measure)[self.samples]
        indices = np.flatnonzero(intensity)
        return indices, np.repeat(self.groups, self.sizes)[indices], intensity[indices]


class GroupStats:
    """Accumulates samples by group. Several of these may share their samples."""

    def __init__(self) -> None:
        self.numbers: dict[GroupKey, int] = {}
        self._totals = np.zeros((0, SUM_COLUMNS))
        self._chunks: list[_Chunk] = []

    def add_all(self, key: GroupKey, batch: Classified, weight: Floats | None) -> None:
        groups, terms = self._numbered([key]), batch.terms
        sums = (terms if weight is None else terms * weight).sum(1)
        self._totals[groups] += [*batch.counts.sum(1), *sums]
        sizes = np.array([batch.is_valid.sum()])
        kept = None if weight is None else weight[batch.is_valid].astype(np.float32)
        self._chunks.append(_Chunk(batch.valid, slice(None), groups, sizes, kept))

    def add_shares(
        self, keys: Sequence[GroupKey], shares: RowShares, batch: Classified, weight: Floats | None
    ) -> None:
        """Adds each sample to the groups that it falls to. `keys` stand for `shares.names`."""
        group = self._numbered(keys)[shares.owner]
        if not len(group):
            return
        order = np.argsort(group, kind="stable")
        group, sample = group[order], shares.sample[order]
        weight = None if weight is None else weight[sample]
        if shares.share is not None:
            weight = shares.share[order] * (1.0 if weight is None else weight)
        starts = np.flatnonzero(np.diff(group, prepend=-1))
        terms = batch.terms.take(sample, 1)
        counts = np.add.reduceat(batch.counts.take(sample, 1), starts, 1, np.int64)
        sums = np.add.reduceat(terms if weight is None else terms * weight, starts, 1)
        self._totals[group[starts]] += np.vstack([counts, sums]).T

        is_valid = batch.is_valid[sample]
        indices = (np.cumsum(batch.is_valid) - 1)[sample[is_valid]]
        indices = indices.astype(np.min_scalar_type(len(batch.is_valid)))
        kept = None if weight is None else weight[is_valid].astype(np.float32)
        self._chunks.append(_Chunk(batch.valid, indices, group[starts], counts[0].copy(), kept))

    def sums(self, first: int, end: int | None = None) -> SampleSums:
        """Returns the sums over the groups from number `first` up to `end`."""
        return SampleSums.from_row(self._totals[first:end].sum(0))

    def quartiles(self, measure: str) -> Floats:
        """Returns each group's quartiles of intensity where the pipe was active, or NaNs."""
        capacity = self._totals[: len(self.numbers), 0].astype(int)  # The valid samples.
        starts = np.cumsum(capacity) - capacity
        ends, values = starts.copy(), np.empty(capacity.sum())
        is_weighted = any(chunk.weight is not None for chunk in self._chunks)
        weights = np.ones(len(values) if is_weighted else 0, np.float32)
        # Straight to each group's own slice, since sorting by group would take thrice the memory.
        for chunk in self._chunks:
            indices, group, intensity = chunk.active(measure)
            firsts = np.flatnonzero(np.diff(group, prepend=-1))
            present, sizes = group[firsts], np.diff(firsts, append=len(group))
            targets = np.repeat(ends[present] - firsts, sizes) + np.arange(len(group))
            values[targets] = intensity
            if chunk.weight is not None:
                weights[targets] = chunk.weight[indices]
            ends[present] += sizes
        result = np.full((len(capacity), len(_QUARTILES)), math.nan)
        for number in np.flatnonzero(ends > starts).tolist():
            own = slice(starts[number], ends[number])
            result[number] = quartiles(values[own], weights[own] if is_weighted else None)
        return result

    def distributions(self, measure: str, groups: list[int]) -> list[Distribution]:
        """Returns a histogram and some points for each of the groups."""
        slots = np.full(len(self.numbers), -1)
        slots[groups] = range(len(groups))
        bins, sums = len(EDGES) - 1, [self.sums(n, n + 1) for n in groups]
        active = [one.active[measure] for one in sums]
        counts = np.array([one.samples * one.active[measure] for one in sums])
        chances = _MAX_POINTS / (counts / [one.valid for one in sums]).clip(1)
        # At random, since every nth sample could fall in step with a program's loop.
        random, heights = np.random.default_rng(0), np.zeros(len(groups) * bins)
        points = [np.empty((3, 0))]
        for chunk in self._chunks:
            if (slots[chunk.groups] < 0).all():
                continue
            indices, group, intensity = chunk.active(measure)
            is_drawn = (slots[group] >= 0) & np.isfinite(intensity)
            indices, intensity = indices[is_drawn], intensity[is_drawn]
            slot = slots[group[is_drawn]]
            steps = np.log(intensity / EDGES[0]) / math.log(EDGES[1] / EDGES[0])
            cells = slot * bins + steps.clip(0, bins - 1).astype(int)
            weight = None if chunk.weight is None else chunk.weight[indices]
            heights += np.bincount(cells, weight, len(heights))
            if len(some := np.flatnonzero(random.random(len(slot)) < chances[slot])):
                flops = chunk.valid.flops(measure)[chunk.samples][indices[some]]
                points.append(np.array([slot[some], intensity[some], flops]))
        owner, *cloud = np.hstack(points)
        return [
            Distribution(row / (active[number] or 1), *(axis[owner == number] for axis in cloud))
            for number, row in enumerate(heights.reshape(-1, bins))
        ]

    def _numbered(self, keys: Sequence[GroupKey]) -> Integers:
        numbers = [self.numbers.setdefault(key, len(self.numbers)) for key in keys]
        if len(self.numbers) > len(self._totals):
            self._totals = np.pad(self._totals, ((0, len(self.numbers)), (0, 0)))
        return np.array(numbers, int)


def quartiles(values: Floats, weights: Weights | None) -> Floats:
    """Returns the quartiles, with the mean for one between two values. It may sort `values`."""
    if weights is None or weights.min() == weights.max():
        values.sort()
        marks = _QUARTILES * len(values)
        return np.asarray((values[np.ceil(marks).astype(int) - 1] + values[marks.astype(int)]) / 2)
    order = np.argsort(values)
    reached = weights[order].astype(float)
    marks = _QUARTILES * np.cumsum(reached, out=reached)[-1]
    low, high = reached.searchsorted(marks), reached.searchsorted(marks, "right")
    return np.asarray((values[order[low]] + values[order[high]]) / 2)
