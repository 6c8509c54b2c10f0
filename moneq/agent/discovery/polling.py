"""Repeats a look at the job on a thread of its own, as often as its cost allows."""

import threading
import time
from collections.abc import Callable
from typing import NamedTuple

_MIN_PAUSE_S = 0.25
_PAUSE_PER_AGE = 0.25


class Budget(NamedTuple):
    """The shares of a core that the looks may take."""

    share: float
    # Programs choose their CPUs and GPUs as they start, so a young run gets more looks.
    early_share: float

    def pause_s(self, age_s: float, cpu_s: float, busy_s: float = 0.0) -> float:
        """Returns the pause after a look that took `cpu_s`, and kept a driver for `busy_s`."""
        usual_s = min(cpu_s / self.share, age_s * _PAUSE_PER_AGE)
        return max(_MIN_PAUSE_S, usual_s, max(cpu_s, busy_s) / self.early_share)


def poll(
    look: Callable[[], tuple[float, float]], budget: Budget, closed: threading.Event, pause_s: float
) -> None:
    """Calls `look` after a first pause, and then within the budget until `closed` is set.

    `look` returns the CPU time that another process took for it, and how long it kept a driver.
    """
    begun, spent_s = time.monotonic(), time.thread_time()
    while not closed.wait(pause_s):
        elsewhere_s, busy_s = look()
        before_s, spent_s = spent_s, time.thread_time()
        pause_s = budget.pause_s(time.monotonic() - begun, spent_s - before_s + elsewhere_s, busy_s)
