"""The agent's side of a deputy. Whatever becomes of that process, nothing here waits for long."""

import json
import math
import os
import select
import signal
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from moneq import _sampler
from moneq.accounting.sensor import Sensor
from moneq.agent.discovery import sensor_json, trial
from moneq.agent.discovery.trial import Finding, Obstacle, Source
from moneq.agent.sampling import worker_main
from moneq.agent.sampling.streams import EDGE_TIMEOUT_S, Shape
from moneq.backends.contract import Allotment, Backend, Unavailable
from moneq.common import protocol
from moneq.common.errors import Error, cause
from moneq.common.protocol import Json
from moneq.settings import Settings

# Starts the process on a channel and a lifeline. Gives its id if it is our child, or else 0.
Starter = Callable[[Backend, int, int], int]

_REMEDY = "Check the driver's messages with dmesg, or leave it out of MONEQ_BACKENDS."
_TRIAL_TIMEOUT_S = 6.0
_DEATH_TIMEOUT_S = 0.25
_ANSWER_TIMEOUT_S = EDGE_TIMEOUT_S + 1


class Deputy:
    def __init__(self, backend: Backend, start: Starter = worker_main.fork) -> None:
        self.backend = backend
        self.fate = ""  # What became of it, if it was lost.
        self.cpu_s = 0.0
        self._stream_count = 0
        self._numbers: dict[str, int] = {}
        self._channel, theirs = socket.socketpair()
        their_end, our_end = os.pipe()
        self._lifeline = open(our_end, "wb")  # noqa: SIM115
        with theirs, open(their_end, "rb"):
            self._pid = start(backend, theirs.fileno(), their_end)

    def explore(
        self,
        settings: Settings,
        environments: Sequence[Mapping[str, str]],
        timeout_s: float,
        only_allot: bool = False,
    ) -> Finding:
        backend = self.backend
        try:
            request = {"settings": settings, "environments": environments}
            found = self._ask(worker_main.DISCOVER, request, timeout_s)
            if "unavailable" in found:
                reason, remedy, is_fault = found["unavailable"]
                raise Unavailable(reason, remedy, is_fault=is_fault)
            tried: Json = {"sources": [], "obstacles": []}
            if not only_allot:
                tried = self._ask(worker_main.TRY, {}, _TRIAL_TIMEOUT_S)
        except Unavailable as error:
            return trial.failed(backend, error)
        except Error as error:
            return trial.failed(backend, Unavailable(str(error), _REMEDY, is_fault=True))
        sources = [
            Source(backend, sensor_json.from_json(sensor), _sampler.Reader(), value, deputy=self)
            for sensor, value in tried["sources"]
        ]
        self._numbers = {source.sensor.name: number for number, source in enumerate(sources)}
        obstacles = [
            Obstacle(**own | {"sensor": own["sensor"] and sensor_json.from_json(own["sensor"])})
            for own in tried["obstacles"]
        ]
        allotments = [
            {device: Allotment(tuple(usable), *rest) for device, (usable, *rest) in own.items()}
            for own in found["allotments"]
        ]
        return Finding(backend, sources, obstacles, allotments)

    def timed_read(self, sensor: Sensor) -> tuple[float, float]:
        with suppress(Error):
            request = {"source": self._numbers[sensor.name]}
            value, seconds = self._ask(worker_main.READ, request, _ANSWER_TIMEOUT_S)["reading"]
            return value, seconds
        return math.nan, math.nan

    def attach(
        self, clocks: tuple[str, int, int], streams: Sequence[tuple[Shape, Sequence[Source]]]
    ) -> None:
        self._stream_count = len(streams)
        numbered = [
            (shape, [self._numbers[source.sensor.name] for source in sources])
            for shape, sources in streams
        ]
        with suppress(Error):
            request = {"clocks": clocks, "streams": numbered}
            self._ask(worker_main.ATTACH, request, _ANSWER_TIMEOUT_S)

    def start(self, now_ns: int) -> None:
        self._send(protocol.START, {"now_ns": now_ns})

    def stop(self, now_ns: int) -> None:
        self._send(protocol.STOP, {"now_ns": now_ns})

    def await_start(self) -> list[int]:
        return self._await_edge()

    def await_stop(self) -> list[int]:
        late = self._await_edge()
        self.dismiss()
        return late

    def has_died(self) -> bool:
        """Between requests it says nothing, so anything to read is its end."""
        if not self._lifeline.closed and _is_readable(self._channel):
            self._lose(self._crash())
        return bool(self.fate)

    def dismiss(self) -> None:
        self._channel.close()
        self._lifeline.close()

    def _await_edge(self) -> list[int]:
        try:
            reply = self._receive(_ANSWER_TIMEOUT_S)
        except Error:
            return list(range(self._stream_count))
        self.cpu_s = reply.get("cpu_s", 0.0)
        return list(reply["late"])

    def _ask(self, kind: bytes, request: Json, timeout_s: float) -> Json:
        self._send(kind, request)
        return self._receive(timeout_s)

    def _send(self, kind: bytes, request: Json) -> None:
        with suppress(OSError):  # The answer that does not come tells the rest.
            self._channel.settimeout(_ANSWER_TIMEOUT_S)
            protocol.send(self._channel, kind, request)

    def _receive(self, timeout_s: float) -> Json:
        """Raises Error with its fate."""
        if not self.fate:
            try:
                self._channel.settimeout(timeout_s)
                kind, body = protocol.receive(self._channel)
                if kind == protocol.REPLY:
                    return dict(json.loads(body))
                self._lose(f"it failed ({body.decode()})")
            except TimeoutError:
                self._lose(f"its library gave no answer in {timeout_s:g} s")
            except (EOFError, OSError):
                self._lose(self._crash())
            except (ValueError, MemoryError, OverflowError) as error:
                self._lose(f"it failed ({cause(error)})")
        raise Error(self.fate)

    def _crash(self) -> str:
        number = _fatal_signal(self._pid) if self._pid else 0
        how = f"({signal.strsignal(number)})".lower() if number else "or was killed"
        return f"its library crashed {how}"

    def _lose(self, fate: str) -> None:
        self.fate = fate
        self.dismiss()


def _fatal_signal(child: int) -> int:
    """0 if there is none. A dying process closes its socket a moment before it can be reaped."""
    deadline = time.monotonic() + _DEATH_TIMEOUT_S
    with suppress(OSError):
        while time.monotonic() < deadline:
            reaped, status = os.waitpid(child, os.WNOHANG)
            if reaped:
                return os.WTERMSIG(status) if os.WIFSIGNALED(status) else 0
            time.sleep(0.001)
    return 0


def _is_readable(channel: socket.socket) -> bool:
    poller = select.poll()  # select cannot take a descriptor above 1023.
    poller.register(channel, select.POLLIN)
    return bool(poller.poll(0))
