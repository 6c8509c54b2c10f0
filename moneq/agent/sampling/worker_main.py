"""A deputy: a fork of an agent that runs one back end, so that a crash or a hang stays there.

It samples into the node's spool, so what it had read outlives it.
"""

import fcntl
import gc
import json
import os
import resource
import signal
import socket
import warnings
from contextlib import suppress

from moneq import _sampler
from moneq.accounting.sensor import Sensor
from moneq.agent.discovery import sensor_json, trial
from moneq.agent.discovery.trial import Source
from moneq.agent.sampling import readers
from moneq.agent.sampling.streams import Shape, Streams
from moneq.backends.contract import Backend, Unavailable
from moneq.backends.machine import Machine
from moneq.common import protocol
from moneq.common.errors import cause
from moneq.common.protocol import Json
from moneq.settings import Settings

# The agent's requests, in order. The last two are _wire.START and _wire.STOP.
DISCOVER, TRY, READ, ATTACH = b"1", b"2", b"3", b"4"


def fork(backend: Backend, channel: int, lifeline: int) -> int:
    """The deputy dies when the other end of the pipe `lifeline` closes, whatever it is doing."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The only other threads are ones that hang in a read.
        if pid := os.fork():
            return pid
    try:
        gc.freeze()  # The agent's garbage must not close descriptors that have been reused.
        for descriptor in (1, 2):  # Libraries print, even about hardware that is just absent.
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        close_all_but(channel, lifeline)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
        with suppress(OSError), open("/proc/self/comm", "w") as title:  # For top and dmesg.
            title.write(f"moneq-{backend.name}")
        _Deputy(backend).serve(socket.socket(fileno=channel))
    finally:
        os._exit(0)


def close_all_but(*kept: int) -> None:
    """The standard three stay too."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if descriptor > 2 and descriptor not in kept:
            with suppress(OSError):
                os.close(descriptor)


class _Deputy:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._declared: list[Sensor] = []
        self._sources: list[Source] = []
        self._streams = Streams([])

    def serve(self, channel: socket.socket) -> None:
        channel.setblocking(True)
        while True:
            kind, body = protocol.receive(channel)
            try:
                protocol.send(channel, protocol.REPLY, self._answer(kind, json.loads(body)))
            except Exception as error:
                protocol.send(channel, protocol.FAILURE, cause(error).encode(errors="replace"))

    def _answer(self, kind: bytes, request: Json) -> Json:
        if kind == DISCOVER:
            return self._discover(Machine(Settings(*request["settings"])), request["environments"])
        if kind == TRY:
            _, self._sources, obstacles, _ = trial.tried(self._backend, self._declared, [])
            return {
                "sources": [(sensor_json.to_json(s.sensor), s.first_value) for s in self._sources],
                "obstacles": [
                    o._asdict() | {"sensor": o.sensor and sensor_json.to_json(o.sensor)}
                    for o in obstacles
                ],
            }
        if kind == READ:
            from moneq.agent.discovery import readout  # Only `moneq sensors` asks.

            return {"reading": readout.timed_read(self._sources[request["source"]])}
        if kind == ATTACH:
            self._attach(request)
            return {}
        if kind == protocol.START:
            self._streams.start(request["now_ns"])
            return {"late": self._streams.await_start()}
        self._streams.stop(request["now_ns"])
        return {"late": self._streams.await_stop(), "cpu_s": self._streams.cpu_s}

    def _discover(self, machine: Machine, environments: list[dict[str, str]]) -> Json:
        machine.may_load_libraries = True
        try:
            self._declared, allotments = trial.declared(self._backend, machine, environments)
        except Unavailable as error:
            return {"unavailable": [error.reason, error.remedy, error.is_fault]}
        return {"allotments": allotments}

    def _attach(self, request: Json) -> None:
        path, ranks, call_limit = request["clocks"]
        clocks, streams = _sampler.Clocks(path, ranks, call_limit, exists=True), []
        for shape, numbers in request["streams"]:
            sources = (self._sources[number] for number in numbers)
            channels = [readers.channel(source.sensor, source.reader) for source in sources]
            streams.append(Shape(*shape).stream(channels, clocks, exists=True))
        self._streams = Streams(streams)
