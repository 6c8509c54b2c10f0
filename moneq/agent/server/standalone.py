"""Opens a run without MPI, in which every process of the node talks to the agent."""

import math
import socket
import time
from contextlib import closing

from moneq.agent.server import handshake, output_path, rendezvous
from moneq.agent.server.handshake import Introduction, Member
from moneq.agent.server.listener import Caller, Door, job_size
from moneq.agent.server.node import Node, Opening
from moneq.backends import entry_points
from moneq.common.diagnostics import Code, Diagnostic, messages, setup_problem
from moneq.common.protocol import Json, Record
from moneq.store.run_info import NodeClock, RunInfo, node_to_record, this_node

# Which GPUs are the job's depends on all its ranks. But a program may call Initialize on only
# some, so the run starts without the rest once none has come for this long.
_LULL_S = 5.0
_LONGEST_MUSTER_S = 20.0
_ASSISTANTS_TIMEOUT_S = 30.0
_TWINS = (
    "the launcher took one machine for several nodes, so its energy is counted more than once. "
    "Start one launcher on each machine."
)


class Host:
    def __init__(self, listener: socket.socket) -> None:
        self._door = Door(listener)
        self._welcome: Json = {}  # What every rank is told of the run.

    def run(self) -> None:
        with closing(self._door):
            present = self._muster()
            try:
                node = self._open(present) if present else None
            except Exception as error:
                for caller in present:
                    caller.refuse(error)
                return
            if not node:
                return
            from moneq.agent.server.standalone_run import (
                Attendant,  # The first sample need not wait for it.
            )

            attendant = Attendant(self._door, node, self._welcome)
            attendant.attend()
        attendant.save()

    def _muster(self) -> list[Caller]:
        door, begun = self._door, time.monotonic()
        deadline = begun + _LULL_S
        while time.monotonic() < deadline and (
            door.is_open or any(c.is_connected and not c.member for c in door.callers)
        ):
            for caller, _, answers in door.requests(deadline - time.monotonic()):
                caller.member = Member.of(answers)
                deadline = min(time.monotonic() + _LULL_S, begun + _LONGEST_MUSTER_S)
        present = [caller for caller in door.callers if caller.member and caller.is_connected]
        # The survey takes the first rank's GPUs for those that this agent may open.
        return sorted(
            present,
            key=lambda c: (not _facts_of(c).number("has_started_agent"), _member_of(c).rank),
        )

    def _open(self, present: list[Caller]) -> Node | None:
        own, members = _introduction_of(_lowest(present)), list(map(_member_of, present))
        is_strict = any(_facts_of(caller).number("strict") for caller in present)
        problems = list(own.problems)
        self._welcome = {"strict": is_strict}
        described = own.describe(job_size(own.facts), is_strict, problems)
        if not described:
            self._turn_away(
                present, {"has_no_file": True, "problem": messages(problems, is_strict)}
            )
            return None

        signed = rendezvous.signature(self._door.local_size or len(members), own.settings.sysroot)
        is_whole_job = signed.ranks == described.ranks or not described.output
        number = 0 if is_whole_job else min(member.rank for member in members)
        run = described._replace(nodes=1)
        if not is_whole_job:
            run = rendezvous.enrol(described, own.facts, number, signed)
        identity = this_node(run, number, [member.rank for member in members])
        if not is_whole_job:
            identity = identity._replace(entry=signed)
            if rendezvous.has_twin(run, number, signed):
                identity = identity.with_diagnostics(Diagnostic(Code.COUNTED_TWICE, _TWINS))
        node = None
        try:
            node = self._prepare(
                Opening(identity, own, members, entry_points.installed()), present, problems
            )
        finally:
            if not node and not is_whole_job:
                rendezvous.withdraw(run, number, signed)
        if node:
            if run.id == described.id:
                output_path.move_earlier_file(run.output)
            self._start(node, present, problems)
        return node

    def _prepare(
        self, opening: Opening, present: list[Caller], problems: list[Diagnostic]
    ) -> Node | None:
        if invitation := opening.invitation():
            assistants = {present[index] for index in invitation["assistant"]}
            for index in invitation["assistant"]:
                present[index].reply(invitation | {"index": index})
            problems += self._await_assistants(assistants)
        node = Node(
            opening, expects_more=self._door.is_open or len(present) < len(self._door.callers)
        )
        problems += node.problems
        if problems and self._welcome["strict"]:
            node.discard()
            self._turn_away(present, {"problem": messages(problems, is_strict=True)})
            return None
        return node

    def _await_assistants(self, assistants: set[Caller]) -> list[Diagnostic]:
        problems, deadline = [], time.monotonic() + _ASSISTANTS_TIMEOUT_S
        while any(caller.is_connected for caller in assistants) and time.monotonic() < deadline:
            for caller, _, request in self._door.requests(deadline - time.monotonic()):
                if caller in assistants:
                    assistants.remove(caller)
                    problems += request.all("problem")
                else:  # A latecomer, who is let in after the start.
                    caller.member = Member.of(request)
        return list(map(setup_problem, dict.fromkeys(problems)))

    def _turn_away(self, present: list[Caller], answer: Json) -> None:
        for caller in present:
            caller.reply(self._welcome | answer | {"speaks": caller is _lowest(present)})

    def _start(self, node: Node, present: list[Caller], problems: list[Diagnostic]) -> None:
        run = node.identity.run
        # Only the node of rank 0 prints, or each of thousands would. The summary has the rest.
        speaks = node.identity.number == 0
        node.start(_clock(run), problems, is_shown=speaks)
        notes = list(_introduction_of(_lowest(present)).notes)
        if self._door.is_open:
            notes.append(_late_start(len(present), self._door.local_size))
        self._welcome |= handshake.for_ranks(run) | node.places()
        if run.nodes != 1:  # For the notice that ranks leave if this agent dies.
            self._welcome |= node_to_record(node.identity)
        first = {"is_monitor": True, "speaks": speaks, "problem": messages(problems), "note": notes}
        lowest = _lowest(present)
        for index, caller in enumerate(present):
            caller.index = index
            caller.reply(self._welcome | {"index": index} | (first if caller is lowest else {}))
        node.start_chores()


def _introduction_of(caller: Caller) -> Introduction:
    assert caller.introduction, "every caller says HELLO first"
    return caller.introduction


def _facts_of(caller: Caller) -> Record:
    return _introduction_of(caller).facts


def _lowest(callers: list[Caller]) -> Caller:
    return min(callers, key=lambda caller: _member_of(caller).rank)


def _member_of(caller: Caller) -> Member:
    assert caller.member, "only those that have answered the questions get this far"
    return caller.member


def _late_start(present: int, expected: int | None) -> str:
    if expected:
        return (
            f"the run starts with {present} of this node's {expected} processes, after waiting "
            f"{_LULL_S:g} s for more. The others join when they call Initialize."
        )
    return (
        f"Initialize waited {_LULL_S:g} s for more processes, as the launcher does not say how "
        "many this node has. Set LOCAL_WORLD_SIZE beside RANK and WORLD_SIZE."
    )


def _clock(run: RunInfo) -> NodeClock:
    """With no MPI to compare clocks through, nodes go by their wall clocks."""
    monotonic_ns, unix_s = time.monotonic_ns(), time.time()
    origin_unix_s = run.origin_unix_s or unix_s
    error_s = 0.0 if run.nodes == 1 else math.nan
    return NodeClock(
        origin_ns=monotonic_ns - round((unix_s - origin_unix_s) * 1e9),
        origin_unix_s=origin_unix_s,
        offset_s=error_s,
        error_s=error_s,
    )
