"""Shows on standard error that a long operation is moving."""

import sys
from collections.abc import Iterable
from typing import TypeVar

_Item = TypeVar("_Item")


def track(
    items: Iterable[_Item], doing: str, unit: str, total: int | None = None
) -> Iterable[_Item]:
    """Draws a bar as `items` are taken. A job's log gets a line now and then, or none if quick."""
    from tqdm import tqdm

    is_watched = bool(sys.stderr) and sys.stderr.isatty()
    return tqdm(
        items,
        f"moneq: {doing}",
        total,
        leave=not is_watched,
        unit=f" {unit}",
        delay=0.5 if is_watched else 2.0,
        mininterval=0.1 if is_watched else 2.0,
        disable=not sys.stderr,
    )
