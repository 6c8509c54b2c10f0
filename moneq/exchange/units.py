"""The units that logs use, and what each is in moneq's own."""

from typing import NamedTuple


class Unit(NamedTuple):
    base: str
    scale: float = 1.0


_PREFIXES = {"": 1.0, "n": 1e-9, "u": 1e-6, "m": 1e-3, "k": 1e3, "M": 1e6}


def _prefixed(symbol: str, base: str, scale: float = 1.0) -> dict[str, Unit]:
    return {prefix + symbol: Unit(base, scale * factor) for prefix, factor in _PREFIXES.items()}


ENERGY_UNITS = _prefixed("W", "W") | _prefixed("J", "J") | _prefixed("Wh", "J", 3600.0)
