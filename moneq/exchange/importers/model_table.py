"""Chooses the columns of a table that a fit or a prediction takes."""

import numpy as np

from moneq.analysis.model import dataset
from moneq.analysis.model import names as names
from moneq.analysis.model.dataset import Observations, Request, refusal
from moneq.analysis.model.prediction import Trials
from moneq.common.model_file import INTERCEPT
from moneq.exchange.importers.model_columns import Table


def observations(path: str, request: Request, decimal: str | None = None) -> Observations:
    table = Table(path, decimal)
    is_power = request.target == "power"
    target = table.power(request.power) if is_power else table.duration()
    group = request.group and table.named(request.group)
    named = list(dict.fromkeys(map(table.named, request.counters or ())))
    frequency = request.frequency and table.named(request.frequency)
    for title in filter(None, [*named, frequency]):
        if table.is_electrical(title) or (is_power and title == target):
            raise dataset.not_an_input(title)
        if title == target:
            raise refusal(f'"{title}" is what is fitted. Take it out of --counters.')
    among = table.numeric if request.seeks_frequency else named
    frequency = frequency or table.frequency(among, is_needed=not request.is_linear)
    ranks = None if is_power else table.ranks(among)
    if request.counters is None:
        barred = [names.NO_COUNTER, names.DURATION, *([] if is_power else [names.CLOCKWORK])]
        named = [
            title
            for title in table.numeric
            if title not in (target, group) and not table.is_electrical(title)
            if not any(names.says(title, bar) for bar in barred)
        ]
    dataset.limit_counters(len(set(named) - {frequency, ranks}))
    inputs = list(dict.fromkeys(filter(None, [frequency, ranks, *named])))
    if INTERCEPT in inputs:
        raise refusal(f'the model has an "{INTERCEPT}" of its own. Remove or rename that column.')
    columns, groups = table.read([target, *inputs], group)
    data = Observations(
        request.target,
        "total",
        False,
        columns[target] * table.unit(target).scale,
        {title: columns[title] for title in inputs},
        frequency,
        ranks,
        group,
        groups,
        table.warnings,
        [] if request.counters else [t for t in table.numeric if t not in (target, group, *inputs)],
    )
    return dataset.whole_rows(data, request, table.place)


def trials(path: str, decimal: str | None = None) -> Trials:
    table = Table(path, decimal)
    power, time = table.power(None, has_option=False), table.duration()
    frequency, ranks = table.frequency(table.numeric, True, False), table.ranks(table.numeric)
    if not frequency and not ranks:
        raise table.fault('has no column of frequency or ranks. Title one "frequency" or "ranks".')
    columns, _ = table.read(list(filter(None, [power, time, frequency, ranks])), None)
    quoted = {f'"{title}"': values for title, values in columns.items()}
    is_whole, lost = dataset.usable(quoted, list(quoted), table.place)
    columns = {title: v[is_whole] * table.unit(title).scale for title, v in columns.items()}
    if frequency and table.unit(frequency).base != "Hz":
        columns[frequency] *= names.hertz(float(np.median(columns[frequency])))
    return Trials(
        *(columns.get(frequency or ""), columns.get(ranks or ""), None),
        *(columns[power], columns[time], table.warnings + lost),
    )
