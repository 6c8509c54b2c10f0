"""Answers the node's lowest rank, and saves the run if the ranks end without a gather."""

import json
import select
import socket
import time
from contextlib import suppress

from moneq import _wire
from moneq._errors import Error, cause
from moneq._output import remove_folder
from moneq._settings import Settings
from moneq._wire import Json
from moneq.agent import job, publishing, recording, rescue
from moneq.agent.bundling import make_bundle
from moneq.agent.survey import survey

_PATIENCE_WITH_RANKS_S = 0.5


class Node:
    """This node's part in the run, from PREPARE on."""

    def __init__(self, request: Json) -> None:
        pids, plugins = request.pop("pids"), request.pop("plugins")
        self.identity = request
        self.ranks = [job.Rank(pid) for pid in pids]
        job.take_cpu_set(pids)

        settings = Settings(**request["settings"])
        self.survey = survey(settings, job.with_descendants(pids), plugins)
        self.problems = [str(loss) for loss in self.survey.losses]
        if not self.survey.in_total:
            self.problems.append(
                "no power sensor can be read, so no energy is recorded. Add estimate to "
                f"MONEQ_BACKENDS for an estimate. {self.survey.remedy()}"
            )
        elif self.survey.is_estimated and request["run"]["strict"] and not settings.backends:
            self.problems.append(
                f"no power sensor can be read. {self.survey.remedy()} To accept an estimate, "
                "set MONEQ_BACKENDS=estimate,proc."
            )
        name = f"moneq-{request['run']['id']}-{request['node']}"
        self.recording = recording.prepare(
            self.survey.sources, settings, len(pids), name, self.problems
        )

    def start(self, request: Json) -> None:
        self.identity.update(request)
        self.recording.start()

    def stop(self) -> bytes:
        self.recording.stop()
        return make_bundle(self.identity, self.survey, self.recording)

    def review(self) -> None:
        recording = self.recording
        has_choice = sum(s.sensor.is_countable for s in self.survey.sources) > len(
            self.survey.in_total
        )
        # Ranks have been told that the live total is an estimate, so it stays one.
        if recording.start_ns and has_choice and not self.survey.is_estimated:
            recording.recount()

    def has_running_ranks(self) -> bool:
        return any(
            not self.recording.clocks.has_left(index) and rank.is_alive()
            for index, rank in enumerate(self.ranks)
        )

    def await_ranks(self, timeout_s: float) -> bool:
        """Returns whether every rank has ended its part in time."""
        begun = time.monotonic()
        while self.has_running_ranks():
            waited_s = time.monotonic() - begun
            if waited_s > timeout_s:
                return False
            time.sleep(0.005 if waited_s < 1 else 0.1)
        return True

    def rescue(self) -> Json:
        if not self.recording.start_ns:
            self.discard()
            return {}
        run, node = self.identity["run"], self.identity["node"]
        return rescue.save(self.stop(), run, node, self.recording.folder)

    def discard(self) -> None:
        remove_folder(self.recording.folder)


class Service:
    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        self._node: Node | None = None
        self._publisher = publishing.Publisher()

    def run(self) -> None:
        with suppress(EOFError, OSError):
            while self._await_request() and self._serve():
                pass
        self._channel.close()
        self._publisher.abandon()
        if self._node:
            self._node.await_ranks(float("inf"))
            self._node.rescue()

    def _await_request(self) -> bool:
        # A child of the rank may keep the socket open, so its closing is not enough to go by.
        while not select.select([self._channel], [], [], 1.0)[0]:
            if self._node and not self._node.ranks[0].is_alive():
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
        return kind not in (_wire.DISCARD, _wire.LEAVE)

    def _answer(self, kind: bytes, body: bytearray) -> Json | bytes:
        if kind == _wire.PREPARE:
            self._node = Node(json.loads(body))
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
