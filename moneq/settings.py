"""Settings: their names, their valid forms, and which source wins."""

import os
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from moneq.backends import ALL_BACKENDS, NAMES
from moneq.common.diagnostics import Diagnostic, setup_problem
from moneq.common.errors import Error

SHORTEST_INTERVAL_S = 0.001

_NUMBER = r"((?:\d+\.?\d*|\.\d+)(?:e[-+]?\d{1,3})?)\s*"
_SECONDS = {"": 1.0, "s": 1.0, "ms": 1e-3, "us": 1e-6, "min": 60.0, "h": 3600.0}
_BYTES = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}
_SWITCH = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(
    ("0", "false", "no", "off"), False
)
_LONGEST_TEXT = 4096
_HIGHEST_CPU = 8191  # The most that Linux can be built for.


class Settings(NamedTuple):
    """Plain JSON values, since they travel to the agent and into the file."""

    output: str | None = None
    interval: dict[str, float] | None = None  # Seconds, by back end or for ALL_BACKENDS.
    backends: list[str] | None = None
    memory: int = 16 * 2**20
    tag_limit: int = 10_000
    spool: str | None = None
    sysroot: str = "/"
    strict: bool = False
    quiet: bool = False
    estimate_watts: float | None = None
    checkpoint: float | None = None  # Seconds.
    timeline_limit: int = 2 * 2**30
    counters: list[str] | bool | None = None  # True for the usual ones.
    gpu_activity: bool | None = None  # None for where it takes nothing from other profilers.
    model: str | None = None
    agent_cpus: list[int] | None = None


class Resolved(NamedTuple):
    settings: Settings
    problems: list[Diagnostic]  # Bad variables, which were ignored.
    overrides: list[str]  # Keywords that lost to a variable.


def _text(value: object) -> str:
    text = str(value).strip().lower()
    if isinstance(value, bytes) or len(text) > _LONGEST_TEXT:
        raise ValueError
    return text


def _quantity(value: object, unit_pattern: str) -> tuple[float, str]:
    match = re.fullmatch(f"{_NUMBER}{unit_pattern}", _text(value), re.ASCII)
    if not match:
        raise ValueError
    return float(match[1]), match[2] or ""


def _within(number: float, lowest: float, highest: float) -> float:
    if not lowest <= number <= highest:
        raise ValueError
    return number


def _items(value: object) -> list[str]:
    if isinstance(value, Mapping):
        value = [f"{key}={item}" for key, item in value.items()]
    if isinstance(value, list | tuple | set | frozenset):
        value = ",".join(map(str, value))
    items = [item.strip() for item in _text(value).split(",") if item.strip()]
    if not items:
        raise ValueError
    return items


def _known_backends(named: Collection[str] = ()) -> tuple[str, ...]:
    """Looks for plug-ins only if it must."""
    if named and set(named) <= {*NAMES, ALL_BACKENDS}:
        return NAMES
    from moneq.backends.entry_points import installed

    return (*NAMES, *installed())


def _time(value: object, shortest_s: float) -> float:
    number, unit = _quantity(value, "(s|ms|us|min|h)?")
    return _within(round(number * _SECONDS[unit], 9), shortest_s, 86400)


def _interval(value: object) -> dict[str, float]:
    intervals = {}
    for item in _items(value):
        name, equals, duration = item.rpartition("=")
        name = name.strip() if equals else ALL_BACKENDS
        if name in intervals or name not in (*_known_backends([name]), ALL_BACKENDS):
            raise ValueError
        intervals[name] = _time(duration, SHORTEST_INTERVAL_S)
    return intervals


def _backends(value: object) -> list[str]:
    names = set(_items(value))
    known = _known_backends(names)
    if not names <= set(known):
        raise ValueError
    return [name for name in known if name in names]


def _size(value: object, most: int) -> int:
    number, unit = _quantity(value, "(?:([kmgt])i?)?b?")
    return int(_within(number * _BYTES[unit], 2**10, most))


def _tag_limit(value: object) -> int:
    text = _text(value)
    if not re.fullmatch(r"\d{1,9}|\d{1,3}([,_]\d{3}){1,2}", text, re.ASCII):
        raise ValueError
    return int(_within(int(re.sub("[,_]", "", text)), 0, 1_000_000))


def _cpus(value: object) -> list[int]:
    cpus: set[int] = set()
    for item in _items(list(value[:_LONGEST_TEXT]) if isinstance(value, range) else value):
        match = re.fullmatch(r"(\d{1,4})(?:\s*-\s*(\d{1,4}))?", item, re.ASCII)
        if not match:
            raise ValueError
        first, last = int(match[1]), int(match[2] or match[1])
        cpus.update(range(first, int(_within(last, first, _HIGHEST_CPU)) + 1))
    return sorted(cpus)


def _watts(value: object) -> float:
    return _within(_quantity(value, "(w)?")[0], 0.001, 1000)


def _switch(value: object) -> bool:
    if _text(value) not in _SWITCH:
        raise ValueError
    return _SWITCH[_text(value)]


