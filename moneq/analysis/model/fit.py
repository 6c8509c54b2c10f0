"""Fits a model, and tries the whole procedure on groups of rows that it has not seen."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from moneq.analysis.model.dataset import Floats, Observations, Places, Request, refusal, screened
from moneq.analysis.model.terms import (
    Powers,
    design,
    evaluated,
    least_squares,
    non_negative,
    reduced,
    relative,
    terms_of,
    weights_of,
)
from moneq.common.model_file import Model, Term
from moneq.common.text import plural

_FEWEST_ROWS = {"power": 8, "time": 4}
_OUTER_FOLDS, _INNER_FOLDS, _STRETCHES = 20, 10, 5
_MOST_CHOSEN = 6
_CHOOSING_ROWS = 4000
_WORTHWHILE = 0.02  # A counter must take this share off the error.
_EXACT = 1e-6
_POOR = 0.25


class Fit(NamedTuple):
    model: Model
    rows: int
    offered: list[str]  # The counters that it could choose from.
    passed_over: list[str]
    group: str | None
    group_errors: dict[str, float]  # Each while it was held out.
    warnings: list[str]

    @property
    def counters(self) -> list[str]:
        return [name for name in self.offered if name in self.model.ranges]


def fit(
    data: Observations,
    request: Request,
    track: Callable[[range], Iterable[int]] = lambda folds: folds,
) -> Fit:
    _check_rows(data, request.is_linear)
    data = screened(data, request)
    procedure = least_squares if request.is_linear else _chosen_and_fitted
    terms = procedure(data)
    names, groups = _groups(data)
    folds = groups % _OUTER_FOLDS
    held_out = np.full(len(folds), np.nan)
    # A plain fit to fewer rows than it has terms is arbitrary, and so would its error be.
    fewest = len(terms) if request.is_linear else 2
    if len(folds) - np.bincount(folds).max() >= fewest:
        for fold in track(range(folds.max() + 1)):
            own = folds == fold
            held_out[own] = _errors(procedure(data.where(~own)), data.where(own))
    is_tested = not np.isnan(held_out).any()
    used = {name: data.inputs[name] for term in terms for name in term.powers}
    model = Model(
        data.target,
        data.kind,
        tuple(terms),
        data.frequency if data.frequency in used else None,
        {name: (float(values.min()), float(values.max())) for name, values in used.items()},
        float(_errors(terms, data).mean()),
        float(held_out.mean()) if is_tested else None,
        data.is_from_runs,
    )
    by_group = (np.bincount(groups, held_out) / np.bincount(groups)).tolist()
    return Fit(
        model,
        len(data.measured),
        data.counters,
        list(data.passed_over),
        data.group,
        dict(zip(names, by_group, strict=True)) if is_tested else {},
        [*data.warnings, *_doubts(model, data)],
    )


def _check_rows(data: Observations, is_linear: bool) -> None:
    rows = len(data.measured)
    fewest = len(data.inputs) + 3 if is_linear else _FEWEST_ROWS[data.target]
    if rows < fewest:
        what = f"a plain fit on {plural(len(data.inputs), 'input')}" if is_linear else "the fit"
        remedy = "Give more or longer runs" if data.is_from_runs else "Give more rows"
        raise refusal(
            f"too few rows: {what} needs {fewest}, and has {rows}. "
            f"{remedy}{', or name fewer --counters' * is_linear}. {' '.join(data.warnings)}".strip()
        )


def _errors(terms: list[Term], data: Observations) -> Floats:
    modelled = evaluated(terms, data.inputs, len(data.measured))
    return np.abs(modelled / data.measured - 1)


def _groups(data: Observations) -> tuple[list[str], Places]:
    """Their names, and each row's place among those."""
    if data.group:
        names, places = np.unique(data.groups, return_inverse=True)
        return names.tolist(), places
    places = _stretches(len(data.measured))
    ends = np.cumsum(np.bincount(places)).tolist()
    return [f"rows {a + 1} to {b}" for a, b in zip([0, *ends[:-1]], ends, strict=True)], places


def _stretches(rows: int) -> Places:
    """Neighbouring rows are alike, so a random split would flatter the model."""
    return np.arange(rows) * min(_STRETCHES, rows) // rows


def _chosen_and_fitted(data: Observations) -> list[Term]:
    rows = len(data.measured)
    # At random, since even steps could fall in with a period of the rows.
    some = np.sort(np.random.default_rng(0).permutation(rows)[:_CHOOSING_ROWS])
    return non_negative(_chosen(data.where(some)), data.inputs, data.measured)


def _chosen(data: Observations) -> list[Powers]:
    """Adds the counter that most helps on held-out rows, for as long as one does.

    One that only repeats what is there already does not help, so it stays out.
    """
    terms, rows = terms_of(data), len(data.measured)
    if not data.counters:
        return terms
    chosen, offers = list(range(len(terms))), []
    for counter in data.counters:
        own = terms_of(data, counter)
        offers.append(list(range(len(terms), len(terms) + len(own))))
        terms += own
    columns, _ = relative(design(terms, data.inputs, rows), data.measured)
    names, groups = _groups(data)
    folds = groups % _INNER_FOLDS if len(names) > 2 else _stretches(rows)
    trials = [
        (reduced(columns[folds != fold]), np.asfortranarray(columns[folds == fold]))
        for fold in range(folds.max() + 1)
    ]

    def error(tried: list[int]) -> float:
        sums = (unseen[:, tried] @ weights_of(seen, tried) for seen, unseen in trials)
        return sum(float(np.abs(one - 1).sum()) for one in sums) / rows

    least = error(chosen)
    for _ in range(_MOST_CHOSEN):
        # Rounded, so that the first of two equal counters wins on every machine.
        scores = [
            (round(error(chosen + own), 9), own) for own in offers if len(chosen + own) < rows
        ]
        if not scores or min(scores)[0] > least * (1 - _WORTHWHILE) - _EXACT:
            break
        least, best = min(scores)
        chosen += best
        offers.remove(best)
    return [terms[place] for place in chosen]


def _doubts(model: Model, data: Observations) -> Iterator[str]:
    if data.counters and not set(data.counters) & set(model.ranges) and data.target == "power":
        yield "no counter helped to explain power, so the model does not follow the load."
    if len(model.terms) >= len(data.measured):
        yield "the model has as many terms as rows, so its error on them says nothing."
    if model.held_out_error is None:
        yield "there is no held-out error, as too little is left without a group. Add groups."
    elif model.held_out_error > _POOR:
        yield (
            f"the model is {model.held_out_error:.0%} off on rows that it has not seen. Add other "
            "counters, or more varied rows."
        )
