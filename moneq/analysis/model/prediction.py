"""One job's power, time and energy at settings that were not run. The fields are the JSON's."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from moneq.analysis.model.dataset import ALIKE, Flags, Floats, Observations, Places, levels
from moneq.analysis.model.terms import evaluated, non_negative, terms_of, weights_of
from moneq.common.errors import Error
from moneq.common.text import plural

MOST_SETTINGS = 10_000

_FOLDS = 20
_POOR = 0.1
_FREQUENCY, _RANKS, _NODES = "frequency", "ranks", "nodes"


class Trials(NamedTuple):
    """A row for each run of the job."""

    frequency_hz: Floats | None
    ranks: Floats | None
    nodes: Floats | None
    power_w: Floats  # Of the whole job.
    time_s: Floats
    warnings: list[str]


@dataclass
class Setting:
    frequency_hz: float | None
    ranks: int | None
    nodes: int | None
    power_w: float
    time_s: float
    energy_j: float
    runs: int
    extrapolated: bool

    def __str__(self) -> str:
        frequency = [clock(self.frequency_hz)] if self.frequency_hz else []
        return " on ".join(frequency + ([plural(self.ranks, "rank")] if self.ranks else []))


@dataclass
class Prediction:
    best: Setting
    settings: list[Setting]
    held_out_error: dict[str, float] | None
    warnings: list[str]


def clock(frequency_hz: float) -> str:
    return f"{frequency_hz / 1e6:.0f} MHz"


def predict(trials: Trials, frequencies_hz: Sequence[float], ranks: Sequence[int]) -> Prediction:
    """At every pairing of the frequencies and rank counts that were run or are asked for."""
    ones = np.ones(len(trials.time_s))
    given = {_FREQUENCY: trials.frequency_hz, _RANKS: trials.ranks, _NODES: trials.nodes}
    seen = {name: ones if values is None else values for name, values in given.items()}
    settings = np.column_stack([levels(seen[_FREQUENCY]), seen[_RANKS]])
    run, groups, counts = np.unique(settings, axis=0, return_inverse=True, return_counts=True)
    _check(trials, run, frequencies_hz, ranks)
    grid = _grid(run, frequencies_hz, ranks)
    asked = {_FREQUENCY: grid[:, 0], _RANKS: grid[:, 1], _NODES: _nodes(seen, grid[:, 1])}
    power_w, time_s = _modelled(trials, seen, ones > 0, asked)
    runs = dict(zip(map(tuple, run.tolist()), counts.tolist(), strict=True))
    found = [
        Setting(
            None if trials.frequency_hz is None else frequency,
            None if trials.ranks is None else round(size),
            None if trials.nodes is None else round(asked[_NODES][row]),
            *(float(power_w[row]), float(time_s[row]), float(power_w[row] * time_s[row])),
            runs.get((frequency, size), 0),
            (frequency, size) not in runs and not _is_inside(run, grid[row]),
        )
        for row, (frequency, size) in enumerate(grid.tolist())
    ]
    best = min(found, key=lambda setting: setting.energy_j)
    errors = _held_out(trials, seen, groups.ravel() % _FOLDS) if len(run) > 2 else None
    return Prediction(best, found, errors, [*trials.warnings, *_doubts(best, found, errors, seen)])


def _check(trials: Trials, run: Floats, frequencies: Sequence[float], ranks: Sequence[int]) -> None:
    axes = (
        ("frequency", "frequencies", trials.frequency_hz, run[:, 0], frequencies, ALIKE),
        ("rank count", "rank counts", trials.ranks, run[:, 1], ranks, 0),
    )
    for noun, nouns, known, own, asked, alike in axes:
        if asked and known is None:
            raise Error(
                f"cannot predict: the {noun} of the runs is unknown. Record it with "
                "MONEQ_COUNTERS=1, or give a table that has a column for it."
            )
        if not np.ptp(own) and any(abs(value / own[0] - 1) > alike for value in asked):
            raise Error(
                f"cannot predict: every run has the same {noun}, so its effect is unknown. Add "
                f"runs at other {nouns}."
            )
    if len(run) < 2:
        raise Error(
            "cannot predict: too few settings, as the runs have one frequency and one rank count. "
            "Give runs of the same job at three or more."
        )


def _grid(run: Floats, frequencies_hz: Sequence[float], ranks: Sequence[int]) -> Floats:
    known = np.unique(run[:, 0])
    # 2.4 GHz is what was run, though that may have read as 2.399.
    new = [value for value in frequencies_hz if np.abs(known / value - 1).min() > ALIKE / 10]
    axes = np.union1d(known, new), np.union1d(run[:, 1], ranks)
    if (count := len(axes[0]) * len(axes[1])) > MOST_SETTINGS:
        raise Error(
            f"cannot predict: that makes {count} settings, and the limit is {MOST_SETTINGS}. Ask "
            "for fewer."
        )
    return np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, 2)


def _nodes(seen: dict[str, Floats], ranks: Floats) -> Floats:
    """As in the runs. If those differ, a new size fills its nodes as the fullest run did."""
    if not np.ptp(seen[_NODES]):
        return np.full(len(ranks), seen[_NODES][0])
    known = dict(zip(seen[_RANKS].tolist(), seen[_NODES].tolist(), strict=True))
    filled = np.ceil(ranks / np.ceil(seen[_RANKS] / seen[_NODES]).max())
    return np.array([known.get(*pair) for pair in zip(ranks, filled, strict=True)], float)


def _modelled(
    trials: Trials, seen: dict[str, Floats], rows: Flags, asked: dict[str, Floats]
) -> tuple[Floats, Floats]:
    """Power and time, from these rows alone."""
    data = Observations(
        *("time", "total", False, trials.time_s, seen, _FREQUENCY, _RANKS),
        *(None, np.empty(len(rows), object), []),
    ).where(rows)
    # Each node draws some power, and each rank adds to it.
    payers = [_NODES, _RANKS] if np.ptp(data.inputs[_RANKS]) else [_NODES]
    by_frequency = terms_of(data._replace(target="power"))
    laws = (
        ([{payer: 1} | term for payer in payers for term in by_frequency], trials.power_w),
        (terms_of(data), trials.time_s),
    )
    fits = (non_negative(terms, data.inputs, y[rows]) for terms, y in laws)
    power_w, time_s = (evaluated(terms, asked, len(asked[_RANKS])) for terms in fits)
    return power_w, time_s


def _held_out(trials: Trials, seen: dict[str, Floats], folds: Places) -> dict[str, float]:
    ratios = np.empty((2, len(folds)))
    for fold in np.unique(folds):
        own = folds == fold
        ratios[:, own] = _modelled(trials, seen, ~own, {name: v[own] for name, v in seen.items()})
    ratios /= [trials.power_w, trials.time_s]
    errors = np.abs(np.vstack([ratios, ratios.prod(axis=0)]) - 1).mean(axis=1)
    return dict(zip(("power", "time", "energy"), errors.tolist(), strict=True))


def _is_inside(run: Floats, setting: Floats) -> bool:
    """Between the settings that were run, and not only within the range of each of its parts."""
    corners = np.vstack([np.log(run / setting).T, np.ones(len(run))])
    system = np.column_stack([corners, [0, 0, 1]])
    nearest = corners @ weights_of(system, range(len(run)))
    return bool(np.linalg.norm(nearest - system[:, -1]) < ALIKE / 4)


def _doubts(
    best: Setting, found: list[Setting], errors: dict[str, float] | None, seen: dict[str, Floats]
) -> Iterator[str]:
    if best.extrapolated:
        yield f"{best} is an extrapolation. Run it before you rely on it."
    pairs = np.unique(np.column_stack([seen[_RANKS], seen[_NODES]]), axis=0)
    if len(pairs) > len(np.unique(seen[_RANKS])):
        yield "one rank count was run on different numbers of nodes, which the time model ignores."
    if len(np.unique(levels(seen[_FREQUENCY]))) == 2:
        yield "two frequencies cannot show how power curves. Add runs at a third."
    if errors is None:
        yield "two settings leave nothing to test the models on. Add runs at a third."
        return
    error = errors["energy"]
    if error > _POOR:
        yield f"energy is {error:.0%} off at settings that were held out. Add runs at more."
    rival = min((one for one in found if one is not best), key=lambda one: one.energy_j)
    if rival.energy_j < best.energy_j * (1 + error):
        yield f"{rival} is within the held-out error of the best, and may be as good."
