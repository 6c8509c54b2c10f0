"""Saves a node's sums beside the output now and then, in case the node itself is lost."""

import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from moneq.settings import Settings
from moneq.store import staging
from moneq.store.run_info import (
    NodeInfo,
)

# Batch systems send these to every process of a job. The program may catch them and still
# finalize, so the agent goes by its ranks alone, and takes them as a warning.
JOB_SIGNALS = (
    *(signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT),
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU),
)

_USUAL_PERIOD_S = 60.0
_MOST_PER_SECOND = 100  # In the whole job, to spare the file system's metadata server.
_FIRST_HASTE_S = 1.0
_CLOSING_TIMEOUT_S = 2.0


def period_s(identity: NodeInfo) -> float:
    usual_s = max(_USUAL_PERIOD_S, identity.job_nodes() / _MOST_PER_SECOND)
    return float(Settings(**identity.run.settings).checkpoint or usual_s)


class Checkpoints:
    """They have their own thread, since a shared file system can block for minutes."""

    def __init__(self, identity: NodeInfo, take: Callable[[bool], bytes]) -> None:
        """`take` gives a bundle, with its timelines or without."""
        self._parts, self._node, self._take = identity.run.staging_folder, identity.number, take
        self._period_s = period_s(identity)
        self._saving = threading.Lock()
        self._is_closed = self._has_tried = False
        threading.Thread(target=self._run, daemon=True).start()

    def close(self) -> bool:
        """Returns whether there may be one."""
        self._is_closed = True
        if self._saving.acquire(timeout=_CLOSING_TIMEOUT_S):
            self._saving.release()
        return self._has_tried

    def _run(self) -> None:
        pause_s, is_warned = self._period_s * _jitter(0.5), False
        due = time.monotonic() + pause_s
        while not self._is_closed:
            if signal.sigtimedwait(JOB_SIGNALS, max(due - time.monotonic(), 0)):
                self._save(False)  # SIGKILL may follow at once, and this much is quick.
                pause_s, is_warned = _FIRST_HASTE_S / 2, True
            begun = time.monotonic()
            self._save(is_warned)
            is_warned = is_warned and 2 * pause_s < self._period_s
            pause_s = 2 * pause_s if is_warned else self._period_s * _jitter(0.75)
            due = max(begun + pause_s, time.monotonic() + pause_s / 2)

    def _save(self, has_timelines: bool) -> None:
        with self._saving, suppress(OSError):  # The next may fare better.
            if self._is_closed:
                return
            self._has_tried = True
            staging.save(self._parts, self._node, staging.CHECKPOINT, self._take(has_timelines))


def _jitter(lowest: float) -> float:
    """Up to 1, so that no more than a period is ever lost."""
    return lowest + (1 - lowest) * int.from_bytes(os.urandom(2), "big") / 2**16
