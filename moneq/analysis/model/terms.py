"""The terms that a model may have, and their coefficients."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from moneq.analysis.model.dataset import Observations, levels
from moneq.common.extras import needed_for
from moneq.common.model_file import Term
from moneq.store.read.arrays import Floats, Integers

with needed_for("fitting a model"):
    from scipy.optimize import nnls

Exponents = dict[str, int]  # By input.
Inputs = Mapping[str, Floats]


def power_terms(inputs: Inputs, frequency: str | None, counter: str = "") -> list[Exponents]:
    """Returns the terms of one counter, or else those with none, starting with the intercept."""
    if not counter:
        return _scalings(inputs, frequency, (1, 2, 3))
    # An event costs the square of the voltage, and that rises about as the frequency does.
    return [{counter: 1} | scaling for scaling in _scalings(inputs, frequency, (1, 2))]


def time_terms(
    inputs: Inputs, frequency: str | None, ranks: str | None, counter: str = ""
) -> list[Exponents]:
    """Returns the terms of a model of time, as `power_terms` does those of power."""
    # Work may follow the clock or wait for memory, and be shared by the ranks or not. What grows
    # with the ranks is communication.
    work = {counter: 1} if counter else {}
    by_ranks = _scalings(inputs, ranks, (-1,) if counter else (-1, 1))
    by_clock = _scalings(inputs, frequency, (-1,))
    return [work | shared | clock for shared in by_ranks[:2] for clock in by_clock] + by_ranks[2:]


def _scalings(inputs: Inputs, name: str | None, exponents: Sequence[int]) -> list[Exponents]:
    """Returns powers of an input, but no more of them than it has settings to tell apart."""
    if name is None:
        return [{}]
    settings = len(np.unique(levels(inputs[name])))
    return [{}, *({name: exponent} for exponent in exponents[: settings - 1])]


def _design_matrix(terms: Iterable[Exponents], inputs: Inputs, rows: int) -> Floats:
    """Returns a column for each term."""
    factors = ([inputs[name] ** exponent for name, exponent in term.items()] for term in terms)
    return np.column_stack([math.prod(of_term, start=np.ones(rows)) for of_term in factors])


def evaluated(terms: Sequence[Term], inputs: Inputs, rows: int) -> Floats:
    """Returns the model's value in each row."""
    coefficients = np.array([term.coefficient for term in terms])
    return np.asarray(_design_matrix((term.powers for term in terms), inputs, rows) @ coefficients)


def _relative_columns(columns: Floats, measured: Floats) -> tuple[Floats, Floats]:
    """Returns columns that a perfect model sums to 1 in each row, and what each was divided by."""
    columns = columns / measured[:, None]
    sizes = np.abs(columns).max(axis=0)
    sizes[sizes < 1e-200] = np.inf  # An event that never happened gets no coefficient.
    return columns / sizes, sizes


def _reduced_system(columns: Floats) -> Floats:
    """Appends a column of 1s, and returns a system with the same least squares in few rows."""
    return np.asarray(np.linalg.qr(np.column_stack([columns, np.ones(len(columns))]), "r"))


def solve_non_negative(system: Floats, chosen: Sequence[int]) -> Floats:
    """Returns the weights of the chosen columns that come closest to the system's last."""
    return np.asarray(nnls(system[:, chosen], system[:, -1], maxiter=100 * len(chosen))[0])


def fit_non_negative(terms: list[Exponents], inputs: Inputs, y: Floats) -> list[Term]:
    """Fits with no negative coefficient, so that correlated terms cannot cancel to fit noise."""
    columns, sizes = _relative_columns(_design_matrix(terms, inputs, len(y)), y)
    weights = solve_non_negative(_reduced_system(columns), range(len(terms)))
    weights[weights < 1e-10] = 0  # Rounding.
    return [
        Term(coefficient, powers)
        for coefficient, powers in zip((weights / sizes).tolist(), terms, strict=True)
        if coefficient or not powers
    ]


def cross_validator(
    terms: list[Exponents], data: Observations, folds: Integers
) -> Callable[[list[int]], float]:
    """Returns a function from indices of `terms` to their mean error on held-out folds."""
    columns, _ = _relative_columns(_design_matrix(terms, data.inputs, len(folds)), data.measured)
    splits = [
        (_reduced_system(columns[folds != fold]), np.asfortranarray(columns[folds == fold]))
        for fold in range(folds.max() + 1)
    ]

    def error(tried: list[int]) -> float:
        sums = (unseen[:, tried] @ solve_non_negative(seen, tried) for seen, unseen in splits)
        return sum(float(np.abs(one - 1).sum()) for one in sums) / len(folds)

    return error


def fit_linear(data: Observations) -> list[Term]:
    """Fits an intercept and a slope for each input, by ordinary least squares."""
    columns = np.column_stack(list(data.inputs.values()))
    # Unscaled, a count of 1e9 beside a fraction would pass for a singular system.
    means, sizes = columns.mean(axis=0), np.ptp(columns, axis=0)
    sizes[sizes < 1e-200] = np.inf
    mean = data.measured.mean()
    slopes = np.linalg.lstsq((columns - means) / sizes, data.measured - mean, rcond=None)[0] / sizes
    named = zip(slopes.tolist(), data.inputs, strict=True)
    return [Term(float(mean - slopes @ means), {}), *(Term(s, {name: 1}) for s, name in named)]
