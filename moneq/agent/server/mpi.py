"""Answers the rank that started it, and saves the run if the ranks end without a gather."""

import json
import os
import select
import socket
from contextlib import suppress

from moneq.agent import processes
from moneq.agent.discovery import cgroup_helper
from moneq.agent.saving import via_mpi
from moneq.agent.saving.spool_owner import Keeper
from moneq.agent.server import bgq_domains, handshake, output_path
from moneq.agent.server.handshake import Introduction, Member
from moneq.agent.server.node import Node, Opening
from moneq.common import protocol
from moneq.common.diagnostics import Diagnostic, messages, setup_problem
from moneq.common.errors import Error, cause
from moneq.common.protocol import Json, Record
from moneq.store import staging
from moneq.store.run_info import NodeClock, RunInfo, node_from_record


class Service:
    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        self._introduction: Introduction | None = None
        self._starter: processes.Rank | None = None
        self._starters_end: list[int] = []
        self._opening: Opening | None = None
        self._node: Keeper | None = None
        self._first_agent: socket.socket | None = None  # If this is a further agent.
        self._publisher = via_mpi.Publisher()
        self._bundle_file: int | None = None  # To go with the next reply.

    def run(self) -> None:
        with suppress(EOFError, OSError):
            while self._await_request() and self._serve():
                pass
        self._channel.close()
        self._publisher.abandon()
        if self._first_agent:
            cgroup_helper.serve(self._first_agent)
        if self._node:
            self._node.await_ranks(float("inf"))
            self._node.rescue()

    def _await_request(self) -> bool:
        # A child of the rank may keep the socket open, so its closing is not enough to go by.
        watched = [self._channel.fileno(), *self._starters_end]
        is_idle = self._starters_end and self._node and not self._node.needs_review
        while watched[0] not in (
            ready := select.select(watched, [], [], None if is_idle else 1)[0]
        ):
            if ready or (self._starter and not self._starter.is_alive()):
                return False
            if self._node:
                self._node.review()
        return True

    def _serve(self) -> bool:
        """Returns whether more requests can follow."""
        kind, body = protocol.receive(self._channel)
        try:
            reply = self._answer(kind, body)
            reply = protocol.encode(reply) if isinstance(reply, dict) else reply
        except Exception as error:
            protocol.send(self._channel, protocol.FAILURE, cause(error).encode(errors="replace"))
        else:
            protocol.send(self._channel, protocol.REPLY, reply, self._bundle_file)
        if self._bundle_file is not None:
            os.close(self._bundle_file)
            self._bundle_file = None
        if kind == protocol.START and isinstance(self._node, Node):
            self._node.start_chores()
        return kind not in (protocol.DISCARD, protocol.LEAVE, protocol.ASSIST)

    def _answer(self, kind: bytes, body: bytearray) -> Json | bytes:
        if kind == protocol.WRITE:
            self._publisher.write(body)
            return {}
        request = Record.decode(body)
        if kind == protocol.ASSIST:
            processes.take_cpu_set(
                [request.number("pid")], list(map(int, request.text("cpus").split()))
            )
            self._first_agent = cgroup_helper.join(request.text("meeting"), request.number("rank"))
            return {}
        if kind == protocol.HELLO:
            return self._greet(request)
        if kind == protocol.INHERIT:
            from moneq.agent.saving import orphans

            self._greet(request)
            is_shown = bool(request.number("is_shown"))
            self._node = orphans.inherit(request.text("spool"), request.text("why"), is_shown)
            return {}
        if self._introduction and kind in (protocol.DESCRIBE, protocol.PREPARE, protocol.CONCLUDE):
            return self._open(kind, request, self._introduction)
        if self._node:
            return self._answer_for(self._node, kind, request)
        if kind != protocol.DISCARD:
            raise Error("no run is open")
        return {}

    def _greet(self, facts: Record) -> Json:
        self._starter = processes.Rank(facts.number("pid"))
        self._starters_end = self._starter.watch_end()
        self._introduction = own = Introduction(facts)
        return own.questions() | {
            "may_be_on_card": "emon" in (own.settings.backends or ["emon"]),
            "problem": messages(own.problems, bool(facts.number("job_is_strict"))),
            "note": own.notes,
        }

    def _open(self, kind: bytes, request: Record, own: Introduction) -> Json:
        if kind == protocol.DESCRIBE:
            problems: list[Diagnostic] = []
            is_strict = bool(request.number("strict"))
            run = own.describe(request.number("ranks"), is_strict, problems)
            described = handshake.for_ranks(run) | handshake.for_agents(run) if run else {}
            return described | {"problem": messages(problems, is_strict)}
        if kind == protocol.PREPARE:
            node, answers = request.split("members")
            _, *members = answers.split("rank")
            plugins = json.loads(node.text("plugins"))
            self._opening = Opening(
                node_from_record(node), own, list(map(Member.of, members)), plugins
            )
            if invitation := self._opening.invitation():
                return invitation
        if not self._opening:
            raise Error("no run is open")
        self._node = opened = Node(self._opening)
        is_strict = opened.identity.run.is_strict
        return opened.places() | {"problem": messages(opened.problems, is_strict)}

    def _answer_for(self, node: Keeper, kind: bytes, request: Record) -> Json | bytes:
        match kind:
            case protocol.START if isinstance(node, Node):
                _prepare_output(node.identity.run, request)
                node.identity = node.identity._replace(number=request.number("node"))
                node.start(
                    _aligned_clock(request), map(setup_problem, request.all("shown")), is_shown=True
                )
            case protocol.DOMAINS if isinstance(node, Node):
                return bgq_domains.reading(node.recording)
            case protocol.STOP:
                bundle = node.stop()
                self._bundle_file = _nameless_file(bundle, node.spool.folder)
                return {"size": len(bundle)}
            case protocol.PUBLISH:
                return self._publisher.publish()
            case protocol.DISCARD:
                self._node = None
                node.discard()
            case protocol.LEAVE if node.await_ranks(request.number("patience_ms") / 1000):
                self._node = None
                self._publisher.abandon()
                return node.rescue()
        return {}


def _prepare_output(run: RunInfo, request: Record) -> None:
    if request.number("owns_output"):
        output_path.move_earlier_file(run.output)
    if run.output and len(names := request.all("name")) > 1:
        staging.save_note(run.staging_folder, staging.NAMES, "\n".join(names))


def _aligned_clock(times: Record) -> NodeClock:
    """The run's origin on this node's clock, and how this node's wall clock differs."""
    origin_ns = times.number("origin_ns") + times.number("offset_ns")
    since_ns = times.number("monotonic_ns") - origin_ns
    return NodeClock(
        origin_ns=origin_ns,
        origin_unix_s=times.number("origin_unix_ns") * 1e-9,
        offset_s=(times.number("unix_ns") - since_ns - times.number("origin_unix_ns")) * 1e-9,
        error_s=times.number("error_ns") * 1e-9,
    )


def _nameless_file(data: bytes, spool: str) -> int:
    try:
        descriptor = os.memfd_create("moneq-bundle")  # It works even if the spool is full.
    except (AttributeError, OSError):
        descriptor = os.open(f"{spool}/bundle", os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        os.unlink(f"{spool}/bundle")
    with open(descriptor, "wb", closefd=False) as file:
        file.write(data)
    return descriptor
