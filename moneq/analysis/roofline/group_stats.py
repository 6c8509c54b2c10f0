"""Sums and exact quartiles for groups of samples, such as jobs or regions."""

import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from moneq.analysis.roofline.samples import COUNTS, SUMS, Floats, Integers, Judged, Shares, Valid

Key = TypeVar("Key", bound=Hashable)
Weights = NDArray[np.float32]

# Of histograms, in FLOP/B. The first and last bins also hold what lies beyond them.
EDGES = 10 ** np.linspace(-4, 5, 73)
_QUARTILES = np.array([0.25, 0.5, 0.75])
_MOST_POINTS = 400


class Picture(NamedTuple):
    """Of one group and measure. Samples with no DRAM activity have no place in it."""

    shares: Floats  # Of the samples in which the pipe was active, between `EDGES`.
    intensity: Floats  # Of some of them.
    flops: Floats


class _Piece(NamedTuple):
    """Valid samples in the order of their groups."""

    valid: Valid
    samples: Integers | slice
    groups: Integers
    sizes: Integers
    weight: Weights | None

    def active(self, measure: str) -> tuple[Integers, Integers, Floats]:
        """The positions at which the pipe was active, with their groups and intensities."""
        intensity = self.valid.intensity(measure)[self.samples]
        places = np.flatnonzero(intensity)
        return places, np.repeat(self.groups, self.sizes)[places], intensity[places]


class Tally(Generic[Key]):
    """Groups are numbered in the order of `numbers`. Several tallies may share their samples."""

    def __init__(self) -> None:
        self.numbers: dict[Key, int] = {}
        self._totals = np.zeros((0, len(COUNTS) + len(SUMS)))
        self._pieces: list[_Piece] = []

    def add_all(self, key: Key, judged: Judged, weight: Floats | None) -> None:
        groups, terms = self._numbered([key]), judged.terms
        sums = (terms if weight is None else terms * weight).sum(1)
        self._totals[groups] += [*judged.counts.sum(1), *sums]
        sizes = np.array([judged.is_valid.sum()])
        kept = None if weight is None else weight[judged.is_valid].astype(np.float32)
        self._pieces.append(_Piece(judged.valid, slice(None), groups, sizes, kept))

    def add_shares(
        self, keys: Sequence[Key], shares: Shares, judged: Judged, weight: Floats | None
    ) -> None:
        """`keys` stand for `shares.names`."""
        group = self._numbered(keys)[shares.owner]
        if not len(group):
            return
        order = np.argsort(group, kind="stable")
        group, sample = group[order], shares.sample[order]
        weight = None if weight is None else weight[sample]
        if shares.share is not None:
            weight = shares.share[order] * (1.0 if weight is None else weight)
        starts = np.flatnonzero(np.diff(group, prepend=-1))
        terms = judged.terms.take(sample, 1)
        counts = np.add.reduceat(judged.counts.take(sample, 1), starts, 1, np.int64)
        sums = np.add.reduceat(terms if weight is None else terms * weight, starts, 1)
        self._totals[group[starts]] += np.vstack([counts, sums]).T

        is_valid = judged.is_valid[sample]
        places = (np.cumsum(judged.is_valid) - 1)[sample[is_valid]]
        places = places.astype(np.min_scalar_type(len(judged.is_valid)))
        kept = None if weight is None else weight[is_valid].astype(np.float32)
        self._pieces.append(_Piece(judged.valid, places, group[starts], counts[0].copy(), kept))

    def totals(self, first: int = 0) -> Iterator[dict[str, float]]:
        """For each group from number `first`, by `COUNTS` and `SUMS`."""
        for row in self._totals[first : len(self.numbers)]:
            yield dict(zip((*COUNTS, *SUMS), row.tolist(), strict=True))

    def quartiles(self, measure: str) -> Floats:
        """A row for each group, of the samples in which the pipe was active. NaN if none."""
        room = self._totals[: len(self.numbers), COUNTS.index("samples")].astype(int)
        starts = np.cumsum(room) - room
        ends, values = starts.copy(), np.empty(room.sum())
        is_weighed = any(piece.weight is not None for piece in self._pieces)
        weights = np.ones(len(values) * is_weighed, np.float32)
        # Straight to each group's own stretch, since sorting by group would take thrice the memory.
        for piece in self._pieces:
            places, group, intensity = piece.active(measure)
            firsts = np.flatnonzero(np.diff(group, prepend=-1))
            present, sizes = group[firsts], np.diff(firsts, append=len(group))
            targets = np.repeat(ends[present] - firsts, sizes) + np.arange(len(group))
            values[targets] = intensity
            if piece.weight is not None:
                weights[targets] = piece.weight[places]
            ends[present] += sizes
        found = np.full((len(room), len(_QUARTILES)), math.nan)
        for number in np.flatnonzero(ends > starts).tolist():
            own = slice(starts[number], ends[number])
            found[number] = quartiles(values[own], weights[own] if is_weighed else None)
        return found

    def pictures(self, measure: str, groups: Sequence[int]) -> list[Picture]:
        slots = np.full(len(self.numbers), -1)
        slots[list(groups)] = range(len(groups))
        bins, totals = len(EDGES) - 1, self._totals[list(groups)]
        columns = dict(zip((*COUNTS, *SUMS), totals.T, strict=True))
        active = columns[f"active_{measure}"]
        chances = _MOST_POINTS / (columns["samples"] * active / columns["valid"]).clip(1)
        # At random, since every nth sample could fall in step with a program's loop.
        chance, heights = np.random.default_rng(0), np.zeros(len(groups) * bins)
        points = [np.empty((3, 0))]
        for piece in self._pieces:
            if (slots[piece.groups] < 0).all():
                continue
            places, group, intensity = piece.active(measure)
            is_drawn = (slots[group] >= 0) & np.isfinite(intensity)
            places, slot, intensity = places[is_drawn], slots[group[is_drawn]], intensity[is_drawn]
            steps = np.log(intensity / EDGES[0]) / math.log(EDGES[1] / EDGES[0])
            cells = slot * bins + steps.clip(0, bins - 1).astype(int)
            weight = None if piece.weight is None else piece.weight[places]
            heights += np.bincount(cells, weight, len(heights))
            if len(some := np.flatnonzero(chance.random(len(slot)) < chances[slot])):
                flops = piece.valid.flops(measure)[piece.samples][places[some]]
                points.append(np.array([slot[some], intensity[some], flops]))
        owner, *cloud = np.hstack(points)
        return [
            Picture(row / (active[number] or 1), *(axis[owner == number] for axis in cloud))
            for number, row in enumerate(heights.reshape(-1, bins))
        ]

    def _numbered(self, keys: Sequence[Key]) -> Integers:
        numbers = [self.numbers.setdefault(key, len(self.numbers)) for key in keys]
        if len(self.numbers) > len(self._totals):
            self._totals = np.pad(self._totals, ((0, len(self.numbers)), (0, 0)))
        return np.array(numbers, int)


def quartiles(values: Floats, weights: Weights | None) -> Floats:
    """One that falls between two values is their mean, as usual. `values` may be reordered."""
    if weights is None or weights.min() == weights.max():
        values.sort()
        marks = _QUARTILES * len(values)
        return np.asarray((values[np.ceil(marks).astype(int) - 1] + values[marks.astype(int)]) / 2)
    order = np.argsort(values)
    reached = weights[order].astype(float)
    marks = _QUARTILES * np.cumsum(reached, out=reached)[-1]
    low, high = reached.searchsorted(marks), reached.searchsorted(marks, "right")
    return np.asarray((values[order[low]] + values[order[high]]) / 2)
