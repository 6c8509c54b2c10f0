"""How a run's sensors agree. The fields of these classes are the JSON's keys."""

import statistics
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from moneq.analysis.validate.alternative_totals import Total, backends
from moneq.analysis.validate.node_fits import fit_nodes
from moneq.analysis.validate.node_groups import Group, groups_of
from moneq.analysis.validate.pair_curves import Floats
from moneq.analysis.validate.pair_fit import Estimate, Fit
from moneq.analysis.validate.pairing import Pair
from moneq.common.errors import from_nodes
from moneq.store.read.run import Run

_BEARABLE_LOSS = 0.001  # Of the run. With more, two sums are not of the same time.
_COARSE_STEP = 0.02  # Of the run, whose two ends can each be off by a step.


@dataclass
class Extreme:
    node: str
    ratio: float


@dataclass
class Agreement:
    device: str
    sensor: list[str]
    reference: list[str]
    nodes: int
    reference_w: float | None
    ratio: float | None
    lowest: Extreme | None
    highest: Extreme | None
    fitted_nodes: int
    gain: float | None
    gain_margin: float | None
    offset_w: float | None
    offset_margin_w: float | None
    lag_s: float | None
    lag_margin_s: float | None
    load_period_s: float | None


@dataclass
class PossibleTotal:
    name: str
    sources: dict[str, str]
    nodes: int
    energy_j: float
    mean_w: float | None
    ratio: float | None
    lost_s: float


@dataclass
class Validation:
    pairs: list[Agreement]
    totals: list[PossibleTotal]
    warnings: list[str]


def validate(run: Run, track: Callable[[list[int]], Iterable[int]] = iter) -> Validation:
    groups = list(groups_of(run))
    pairs: dict[object, list[tuple[Group, Pair]]] = {}
    totals: dict[object, list[tuple[Group, Total]]] = {}
    for group in groups:
        for pair in group.layout.pairs:
            pairs.setdefault(pair.key, []).append((group, pair))
        for total in group.layout.totals:
            totals.setdefault((total.name, *_sources(total).items()), []).append((group, total))

    fits = fit_nodes(run, {key: [group for group, _ in own] for key, own in pairs.items()}, track)
    return Validation(
        [_agreement(run, own, fits[key]) for key, own in pairs.items()],
        [_possible_total(run, own) for own in totals.values()],
        list(_warnings(run, groups)),
    )


def _warnings(run: Run, groups: list[Group]) -> Iterator[str]:
    warned: dict[str, list[int]] = {}
    for group in groups:
        for text in group.layout.warnings:
            warned.setdefault(text, []).extend(group.nodes.tolist())
    for text, nodes in warned.items():
        yield from_nodes(text, run.nodes["name"][nodes[0]], len(nodes), len(run.nodes))
    paired = [s.number for g in groups for p in g.layout.pairs for s in p.sensor + p.reference]
    step_s = np.nanmax(run.sensors["refresh_s"][paired], initial=0.0)
    if step_s > _COARSE_STEP * run.duration_s:
        yield (
            f"a sensor updates only every {step_s:.3g} s, so over {run.duration_s:.3g} s its ratio "
            "is rough. Record a longer run."
        )


def _agreement(run: Run, own: list[tuple[Group, Pair]], fits: dict[int, Fit]) -> Agreement:
    means = np.full((len(run.nodes), 2), np.nan)
    for group, pair in own:
        lost_s = group.of(pair.sensor + pair.reference, "lost_s").max(axis=1)
        duration_s = run.nodes["duration_s"][group.nodes]
        whole = lost_s < _BEARABLE_LOSS * duration_s
        for column, side in enumerate((pair.sensor, pair.reference)):
            energy_j = group.of(side, "energy_j").sum(axis=1)
            means[group.nodes[whole], column] = energy_j[whole] / duration_s[whole]
    for node, found in fits.items():
        if np.isnan(means[node, 0]):
            means[node] = found.sensor_w, found.reference_w
    known = np.flatnonzero(~np.isnan(means[:, 0]) & (means[:, 1] > 0))
    ratios = means[known, 0] / means[known, 1]

    def extreme(pick: Callable[[Floats], np.intp]) -> Extreme | None:
        if not len(known):
            return None
        return Extreme(run.nodes["name"][known[pick(ratios)]], float(ratios[pick(ratios)]))

    device, sensor, reference = own[0][1].key
    periods_s = [found.load_period_s for found in fits.values() if found.load_period_s]
    return Agreement(
        device,
        list(sensor),
        list(reference),
        len(known),
        float(means[known, 1].mean()) if len(known) else None,
        _ratio(means[known, 0].sum(), means[known, 1].sum()),
        extreme(np.argmin),
        extreme(np.argmax),
        len(fits),
        *_pooled([found.gain for found in fits.values()]),
        *_pooled([found.offset_w for found in fits.values()]),
        *_pooled([found.lag_s for found in fits.values()]),
        statistics.median(periods_s) if periods_s else None,
    )


def _pooled(estimates: list[Estimate | None]) -> tuple[float | None, float | None]:
    """The median of the nodes that can tell, with a margin that reaches them all."""
    known = [estimate for estimate in estimates if estimate]
    if not known:
        return None, None
    median, margin = map(statistics.median, zip(*known, strict=True))
    return median, max(margin, *(abs(estimate.value - median) for estimate in known))


def _sources(total: Total) -> dict[str, str]:
    return {
        kind: own[0].title if kind == "node" else backends(own)
        for kind, own in total.sensors.items()
    }


def _possible_total(run: Run, own: list[tuple[Group, Total]]) -> PossibleTotal:
    nodes = run.nodes[np.concatenate([group.nodes for group, _ in own])]
    energy_j = float(sum(group.of(total.summed, "energy_j").sum() for group, total in own))
    return PossibleTotal(
        own[0][1].name,
        _sources(own[0][1]),
        len(nodes),
        energy_j,
        _ratio(energy_j, nodes["duration_s"].sum()),
        # An estimate is nothing to hold a measurement against.
        None if nodes["estimated"].any() else _ratio(energy_j, nodes["energy_j"].sum()),
        float(max(np.nan_to_num(group.of(total.summed, "lost_s")).max() for group, total in own)),
    )


def _ratio(part: float, whole: float) -> float | None:
    return float(part / whole) if whole > 0 else None
