"""Answers the rank that started it, and saves the run if the ranks end without a gather."""

import json
import select
import socket
from contextlib import suppress

from moneq import _wire
from moneq._errors import Error, cause
from moneq._wire import Json
from moneq.agent import further, job, publishing
from moneq.agent.node import Node, Opening

_PATIENCE_WITH_RANKS_S = 0.5


class Service:
    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        self._opening: Opening | None = None
        self._node: Node | None = None
        self._first_agent: socket.socket | None = None  # If this is a further agent.
        self._publisher = publishing.Publisher()

    def run(self) -> None:
        with suppress(EOFError, OSError):
            while self._await_request() and self._serve():
                pass
        self._channel.close()
        self._publisher.abandon()
        if self._first_agent:
            further.serve(self._first_agent)
        if self._node:
            self._node.await_ranks(float("inf"))
            self._node.rescue()

    def _await_request(self) -> bool:
        # A child of the rank may keep the socket open, so its closing is not enough to go by.
        while not select.select([self._channel], [], [], 1.0)[0]:
            if self._opening and not self._opening.ranks[0].is_alive():
                return False
            if self._node:
                self._node.review()
        return True

    def _serve(self) -> bool:
        """Returns whether more requests can follow."""
        kind, body = _wire.receive(self._channel)
        try:
            reply = self._answer(kind, body)
        except Exception as error:
            _wire.send(self._channel, _wire.FAILURE, cause(error).encode(errors="replace"))
        else:
            _wire.send(self._channel, _wire.REPLY, reply)
        if kind == _wire.START and self._node and self._node.identity["node"] == 0:
            publishing.preload()
        return kind not in (_wire.DISCARD, _wire.LEAVE, _wire.ASSIST)

    def _answer(self, kind: bytes, body: bytearray) -> Json | bytes:
        if kind == _wire.ASSIST:
            request = json.loads(body)
            job.take_cpu_set([request["pid"]])
            self._first_agent = further.join(request["meeting"], request["rank"])
            return {}
        if kind == _wire.PREPARE:
            self._opening = Opening(json.loads(body))
            if invitation := self._opening.invitation():
                return invitation
        if kind in (_wire.PREPARE, _wire.CONCLUDE) and self._opening:
            self._node = Node(self._opening)
            return {
                "clocks": self._node.recording.clocks_path,
                "problems": self._node.problems,
                "has_total": bool(self._node.survey.in_total),
                "is_estimated": self._node.survey.is_estimated,
            }
        node = self._node
        if node is None:
            raise Error("no run is open")
        match kind:
            case _wire.START:
                node.start(json.loads(body))
            case _wire.STOP:
                return node.stop()
            case _wire.WRITE:
                self._publisher.write(body)
            case _wire.PUBLISH:
                return self._publisher.publish()
            case _wire.DISCARD:
                self._node = None
                node.discard()
            case _wire.LEAVE if node.await_ranks(_PATIENCE_WITH_RANKS_S):
                self._node = None
                self._publisher.abandon()
                return node.rescue()
        return {}
