"""The terms that a model may have, and their coefficients."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from moneq.analysis.model.dataset import Floats, Observations, levels
from moneq.common.extras import needed_for
from moneq.common.model_file import Term

with needed_for("fitting a model"):
    from scipy.optimize import nnls

Powers = dict[str, int]  # Each input's exponent.


def terms_of(data: Observations, counter: str | None = None) -> list[Powers]:
    """Those of one counter, or else those that have none. The intercept is the first of these."""
    own = {counter: 1} if counter else {}
    if data.target == "power":
        # An event costs the square of the voltage, and that rises about as the frequency does.
        return _products(own, _scalings(data, data.frequency, (1, 2) if counter else (1, 2, 3)))
    # Work may follow the clock or wait for memory, and be shared by the ranks or not. What grows
    # with the ranks is communication.
    by_ranks = _scalings(data, data.ranks, (-1,) if counter else (-1, 1))
    terms = _products(own, by_ranks[:2], _scalings(data, data.frequency, (-1,)))
    return terms + by_ranks[2:]


def _scalings(data: Observations, name: str | None, exponents: Sequence[int]) -> list[Powers]:
    """No more of them than the input has settings to tell apart."""
    if name is None:
        return [{}]
    settings = len(np.unique(levels(data.inputs[name])))
    return [{}, *({name: exponent} for exponent in exponents[: settings - 1])]


def _products(first: Powers, *factors: list[Powers]) -> list[Powers]:
    products = [first]
    for choices in factors:
        products = [product | choice for product in products for choice in choices]
    return products


def design(terms: Iterable[Powers], inputs: Mapping[str, Floats], rows: int) -> Floats:
    """A column for each term."""
    columns = []
    for powers in terms:
        columns.append(column := np.ones(rows))
        for name, exponent in powers.items():
            column *= inputs[name] ** exponent
    return np.column_stack(columns)


def evaluated(terms: Sequence[Term], inputs: Mapping[str, Floats], rows: int) -> Floats:
    coefficients = np.array([term.coefficient for term in terms])
    return np.asarray(design((term.powers for term in terms), inputs, rows) @ coefficients)


def relative(columns: Floats, measured: Floats) -> tuple[Floats, Floats]:
    """Columns that a perfect model sums to 1 in each row, and the size that each was divided by."""
    columns = columns / measured[:, None]
    sizes = np.abs(columns).max(axis=0)
    sizes[sizes < 1e-200] = np.inf  # An event that never happened gets no coefficient.
    return columns / sizes, sizes


def reduced(columns: Floats) -> Floats:
    """With a last column for the 1s. It has the same least squares, in far fewer rows."""
    return np.asarray(np.linalg.qr(np.column_stack([columns, np.ones(len(columns))]), "r"))


def weights_of(system: Floats, chosen: Sequence[int]) -> Floats:
    """Of some columns of a reduced system."""
    return np.asarray(nnls(system[:, chosen], system[:, -1], maxiter=100 * len(chosen))[0])


def non_negative(terms: Sequence[Powers], inputs: Mapping[str, Floats], y: Floats) -> list[Term]:
    """With no negative coefficient, correlated terms cannot cancel each other to fit noise."""
    columns, sizes = relative(design(terms, inputs, len(y)), y)
    weights = weights_of(reduced(columns), range(len(terms)))
    weights[weights < 1e-10] = 0  # Rounding.
    return [
        Term(coefficient, powers)
        for coefficient, powers in zip((weights / sizes).tolist(), terms, strict=True)
        if coefficient or not powers
    ]


def least_squares(data: Observations) -> list[Term]:
    columns = np.column_stack(list(data.inputs.values()))
    # Unscaled, a count of 1e9 beside a fraction would pass for a singular system.
    means, sizes = columns.mean(axis=0), np.ptp(columns, axis=0)
    sizes[sizes < 1e-200] = np.inf
    mean = data.measured.mean()
    slopes = np.linalg.lstsq((columns - means) / sizes, data.measured - mean, rcond=None)[0] / sizes
    named = zip(slopes.tolist(), data.inputs, strict=True)
    return [Term(float(mean - slopes @ means), {}), *(Term(s, {name: 1}) for s, name in named)]
