"""Seeds for a randomised test, of which `make test` tries only the first."""

import pytest


def seeds(count, quick=1):
    """Returns a mark that runs a test with each `seed`. All but the first `quick` are slow."""
    slow = [pytest.param(seed, marks=pytest.mark.slow) for seed in range(quick, count)]
    return pytest.mark.parametrize("seed", [*range(quick), *slow])
