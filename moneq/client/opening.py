"""Initialize. A rank that fails takes part in every step, so that none is left waiting."""

import json
import os
import shlex
import sys
import time
from collections.abc import Mapping
from contextlib import closing
from typing import Any

from moneq import _plugins, _settings, _wire
from moneq._errors import Error, cause
from moneq._output import departure_marker
from moneq._settings import Settings
from moneq._version import VERSION
from moneq._view import own_view
from moneq.client import _core, destination, launcher, node_cards
from moneq.client.agent_link import AgentLink, import_path
from moneq.client.messages import say
from moneq.client.session import Session
from moneq.client.team import Team

_WITHOUT_MPI = (
    "this job has several processes, but MPI is not initialized. Only process 0's node and "
    "tags are measured. Put `from mpi4py import MPI` before Initialize to measure them all."
)


def open_session(comm: object, keywords: Mapping[str, object]) -> Session:
    world = _world(comm)
    settings, problems, overrides = _settings.resolve(_agree_on(keywords, world), os.environ)
    session = Session(world, strict=bool(world.total(settings.strict)), quiet=settings.quiet)

    lone_rank = launcher.rank_among_several() if type(world) is Team else None
    if lone_rank is not None:
        problems.append(_WITHOUT_MPI)
    if lone_rank and not session.strict:
        return session  # Process 0 measures, and N of them must not each report the node.

    try:
        run = _describe_run(settings, problems) if world.rank == 0 else None
        session.run = world.broadcast(run)
        session.run.update(ranks=world.size, strict=session.strict, partial=lone_rank is not None)
        for text, _, _ in world.collect(overrides, session.host):
            session.say_once(text)
        if session.run["output"]:
            _prepare_node(session, settings, problems)
        session.settle(problems)
        if session.run["output"]:
            _start_sampling(session, problems)
    except (OSError, RuntimeError, MemoryError) as error:  # MPI's errors are RuntimeErrors.
        session.discard()
        session.run["output"] = None
        session.refuse(f"Initialize failed ({cause(error)}). Nothing is measured.", any_rank=True)
    except BaseException:
        session.discard()
        raise
    return session


def _world(comm: object) -> Team:
    mpi = sys.modules.get("mpi4py.MPI")
    is_up = mpi is not None and mpi.Is_initialized() and not mpi.Is_finalized()
    if comm is not None and (mpi is None or not isinstance(comm, mpi.Intracomm) or not comm):
        raise TypeError(f"comm must be an mpi4py intracommunicator, not {comm!r}.")
    if mpi is None or not is_up:
        if comm is not None:
            say("MPI is not running, so comm is ignored. Call Initialize after MPI.Init.")
        return Team()
    from moneq.client.mpi_team import WorldTeam

    return WorldTeam(mpi.COMM_WORLD if comm is None else comm)


def _agree_on(keywords: Mapping[str, object], world: Team) -> dict[str, Any]:
    """One rank's bad keyword raises on all, or the others would wait for it for ever."""
    parsed, refusal = {}, None
    try:
        parsed = _settings.parse_keywords(keywords)
    except (TypeError, ValueError) as error:
        refusal = error
    for text, rank, _ in world.collect([str(refusal)] if refusal else [], str(world.rank)):
        world.free()
        raise refusal or ValueError(f"on rank {rank}: {text}")
    return parsed


def _describe_run(settings: Settings, problems: list[str]) -> _wire.Json:
    run_id = os.urandom(6).hex()
    return {
        "id": run_id,
        "output": destination.choose(settings.output, run_id, problems),
        "command": shlex.join(sys.orig_argv),
        "settings": settings._asdict(),
        "version": VERSION,
    }


