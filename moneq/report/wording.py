"""Words and figures that the text, the pages and the figure have in common."""

import math
from collections.abc import Iterable
from datetime import datetime, timezone
from typing import TYPE_CHECKING

from moneq.common.text import printable, some_of

if TYPE_CHECKING:  # `moneq sensors` needs neither numpy nor h5py.
    from moneq.store.read.run import Run

NO_REGIONS = 'No regions. Put `with moneq.tag("name"):` around the parts that matter.'
_SMALL_PREFIXES = ("", "m", "µ", "n")


def clipped(text: str, width: int) -> str:
    """Shortens text in the middle, since long names often differ only at one end."""
    text = printable(text) or '""'
    tail = (width - 1) // 2
    return text if len(text) <= width else f"{text[: width - 1 - tail]}…{text[-tail:]}"


def energy_title(title: str, is_estimated: bool) -> str:
    """Marks the title of an energy or a power that was not measured."""
    return f"{title} (estimated)" if is_estimated else title


def flags(**is_set: object) -> list[str]:
    """Returns the keywords that are true, with spaces for their underscores."""
    return [name.replace("_", " ") for name, value in is_set.items() if value]


def start_time(run: "Run") -> str:
    """Returns the date and time of the run's start, or nothing if it is not known."""
    if math.isnan(run.start_unix_s):
        return ""
    return f"{datetime.fromtimestamp(run.start_unix_s, timezone.utc):%Y-%m-%d %H:%M:%S} UTC"


def sensor_limits(texts_by_name: Iterable[tuple[str, str]]) -> list[str]:
    """Returns each text once, after the sensors that it is about."""
    names: dict[str, dict[str, None]] = {}
    for name, limit in texts_by_name:
        if limit:
            names.setdefault(limit, {})[name] = None
    return [f"{some_of(list(own), quote='')}: {limit}" for limit, own in names.items()]


def small_quantity(value: float, unit: str) -> str:
    """Writes a small quantity to three figures, such as `61 µJ`, and NaN as a dash."""
    if math.isnan(value):
        return "-"
    if unit == "1":
        return f"{value:.1g}"
    if value >= 1e6:
        return f"{value / 1e6:.3g} M{unit}"
    step = 0
    while value < 0.9995 and step < len(_SMALL_PREFIXES) - 1 and unit != "degC":
        value, step = value * 1000, step + 1
    return f"{value:.{3 if value < 999.5 else 6}g} {_SMALL_PREFIXES[step]}{unit}"
