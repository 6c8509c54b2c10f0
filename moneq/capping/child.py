"""Runs one command, and outlives it whatever signal comes."""

import os
import signal
from collections.abc import Mapping, Sequence

# All that would end this process, and that another process might send it.
_ENDING = {
    *(signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT),
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGXCPU),
}


class Child:
    """Make it before any thread starts, since a thread inherits which signals are blocked."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        self._command, self._environment = command, dict(environment)
        self._signals = {number for number in _ENDING if signal.getsignal(number) != signal.SIG_IGN}
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If it is ignored, there is no exit status.
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*self._signals, signal.SIGCHLD})

    def interruption(self) -> int:
        """The exit status for a signal that has come already, or 0."""
        return min((128 + number for number in signal.sigpending() & self._signals), default=0)

    def run(self) -> int:
        """Returns its exit status as a shell would. Raises OSError if it cannot be started."""
        pid = os.posix_spawnp(
            self._command[0],
            list(self._command),
            self._environment,
            setsigmask=self._mask,
            setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),  # Python ignores these two.
        )
        while True:
            news = signal.sigwaitinfo({*self._signals, signal.SIGCHLD})
            if news.si_signo != signal.SIGCHLD:
                # A key reaches the command by itself, and to mpiexec a second Ctrl-C means abort.
                is_key = news.si_code > 0 and news.si_signo in (signal.SIGINT, signal.SIGQUIT)
                if not is_key:
                    os.kill(pid, news.si_signo)
                continue
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                code = os.waitstatus_to_exitcode(status)
                return code if code >= 0 else 128 - code
