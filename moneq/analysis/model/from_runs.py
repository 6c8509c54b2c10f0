"""Runs as rows for a model: a short span of one node for power, and a whole run for time."""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from moneq.analysis.compare.coverage import Named, caveats, shared_coverage
from moneq.analysis.model.dataset import (
    Floats,
    Observations,
    Request,
    levels,
    limit_counters,
    not_an_input,
    refusal,
    usable,
    whole_rows,
)
from moneq.analysis.model.names import CLOCKWORK, ELECTRICAL, says
from moneq.analysis.model.prediction import Trials, clock
from moneq.analysis.model.windows import BACKEND, spans
from moneq.common.errors import Error
from moneq.common.model_file import KINDS
from moneq.common.text import plural, printable, some_of
from moneq.store.read.run import Run

GROUPS = ("run", "command", "setting", "frequency", "ranks")
MOST_RUNS = 2000

_FREQUENCY, _RANKS = "frequency", "ranks"
_SPANS, _SPANS_OF_A_RUN = 100_000, 2000
_RECORD = "Record the runs with MONEQ_COUNTERS=1."


def observations(
    given: Sequence[Named],
    request: Request,
    track: Callable[[Sequence[Named]], Iterable[Named]] = lambda runs: runs,
) -> Observations:
    is_power, kind = request.target == "power", request.power or "total"
    if kind not in KINDS:
        raise refusal(f'a run has no power "{kind}". Give --power one of {", ".join(KINDS)}.')
    runs, warnings = _checked(given, "cannot fit", is_power)
    names = _inputs(runs, request, warnings)
    if is_power:
        most = min(_SPANS // len(runs), _SPANS_OF_A_RUN)
        parts = [spans(name, run, kind, names, most) for name, run in track(runs)]
    else:
        parts = [np.array([[run.duration_s, *_totals(run, names)]]) for _, run in runs]
    sources = np.repeat(np.arange(len(runs)), [len(part) for part in parts])
    measured, *columns = np.concatenate(parts).T
    inputs = dict(zip(names, columns, strict=True))
    has_ranks = not is_power and all(run.ranks for _, run in runs)
    if has_ranks and (request.seeks_frequency or _RANKS in (request.counters or ())):
        inputs[_RANKS] = np.array([run.ranks for _, run in runs], float)
    group, groups = _groups(runs, request)
    data = Observations(
        *(request.target, kind, True, measured, inputs),
        _FREQUENCY if _FREQUENCY in inputs else None,
        _RANKS if _RANKS in inputs else None,
        *(group, np.array(groups, object)[sources], warnings),
    )
    return whole_rows(data, request, lambda row: runs[sources[row]][0])


def trials(given: Sequence[Named]) -> Trials:
    runs, warnings = _checked(given, "cannot predict", needs_energy=True)
    if len({run.command for _, run in runs}) > 1:
        warnings.append("the runs have different commands, and are taken to do the same work.")
    rows = [
        (*_totals(run, [_FREQUENCY]), run.ranks, len(run.nodes), run.energy_j, run.duration_s)
        for _, run in runs
    ]
    table = np.array(rows, float)
    known = {_FREQUENCY: table[:, 0], _RANKS: table[:, 1]}
    known = {name: values for name, values in known.items() if (values > 0).any()}
    is_whole, lost = usable(known | {"time": table[:, 4]}, list(known), lambda row: runs[row][0])
    frequency_hz, ranks, nodes, energy_j, time_s = table[is_whole].T
    return Trials(
        frequency_hz if _FREQUENCY in known else None,
        ranks if _RANKS in known else None,
        *(nodes, energy_j / time_s, time_s, warnings + lost),
    )


def _checked(
    given: Sequence[Named], opening: str, needs_energy: bool
) -> tuple[list[Named], list[str]]:
    firsts: dict[str, Named] = {}
    for name, run in given:
        firsts.setdefault(run.run_id, (name, run))
        if needs_energy and (run.estimated or run.nodes["estimated"].any()):
            raise Error(
                f"{opening}: the energy of {printable(name)} is an estimate, which a model would "
                "only repeat. Give runs from nodes where `moneq sensors` finds a power sensor."
            )
        if not run.complete:
            raise Error(f"{opening}: {printable(name)} is incomplete. Repeat it, or leave it out.")
    runs, repeats = list(firsts.values()), len(given) - len(firsts)
    # One that counted twice would be both seen and held out.
    warnings = [f"left out {plural(repeats, 'file')}, as the same run was given before."]
    warnings *= bool(repeats)
    if needs_energy:
        shared_coverage(runs, opening)
        warnings += caveats(runs)
        if missing := runs[0][1].missing:
            warnings.append(f"the runs' totals lack {' and '.join(missing)} power.")
    return runs, warnings


def _recorded(run: Run) -> list[str]:
    return list(dict.fromkeys(run.sensors["name"][run.sensors["backend"] == BACKEND].tolist()))


def _inputs(runs: list[Named], request: Request, warnings: list[str]) -> list[str]:
    """The sensors to read."""
    is_power = request.target == "power"
    recorded = {path: _recorded(run) for path, run in runs}
    named = [*(request.counters or ()), *filter(None, [request.frequency])]
    named = [name for name in dict.fromkeys(named) if is_power or name != _RANKS]
    sensors = runs[0][1].sensors
    electrical = sensors["name"][np.isin(sensors["unit"], ["J", "W", "V", "A"])]
    for name in named:
        if name in electrical or says(name, ELECTRICAL):
            raise not_an_input(name)
    for path, own in recorded.items():
        if is_power and not own:
            raise refusal(f"{path} has no counters. {_RECORD}")
        for name in (name for name in named if name not in own):
            remedy = f"It has {some_of(own, most=12)}." if own else _RECORD
            raise refusal(f'{path} has no counter "{name}". {remedy}')
    if request.frequency not in (None, _FREQUENCY):
        raise refusal(
            f'a run\'s frequency is "{_FREQUENCY}". Drop --frequency, which is for tables.'
        )
    found = list(dict.fromkeys(name for own in recorded.values() for name in own))
    if request.counters is not None:
        found = [_FREQUENCY] if _FREQUENCY in found and request.seeks_frequency else []
    barred = [ELECTRICAL, *([] if is_power else [CLOCKWORK])]
    found = [name for name in found if not any(says(name, bar) for bar in barred)]
    if partial := [name for name in found if any(name not in own for own in recorded.values())]:
        warnings.append(f"left out {some_of(partial, most=8)}: not recorded in every run.")
    names = list(dict.fromkeys([*named, *(name for name in found if name not in partial)]))
    limit_counters(len(set(names) - {_FREQUENCY}))
    if is_power and not names:
        raise refusal("the runs have no counter in common. Record them with one MONEQ_COUNTERS.")
    return names


def _totals(run: Run, names: Sequence[str]) -> list[float]:
    """The events of the whole job, and its mean frequency."""
    sensors = run.sensors[run.node_sensors["sensor"]]
    totals = []
    for name in names:
        own = run.node_sensors[(sensors["backend"] == BACKEND) & (sensors["name"] == name)]
        weights = 1 / len(run.nodes) if name == _FREQUENCY else run.nodes["duration_s"][own["node"]]
        is_everywhere = len(own) == len(run.nodes)
        totals.append(float(np.sum(own["mean"] * weights)) if is_everywhere else math.nan)
    return totals


def _groups(runs: list[Named], request: Request) -> tuple[str | None, list[str]]:
    """What they are, and each run's. By default, the hardest test that leaves enough to fit."""
    means: Floats = np.array([_totals(run, [_FREQUENCY])[0] for _, run in runs])
    means[means > 0] = levels(means[means > 0])
    clocks = [clock(mean) if mean > 0 else "unknown frequency" for mean in means.tolist()]
    ranks = [plural(run.ranks, "rank") for _, run in runs]
    settings = [f"{a} on {b}" for a, b in zip(clocks, ranks, strict=True)]
    columns = [name for name, _ in runs], [run.command for _, run in runs], settings, clocks, ranks
    choices = dict(zip(GROUPS, columns, strict=True))
    if request.group:
        if request.group not in choices:
            raise refusal(
                f'runs have no "{request.group}". Give --group one of {", ".join(GROUPS)}.'
            )
        return request.group, choices[request.group]
    hardest = "command" if request.target == "power" else "setting"
    group = hardest if len(set(choices[hardest])) > 2 else "run"
    return group if len(runs) > 1 else None, choices[group]
