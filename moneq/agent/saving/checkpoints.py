"""Saves a node's sums beside the output now and then, in case the node itself is lost."""

import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from moneq.agent.processes import JOB_SIGNALS
from moneq.settings import Settings
from moneq.store import staging
from moneq.store.run_info import NodeInfo

_USUAL_PERIOD_S = 60.0
_MAX_PER_SECOND = 100  # In the whole job, to spare the file system's metadata server.
_PAUSE_AFTER_SIGNAL_S = 1.0  # It doubles, up to the period.
_CLOSING_TIMEOUT_S = 2.0


def period_s(node_info: NodeInfo) -> float:
    usual_s = max(_USUAL_PERIOD_S, node_info.job_nodes() / _MAX_PER_SECOND)
    return float(Settings(**node_info.run.settings).checkpoint or usual_s)


class Checkpoints:
    """Saves them in a thread of its own, since a shared file system can block for minutes."""

    def __init__(self, node_info: NodeInfo, take: Callable[[bool], bytes]) -> None:
        """Starts the thread. `take` gives a bundle, with its timelines or without."""
        self._folder, self._node, self._take = node_info.run.staging_folder, node_info.number, take
        self._period_s = period_s(node_info)
        self._saving = threading.Lock()
        self._is_closed = self._has_tried = False
        threading.Thread(target=self._run, daemon=True).start()

    def close(self) -> bool:
        """Stops taking checkpoints, and returns whether one may have been saved."""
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
                pause_s, is_warned = _PAUSE_AFTER_SIGNAL_S / 2, True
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
            staging.save(self._folder, self._node, staging.CHECKPOINT, self._take(has_timelines))


def _jitter(lowest: float) -> float:
    """Returns a random factor. It is at most 1, so that no more than a period is ever lost."""
    return lowest + (1 - lowest) * int.from_bytes(os.urandom(2), "big") / 2**16
