"""Starts a node's agent, and talks to it."""

import json
import os
import signal
import socket
import sys
from contextlib import suppress

from moneq import _wire
from moneq._errors import Error, cause
from moneq.client import _core

# A cold shared file system can make Python's own start this slow.
_TIMEOUT_S = 30.0
_SLOWEST_DISK_BYTES_PER_S = 5e6

# -I ignores PYTHONHOME, and -S the start-up hooks of whatever else is installed.
# The standard library stays in front of the rank's path. Imports make little garbage, so the
# agent looks for it less often than Python would.
_BOOT = (
    "-I",
    "-S",
    "-c",
    "import gc, sys; gc.set_threshold(100_000); sys.path += sys.argv[1:]; "
    "import moneq.agent.main as m; m.main()",
)


class AgentLink:
    def __init__(self) -> None:
        self._sent_bytes = 0
        self._death = ""
        try:
            self._channel, theirs = socket.socketpair()
            with theirs:
                # Non-blocking, so that an agent with much to say is not held up.
                log, their_log = os.pipe2(os.O_CLOEXEC | os.O_NONBLOCK)
                self._log = open(log, "rb", buffering=0)  # noqa: SIM115
                try:
                    command = [sys.executable or "python3", *_BOOT, *import_path()]
                    self._pid = _core.spawn(command, theirs.fileno(), their_log)
                finally:
                    os.close(their_log)
        except OSError as error:
            raise Error(f"cannot start the agent with {sys.executable} ({cause(error)})") from None

    @property
    def is_alive(self) -> bool:
        return not self._death

    def ask_bytes(self, kind: bytes, payload: _wire.Bytes | _wire.Json = b"") -> bytearray:
        """Raises Error if the agent fails, has ended or does not answer."""
        if self._death:
            raise Error(self._death)
        self._sent_bytes += len(payload)
        timeout_s = _TIMEOUT_S + self._sent_bytes / _SLOWEST_DISK_BYTES_PER_S
        self._channel.settimeout(timeout_s)
        try:
            _wire.send(self._channel, kind, payload)
            answer, body = _wire.receive(self._channel)
        except TimeoutError:
            with suppress(OSError):
                os.kill(self._pid, signal.SIGKILL)
            self._death = f"the agent did not answer in {timeout_s:.0f} s"
            raise Error(self._death) from None
        except (EOFError, OSError):
            self._death = f"the agent ended early ({self._last_words() or 'it was killed'})"
            raise Error(self._death) from None
        if answer == _wire.FAILURE:
            raise Error(body.decode())
        return body

    def ask(self, kind: bytes, payload: _wire.Bytes | _wire.Json = b"") -> _wire.Json:
        reply: _wire.Json = json.loads(self.ask_bytes(kind, payload))
        return reply

    def dismiss(self) -> None:
        """Has the agent remove its spool, and waits until it has gone."""
        with suppress(Error, OSError):
            self.ask(_wire.DISCARD)
            self._channel.recv(1)
        self.close()

    def close(self) -> None:
        with suppress(OSError):
            self._channel.close()
            self._log.close()

    def _last_words(self) -> str:
        with suppress(OSError):
            log = self._log.read(65536) or b""
            return log.decode(errors="replace").strip().rpartition("\n")[2]
        return ""


def import_path() -> list[str]:
    """The rank's path, less the program's own folder, whose files could shadow a library."""
    home = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    own = {"", os.path.dirname(os.path.realpath(script)) if script else ""}
    with suppress(OSError):
        own.add(os.getcwd())
    entries = [entry for entry in sys.path if isinstance(entry, str)]
    return [*(entry for entry in entries if entry == home or entry not in own), home]
