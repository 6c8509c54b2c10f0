"""Sets power limits so that all change or none does, and puts them back."""

import errno
import socket
import zlib
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import NamedTuple

from moneq.backends.contract import PowerLimit
from moneq.capping.limits import FoundLimit
from moneq.common.errors import Error, cause

# Hardware rounds a limit, to a whole watt at worst.
_ROUNDING_TOLERANCE_W = 1.0
_NOTHING_CHANGED = "Nothing was changed."


class LimitChange(NamedTuple):
    """A new value for a limit, which the hardware may round by `tolerance`."""

    title: str
    limit: PowerLimit
    old: int
    new: int
    tolerance: float = 0.0

    def write(self, value: int) -> None:
        """Writes a value, and raises OSError unless the hardware has taken it."""
        self.limit.write(value)
        if abs(self.limit.read() - value) > self.tolerance:
            raise OSError(errno.EIO, "the hardware kept another value")


def plan(
    found: Sequence[FoundLimit], watts: Mapping[str, float], held: ExitStack, node: str
) -> list[LimitChange]:
    """Returns the changes to `watts` by kind, and keeps those limits from others while `held`."""
    changes: list[LimitChange] = []
    for kind, wanted_w in watts.items():
        own = [one for one in found if one.limit.kind == kind and one.is_ours]
        if not own:
            raise Error(
                f"this job has no {kind} with a power limit. {_NOTHING_CHANGED} Run `moneq cap` "
                "to see what there is."
            )
        for one in own:
            limit = one.limit
            new = round(wanted_w / limit.watts_per_count)
            _check_range(one, new, wanted_w)
            _claim(one, node, held)
            try:
                tolerance = _ROUNDING_TOLERANCE_W / limit.watts_per_count
                changes.append(LimitChange(one.title, limit, limit.read(), new, tolerance))
                if limit.switch and limit.switch.read() == 0:
                    changes.append(LimitChange(one.title, limit.switch, 0, 1))
            except OSError as error:
                raise Error(
                    f"cannot read the limit of {one.title} ({cause(error)}). {_NOTHING_CHANGED} "
                    "Run it as root."
                ) from None
    return changes


def apply(changes: Sequence[LimitChange], begun: list[LimitChange]) -> None:
    """Makes the changes. Adds to `begun` what `restore` must undo, even if this raises."""
    try:
        # Writing the present value finds a lock or a lack of rights before anything changes.
        for change in changes:
            change.limit.write(change.old)
        for change in changes:
            begun.append(change)
            change.write(change.new)
    except OSError as error:
        raise Error(
            f"cannot set the limit of {change.title} ({cause(error)}). It takes root, and the "
            "firmware must not have locked it. The command was not run."
        ) from None


def restore(begun: Sequence[LimitChange]) -> list[str]:
    """Tries to undo every change, and returns a message for each failure."""
    failures = []
    for change in reversed(begun):
        try:
            change.write(change.old)
        except OSError as error:
            with suppress(OSError):
                if change.limit.read() == change.old:
                    continue
            failures.append(
                f"cannot restore the limit of {change.title} ({cause(error)}). Do it by hand: "
                f"{change.limit.shell_command(change.old)}"
            )
    return failures


def _check_range(one: FoundLimit, new: int, wanted_w: float) -> None:
    lowest, highest = one.limit.lowest, one.limit.highest
    if (lowest is not None and new < lowest) or (highest is not None and new > highest):
        least = f"{one.watts(lowest) or 1:g}"
        allowed = f"from {least} to {one.watts(highest):g} W" if highest else f"{least} W or more"
        raise Error(f"{one.title} cannot take {wanted_w:g} W. {_NOTHING_CHANGED} Use {allowed}.")


def _claim(one: FoundLimit, node: str, held: ExitStack) -> None:
    """Locks a limit, which a second `moneq cap` would take for the old one and leave behind.

    The name of a socket is a lock that all users share, and that ends with its process.
    """
    lock = held.enter_context(socket.socket(socket.AF_UNIX))
    try:
        lock.bind(f"\0moneq-cap-{zlib.crc32(node.encode(errors='replace')):x}-{one.limit.device}")
    except OSError:
        raise Error(
            f"another `moneq cap` holds {one.title}. {_NOTHING_CHANGED} Run one for each node, "
            "as in `moneq cap … -- mpiexec …`."
        ) from None
