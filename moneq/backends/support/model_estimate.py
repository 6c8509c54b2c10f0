"""An estimate from a fitted model of power, which the sampler evaluates from the job's counters."""

import os
from collections.abc import Iterator

from moneq.accounting.sensor import EXTRAPOLATION, Sensor
from moneq.backends.machine import Machine
from moneq.backends.probes import ModelInput, Modelled, ModelTerm, PowerModel, Probe
from moneq.backends.support import perf_events
from moneq.common import model_file
from moneq.common.errors import Error

# Single samples scatter about the means that were fitted, by this share of an input's highest.
_MARGIN = 0.1
_OUTSIDE = "The share of time for which the model's inputs lay outside those that it was fitted to."


def load(path: str) -> model_file.Model:
    """Returns the model in a file. Raises Error unless a node can evaluate it."""
    model = model_file.load(path)
    if model.target != "power":
        raise Error(f"{path} models {model.target}. Give a model of power.")
    for name in _inputs(model):
        if name == model.frequency:
            is_readable = name.lower() == perf_events.FREQUENCY
        else:
            is_readable = perf_events.canonical(name) is not None
        if not is_readable:
            raise Error(
                f"{path} needs {name!r}, which moneq cannot read. Fit a model to runs, or to a "
                "table whose columns are perf events per second and frequency in Hz, so named."
            )
    return model


def sensors(machine: Machine, path: str) -> Iterator[Sensor]:
    """Yields a model's energy, and the share of time for which it extrapolates."""
    model = load(path)
    energy = Modelled(path, _power_model(machine, model), is_energy=True)
    kind = "node" if model.kind == "total" else model.kind
    limits = _describe(model, path)
    yield Sensor("model-estimate", kind, "J", energy, 1e-6, device="job", limits=limits)
    outside = energy._replace(is_energy=False)
    yield Sensor(EXTRAPOLATION, "other", "1", outside, 1e-9, is_counter=True, limits=_OUTSIDE)


def _power_model(machine: Machine, model: model_file.Model) -> PowerModel:
    def with_range(probe: Probe, name: str) -> ModelInput:
        lowest, highest = model.ranges[name]
        return ModelInput(probe, lowest - _MARGIN * abs(highest), highest + _MARGIN * abs(highest))

    counters, frequency = {}, None
    for name in _inputs(model):
        if name == model.frequency:
            frequency = with_range(perf_events.frequency(machine), name)
        else:
            counters[name] = with_range(perf_events.probe(perf_events.canonical(name) or ""), name)
    terms = []
    for term in model.terms:
        counter = next((i for i, name in enumerate(counters) if name in term.powers), -1)
        exponent = term.powers.get(model.frequency or "", 0)
        terms.append(ModelTerm(term.coefficient, counter, exponent))
    return PowerModel(tuple(counters.values()), frequency, tuple(terms))


def _inputs(model: model_file.Model) -> list[str]:
    return list(dict.fromkeys(name for term in model.terms for name in term.powers))


def _describe(model: model_file.Model, path: str) -> str:
    error = f"{model.error:.1%} on the data that it was fitted to, and more elsewhere"
    if model.held_out_error is not None:
        error = f"{model.held_out_error:.1%} on data that its fit did not see"
    return (
        f"Estimated by {os.path.basename(path)}, a model of {model.kind} power whose mean error "
        f"is {error}."
    )
