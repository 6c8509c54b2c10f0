"""Evaluates a saved model, by other code than the fit's and the sampler's."""

import math


def model_value(model, inputs):
    return sum(
        term.coefficient * math.prod(inputs[name] ** n for name, n in term.powers.items())
        for term in model.terms
    )
