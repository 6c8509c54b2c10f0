"""Places GPUs' samples under their roofs: all together, and by file, job and region."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from moneq.analysis.roofline import checks
from moneq.analysis.roofline.group_stats import Picture, Tally
from moneq.analysis.roofline.peaks import PIPES, Choice, Roof, roof_for
from moneq.analysis.roofline.samples import FIELDS, MEASURES, Floats, Source, judge
from moneq.common.errors import Error
from moneq.common.text import printable

MOST_DRAWN = 8


class Key(NamedTuple):
    file: str = ""
    roof: Roof | None = None  # None for samples under several.
    name: str = ""  # Of a job or region.


class Summary(NamedTuple):
    """Of a group of samples. What it cannot tell is NaN."""

    key: Key
    totals: dict[str, float]
    quartiles: dict[str, Floats]  # Of intensity, by measure.
    pictures: dict[str, Picture]  # Empty unless it is drawn.

    def count(self, name: str) -> int:
        return int(self.totals[name])

    def median(self, measure: str) -> float:
        return float(self.quartiles[measure][1])

    def active(self, measure: str) -> float:
        return _ratio(self.totals[f"active_{measure}"], self.totals["valid"])

    def memory_bound(self, measure: str = "pseudo64") -> float:
        return _ratio(self.totals[f"bound_{measure}"], self.totals[f"active_{measure}"])

    def compute_bound(self) -> float:
        active = self.totals["active_pseudo64"]
        return _ratio(active - self.totals["bound_pseudo64"], active)

    def flop_share(self, pipe: str) -> float:
        return _ratio(self.totals[f"flops_{pipe}"], self._flops)

    @property
    def flop_per_s(self) -> float:
        """The mean of one GPU, with its idle time."""
        return _ratio(self._flops, self.totals["read"])

    @property
    def flop_per_j(self) -> float:
        return _ratio(self.totals["metered_flops"], self.totals["metered_w"])

    @property
    def _flops(self) -> float:
        return sum(self.totals[f"flops_{pipe}"] for pipe in PIPES)


class Roofline(NamedTuple):
    """A workload is a file's GPUs of one model. Jobs and regions come with the longest first."""

    total: Summary
    workloads: list[Summary]
    jobs: list[Summary]
    regions: list[Summary]
    warnings: list[str]

    @property
    def roofs(self) -> list[Roof]:
        return list(dict.fromkeys(w.key.roof for w in self.workloads if w.key.roof))


def roofline(sources: Iterable[Source], choice: Choice, is_drawn: bool = False) -> Roofline:
    whole, workloads, jobs, regions = (Tally[Key]() for _ in range(4))
    warnings: dict[str, list[str]] = {}
    for source in sources:
        is_logged, lacking = np.zeros(len(FIELDS), bool), set[str]()
        roofs: dict[str, Roof] = {}
        earlier = len(workloads.numbers)
        for batch in source.batches:
            if batch.model not in roofs:
                roofs[batch.model] = _roof(source.path, batch.model, choice)
            key = Key(source.path, roofs[batch.model])
            judged = judge(batch, roofs[batch.model])
            whole.add_all(Key(), judged, batch.weight)
            workloads.add_all(key, judged, batch.weight)
            for tally, shares in ((jobs, batch.jobs), (regions, batch.regions)):
                if shares:
                    keys = [Key(key.file, key.roof, name) for name in shares.names]
                    tally.add_shares(keys, shares, judged, batch.weight)
            is_logged |= batch.is_logged
            if judged.is_valid.any():
                lacking.update(np.array(FIELDS)[~batch.is_logged].tolist())
        own = list(workloads.totals(earlier))
        sums = {name: sum(totals[name] for totals in own) for name in (own[0] if own else ())}
        checks.check(source.path, is_logged, sums)
        doubts = checks.doubts(sums, lacking, roofs.values())
        warnings[source.path] = [*doubts, *source.warnings]

    files = _summaries(workloads, is_drawn, by_length=False)
    if not any(file.count("samples") for file in files):
        totals = next(whole.totals())
        raise checks.no_work(list(warnings), totals)
    total = files[0] if len(files) == 1 else _summaries(whole, False)[0]
    if len({file.key.roof for file in files}) == 1:
        total = total._replace(key=Key(roof=files[0].key.roof))
    parts = (_summaries(tally, is_drawn) for tally in (jobs, regions))
    return Roofline(total, files, next(parts), next(parts), list(_worded(warnings)))


def _roof(path: str, model: str, choice: Choice) -> Roof:
    try:
        return roof_for(model, choice)
    except Error as error:
        raise Error(printable(f"{path}: {error}")) from None


def _summaries(tally: Tally[Key], is_drawn: bool, by_length: bool = True) -> list[Summary]:
    quartiles = {measure: tally.quartiles(measure) for measure in MEASURES}
    found = [
        Summary(key, totals, {measure: rows[number] for measure, rows in quartiles.items()}, {})
        for number, (key, totals) in enumerate(zip(tally.numbers, tally.totals(), strict=True))
    ]
    if by_length:
        found.sort(key=lambda summary: -summary.totals["valid"])
    drawn = [summary for summary in found if summary.count("samples")][: MOST_DRAWN * is_drawn]
    for measure in MEASURES * bool(drawn):
        pictures = tally.pictures(measure, [tally.numbers[summary.key] for summary in drawn])
        for summary, picture in zip(drawn, pictures, strict=True):
            summary.pictures[measure] = picture
    return found


def _worded(warnings: dict[str, list[str]]) -> Iterator[str]:
    """A warning names its file unless it is true of all."""
    shared = set.intersection(*map(set, warnings.values()))
    texts = (t if t in shared else f"{path}: {t}" for path, own in warnings.items() for t in own)
    return iter(dict.fromkeys(texts))


def _ratio(top: float, bottom: float) -> float:
    return top / bottom if bottom else math.nan