def _path(value: object) -> str:
    if not isinstance(value, str | bytes | os.PathLike):
        raise ValueError
    path = os.fsdecode(value)
    if not path or "\0" in path or len(os.fsencode(path)) > _LONGEST_TEXT:
        raise ValueError
    # A closing slash says that a folder is meant, and abspath would drop it.
    return os.path.abspath(os.path.expanduser(path)).rstrip("/") + "/" * path.endswith("/") or "/"


def _folder(value: object) -> str:
    if not os.path.isdir(_path(value)):
        raise ValueError
    return _path(value)


def _counters(value: object) -> list[str] | bool:
    from moneq.backends.support import perf_events

    if _text(value) in _SWITCH:
        return _switch(value)
    names = {item: perf_events.canonical(item) for item in _items(value)}
    for item, name in names.items():
        if not name:
            raise Error(f"{item[:40]!r} is no event that moneq knows. Use {_COUNTER_FORMS}.")
    if len(names) > perf_events.MOST_EVENTS:
        raise ValueError
    return list(dict.fromkeys(filter(None, names.values())))


def _model(value: object) -> str:
    from moneq.backends.support import model_estimate

    path = _path(value)
    model_estimate.load(path)
    return path


_COUNTER_FORMS = "1, or up to 16 perf events, such as cycles,instructions,LLC-load-misses,r01c2"
_SWITCH_FORMS = "1 or 0 (or true, false, yes, no, on, off)"
_PARSERS: dict[str, tuple[Callable[[object], Any], str]] = {
    "output": (_path, "the path of a file, such as run.h5"),
    "interval": (
        _interval,
        "a time from 1ms to 24 hours, such as 10ms or 0.5 (seconds), or one for each back "
        "end, such as powercap=1ms,proc=100ms",
    ),
    "backends": (_backends, "a comma list of {backends}"),
    "memory": (lambda value: _size(value, 2**32), "a size from 1K to 4G, such as 256K or 16M"),
    "tag_limit": (_tag_limit, "a whole number from 0 to 1000000"),
    "spool": (_path, "the path of a node-local folder"),
    "sysroot": (_folder, "an existing folder that holds sys, dev and proc"),
    "strict": (_switch, _SWITCH_FORMS),
    "quiet": (_switch, _SWITCH_FORMS),
    "estimate_watts": (_watts, "watts per hardware thread from 0.001 to 1000, such as 3.5"),
    "checkpoint": (lambda value: _time(value, 0.1), "a time from 100ms to 24 hours, such as 5min"),
    "timeline_limit": (lambda value: _size(value, 2**50), "a size from 1K to 1024T, such as 2G"),
    "counters": (_counters, _COUNTER_FORMS),
    "gpu_activity": (_switch, _SWITCH_FORMS),
    "model": (_model, "the file that `moneq model fit -o` wrote"),
    "agent_cpus": (_cpus, "CPU numbers and ranges, such as 63 or 62-63,126-127"),
}


def parse(name: str, value: object, label: str) -> Any:
    parser, forms = _PARSERS[name]
    try:
        return parser(value)
    except Error as error:
        raise ValueError(f"{label}={_shown(value)} is not valid: {error}") from None
    except (ValueError, OverflowError, OSError):
        if "{backends}" in forms:
            forms = forms.format(backends=", ".join(_known_backends()))
        raise ValueError(f"{label}={_shown(value)} is not valid. Use {forms}.") from None


def _shown(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 200 else f"{text[:200]}..."


def parse_keywords(keywords: Mapping[str, object]) -> dict[str, Any]:
    """Raises TypeError for an unknown name, and ValueError for a bad value."""
    for name in keywords:
        if name not in _PARSERS:
            raise TypeError(f"{name!r} is not a setting. Use one of {', '.join(_PARSERS)}.")
    return {name: parse(name, value, name) for name, value in keywords.items() if value is not None}


def resolve(keywords: Mapping[str, Any], environment: Mapping[str, str]) -> Resolved:
    """Lays the variables over parsed keywords, so that a job script has the last word."""
    values, overrides = dict(keywords), []
    variables = {f"MONEQ_{name.upper()}": name for name in _PARSERS}
    problems = _misspellings(environment, list(variables))
    for variable, name in variables.items():
        text = environment.get(variable, "").strip()
        if not text:
            continue
        try:
            value = parse(name, text, variable)
        except ValueError as error:
            fallback = "keyword" if name in keywords else "default"
            problems.append(setup_problem(str(error), f"the {fallback} is used"))
            continue
        if name in keywords and keywords[name] != value:
            overrides.append(f"{variable}={text!r} overrides the keyword {name}.")
        values[name] = value
    if "output" not in values and (prefix := environment.get("MonEQ_PREFIX", "").strip()):
        try:  # The original MonEQ's name for the output's folder.
            values["output"] = parse("output", f"{prefix}/", "MonEQ_PREFIX")
        except ValueError as error:
            problems.append(setup_problem(str(error), "the default is used"))
    return Resolved(Settings(**values), problems, overrides)


def _misspellings(environment: Mapping[str, str], known: list[str]) -> list[Diagnostic]:
    problems = []
    for variable in environment:
        if variable.upper().startswith("MONEQ_") and variable not in known:
            from difflib import get_close_matches

            for meant in get_close_matches(variable.upper(), known, 1, 0.9):
                text = f"{variable} is not a setting, and is ignored. Use {meant}."
                problems.append(setup_problem(text))
    return problems
