"""Runs one command, passes signals on to it, and outlives it whatever signal comes."""

import errno
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from moneq.common.errors import Error, cause

CANNOT_RUN, NOT_FOUND = 126, 127

# All that would end this process, and that another process might send it.
_ENDING = {
    *(signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT),
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGXCPU),
    *(signal.SIGABRT, signal.SIGPWR, signal.SIGVTALRM, signal.SIGPROF, signal.SIGIO),
    *range(signal.SIGRTMIN, signal.SIGRTMAX + 1),
}
_HARMLESS = {signal.SIGURG, signal.SIGWINCH, signal.SIGCONT}
# Slurm signals a job's processes one after another.
_SWEEP_S = 0.05


class CannotRun(Error):
    def __init__(self, program: str, reason: str, status: int) -> None:
        super().__init__(f"cannot run {program!r}: {reason}.")
        self.status = status


class Child:
    """Make it before any thread starts, since a thread inherits which signals are blocked."""

    def __init__(self, command: Sequence[str]) -> None:
        program = command[0]
        if not shutil.which(program):
            if os.sep in program and os.path.exists(program):
                raise CannotRun(program, "it is no program. Check its permissions", CANNOT_RUN)
            remedy = f"Write ./{program}" if os.path.isfile(program) else "Check its name and PATH"
            raise CannotRun(program, f"it was not found. {remedy}", NOT_FOUND)
        self._command = list(command)
        self._ending = {number for number in _ENDING if signal.getsignal(number) != signal.SIG_IGN}
        # If it is ignored, there is no exit status.
        self._on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self._awaited = {*_ENDING, *_HARMLESS, signal.SIGCHLD}
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, self._awaited)

    def interruption(self) -> int:
        """Minus the number of a signal that has come already, or 0."""
        return -min(signal.sigpending() & self._ending, default=0)

    def run(self) -> int:
        """`start` and `wait`, for a command that gets nothing added."""
        self.start({})
        return self.wait()

    def start(
        self, variables: Mapping[str, str], before_exec: Callable[[], object] = lambda: None
    ) -> None:
        def prepare() -> None:
            before_exec()
            signal.signal(signal.SIGCHLD, self._on_child)
            signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)

        environment = _first_environment() | {
            os.fsencode(name): os.fsencode(value) for name, value in variables.items()
        }

        def launch(*words: str) -> subprocess.Popen[bytes]:
            return subprocess.Popen(words, env=environment, close_fds=False, preexec_fn=prepare)

        program, *arguments = self._command
        self._witness = _Witness()
        try:
            try:
                self._process = launch(*self._command)
            except OSError as error:
                if error.errno != errno.ENOEXEC:
                    raise
                # A script with no #! line, which a shell would run too.
                self._process = launch("/bin/sh", shutil.which(program) or program, *arguments)
        except OSError as error:
            self._witness.dismiss()
            status = NOT_FOUND if error.errno == errno.ENOENT else CANNOT_RUN
            raise CannotRun(program, cause(error), status) from None

    def wait(self) -> int:
        """Its exit status, or minus the signal that killed it."""
        process = self._process
        while process.poll() is None:
            news = signal.sigwaitinfo(self._awaited)
            if news.si_signo == signal.SIGCHLD:
                continue
            # To mpiexec a second Ctrl-C means abort, and a second SIGUSR1 is a second checkpoint.
            is_key = news.si_code > 0 and news.si_signo in (signal.SIGINT, signal.SIGQUIT)
            is_sweep = self._witness.has_had(news.si_signo) or is_key
            with suppress(OSError):
                if not is_sweep or os.getpgid(process.pid) != os.getpgrp():
                    os.kill(process.pid, news.si_signo)
        self._witness.dismiss()
        return process.returncode


class _Witness:
    """An idle process with our signals blocked. One that reaches it has reached the command too.

    Nothing else tells a signal to this process from one to its whole group or job.
    """

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._summon()

    def has_had(self, number: int) -> bool:
        if not self._is_pending(number):
            time.sleep(_SWEEP_S)
        if not self._is_pending(number):
            return False
        self._seen = self._pending() & ~(1 << number - 1)
        self.dismiss()  # It cannot forget a signal, so another takes its place.
        self._summon(self._seen)
        return True

    def dismiss(self) -> None:
        if self._process:
            self._process.kill()
            self._process.communicate()
            self._process = None

    def _summon(self, seen: int = 0) -> None:
        self._seen = seen
        with suppress(OSError):
            nowhere = subprocess.DEVNULL
            self._process = subprocess.Popen(
                ["cat"], stdin=subprocess.PIPE, stdout=nowhere, stderr=nowhere, env={}
            )

    def _is_pending(self, number: int) -> bool:
        return bool(self._pending() >> number - 1 & 1)

    def _pending(self) -> int:
        pid = self._process.pid if self._process else 0
        with suppress(OSError, IndexError), open(f"/proc/{pid}/status", "rb") as status:
            return self._seen | int(status.read().partition(b"ShdPnd:")[2].split()[0], 16)
        return self._seen


def _first_environment() -> dict[bytes, bytes]:
    """As this process was given it. In the C locale Python adds LC_CTYPE to its own."""
    try:
        with open("/proc/self/environ", "rb") as file:
            return dict(
                entry.split(b"=", 1) for entry in file.read().split(b"\0") if b"=" in entry[1:]
            )
    except OSError:
        return dict(os.environb)


def shell_status(outcome: int) -> int:
    return outcome if outcome >= 0 else 128 - outcome