def _prepare_node(session: Session, settings: Settings, problems: list[str]) -> None:
    """The node's lowest rank starts the agent, and all its ranks attach to the clocks."""
    world = session.world
    # One rank looks, or thousands would each open every package's files on a shared disk.
    plugins = world.broadcast(_plugins.installed(import_path()) if world.rank == 0 else None)
    node = world.split_by_node()
    own_part = json.dumps([world.rank, os.getpid(), own_view(settings.sysroot)]).encode() + b"\n"
    members = [json.loads(line) for line in b"".join(node.gather_in_rounds(own_part)).splitlines()]
    ranks, pids, views = ([member[column] for member in members] for column in range(3))
    own = {"name": session.host, "ranks": ranks, "guest_ranks": [], "doubts": []}
    identity = node_cards.merge(world, own if node.rank == 0 else None, settings)
    session.leaders = leaders = world.split(0 if identity else None)
    session.run["nodes"] = world.total(leaders is not None)
    prepared = {}
    if leaders and identity:
        session.identity = {"run": session.run, "node": leaders.rank, **identity}
        request = {"pids": pids, "views": views, "settings": settings._asdict(), "plugins": plugins}
        prepared = _ask_agent(session, _wire.PREPARE, session.identity | request, problems)
    prepared = node.broadcast(prepared)
    if "meeting" in prepared:
        if node.rank in prepared["ranks"]:
            _start_further_agent(prepared["meeting"], node.rank, problems)
        node.barrier()
        concluded = _ask_agent(session, _wire.CONCLUDE, {}, problems) if leaders else {}
        prepared = node.broadcast(concluded)
    node.free()
    if not prepared:
        return
    session.spool = os.path.dirname(prepared["clocks"])
    session.has_total, session.is_estimated = prepared["has_total"], prepared["is_estimated"]
    try:
        _core.attach(prepared["clocks"], node.rank)
    except OSError as error:
        problems.append(
            f"a rank cannot open its node's spool ({cause(error)}), so its tags are ignored. "
            "Set MONEQ_SPOOL to a folder that all ranks of a node share."
        )


def _ask_agent(
    session: Session, kind: bytes, request: _wire.Json, problems: list[str]
) -> _wire.Json:
    try:
        session.agent = session.agent or AgentLink()
        reply = session.agent.ask(kind, request)
    except Error as error:
        problems.append(session.lose_agent(error))
        return {}
    problems += reply.pop("problems", [])
    return reply


def _start_further_agent(meeting: str, rank: int, problems: list[str]) -> None:
    try:
        with closing(AgentLink()) as agent:
            agent.ask(_wire.ASSIST, {"meeting": meeting, "rank": rank, "pid": os.getpid()})
    except Error as error:
        problems.append(
            f"a rank's own GPUs are not measured, as its agent failed ({error}). Let all ranks "
            "open the job's GPUs, as with Slurm's --gpus-per-node."
        )


def _start_sampling(session: Session, shown: list[str]) -> None:
    """All nodes start together, so that none measures its wait for a slower one."""
    problems = []
    if session.world.rank == 0:
        destination.move_earlier_file(session.run["output"])
    if session.leaders:
        clock = _align_clock(session.leaders)
        try:
            if session.agent:
                session.agent.ask(_wire.START, {"clock": clock, "shown": shown})
        except Error as error:
            problems.append(session.lose_agent(error))
    session.settle(problems)
    marker = departure_marker(session.run["output"], session.run["id"])
    for team in filter(None, (session.world, session.leaders)):
        team.watch_for_departures(marker)


def _align_clock(leaders: Team) -> _wire.Json:
    """The run's origin on this node's clock, and how this node's wall clock differs."""
    offset_ns, error_ns = leaders.clock_offset_ns()
    monotonic_ns, unix_ns = _both_clocks_ns()
    origin_ns, origin_unix_ns = leaders.broadcast([monotonic_ns, unix_ns])
    origin_ns += offset_ns
    return {
        "origin_ns": origin_ns,
        "origin_unix_s": origin_unix_ns * 1e-9,
        "offset_s": (unix_ns - (monotonic_ns - origin_ns) - origin_unix_ns) * 1e-9,
        "error_s": error_ns * 1e-9,
    }


def _both_clocks_ns() -> tuple[int, int]:
    """The tightest of a few pairs, since the process can lose its core between two reads."""
    triples = [(time.monotonic_ns(), time.time_ns(), time.monotonic_ns()) for _ in range(3)]
    before, unix_ns, after = min(triples, key=lambda triple: triple[2] - triple[0])
    return (before + after) // 2, unix_ns
