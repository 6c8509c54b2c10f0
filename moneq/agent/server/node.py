"""A node's part in a run: finding its sensors, recording, and taking checkpoints."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing

from moneq.agent import processes
from moneq.agent.discovery import cgroup_helper
from moneq.agent.discovery.inventory import Survey
from moneq.agent.discovery.scan import Surveyor
from moneq.agent.sampling import recorder, spool
from moneq.agent.saving import via_mpi
from moneq.agent.saving.checkpoints import Checkpoints
from moneq.agent.saving.spool_owner import Keeper
from moneq.agent.server.handshake import Introduction, Member
from moneq.common.diagnostics import Code, Diagnostic, setup_problem
from moneq.common.errors import Error, cause
from moneq.common.protocol import Json
from moneq.store import staging
from moneq.store.run_info import NodeClock, NodeInfo

MOST_RANKS = 4096
# Clocks for latecomers, and for the programs under `moneq run`. They cost nothing until claimed.
_SPARE_RANKS = min(max(2 * (os.cpu_count() or 1), 64), 1024)
_UNJOINED = (
    "the launcher started several processes, but MPI has not joined them into one job. Each "
    "reports its whole node, so do not add their files up. Give srun the --mpi option that your "
    "MPI needs, or use that MPI's own mpiexec."
)


class Opening:
    """From PREPARE until the sensors are known, which further agents may have a part in."""

    def __init__(
        self,
        identity: NodeInfo,
        own: Introduction,
        members: Sequence[Member],
        plugins: Mapping[str, str],
    ) -> None:
        if len(members) > MOST_RANKS:
            raise Error(
                f"a node can have {MOST_RANKS} ranks, and this one has {len(members)}. Initialize "
                "on a communicator with fewer"
            )
        if own.facts.text("is_unjoined"):
            identity = identity.with_diagnostics(Diagnostic(Code.COUNTED_TWICE, _UNJOINED))
        self.identity, self.introduction, self.members = identity, own, members
        pids = [member.pid for member in members]
        self.ranks = {index: processes.Rank(pid) for index, pid in enumerate(pids)}
        self.has_chosen_cpus = processes.take_cpu_set(pids, own.settings.agent_cpus)
        self._surveyor = Surveyor(
            own.settings,
            processes.with_descendants(pids),
            plugins,
            [member.view for member in members],
        )
        self._meeting = cgroup_helper.Meeting() if self._surveyor.further_ranks else None

    def invitation(self) -> Json:
        if not self._meeting:
            return {}
        return {
            "meeting": self._meeting.name,
            "assistant": self._surveyor.further_ranks,
            "cpus": " ".join(map(str, self.introduction.settings.agent_cpus or ())),
        }

    def conclude(self) -> Survey:
        if not self._meeting:
            return self._surveyor.conclude({})
        with closing(self._meeting):
            return self._surveyor.conclude(self._meeting.arrivals())


class Node(Keeper):
    """This node's part in the run, once its sensors are known."""

    def __init__(self, opening: Opening, expects_more: bool = False) -> None:
        own = opening.introduction
        identity, ranks = opening.identity, opening.ranks
        identity = identity._replace(is_wrapped=own.is_wrapper)
        self._views = [member.view for member in opening.members]
        self._checkpoints: Checkpoints | None = None
        self._shown = [
            setup_problem(text)._replace(is_shown=True) for text in own.facts.all("shown")
        ]
        self.survey = opening.conclude()
        self.problems = list(_problems(opening, self.survey))
        name = f"moneq-{identity.run.id}-{min(identity.ranks)}"
        spares = _SPARE_RANKS + len(ranks) if expects_more or own.is_wrapper else 0
        self.recording = recorder.prepare(
            self.survey.sources, own.settings, len(ranks), name, self.problems, spares
        )
        self.recording.clocks.announce_total(bool(self.survey.in_total), self.survey.is_estimated)
        super().__init__(identity, self.survey.caveats(), self.recording, ranks)
        sources = self.survey.sources
        has_choice = sum(s.sensor.is_countable for s in sources) > len(self.survey.in_total)
        # Ranks have been told that the live total is an estimate, so it stays one.
        self._may_recount = has_choice and not self.survey.is_estimated
        self.needs_review = self._may_recount or any(source.deputy for source in sources)

    def places(self) -> Json:
        return {"clocks": self.recording.clocks_path, "spool": self.recording.folder}

    def start(self, clock: NodeClock, problems: Iterable[Diagnostic], is_shown: bool) -> None:
        """Takes the first sample. `is_shown` if a rank prints the `problems` of Initialize."""
        found = (setup_problem(one.message())._replace(is_shown=is_shown) for one in problems)
        self.identity = self.identity._replace(clock=clock).with_diagnostics(*self._shown, *found)
        run, place = self.identity.run, os.path.dirname(self.recording.folder)
        if run.output and self.identity.number == 0 and place not in spool.USUAL_PLACES:
            staging.save_note(run.staging_folder, staging.SPOOL_PLACE, place)
        self.recording.start()
        self.write_manifest()

    def start_chores(self) -> None:
        """What the ranks need not wait for."""
        # Now, since the installation may be out of reach by the time that the run must be saved.
        from moneq.agent.saving import (
            bundle_builder,  # noqa: F401
            orphans,
        )

        if self.identity.run.output:
            self._checkpoints = Checkpoints(self.identity, self._checkpoint)
            if self.identity.number == 0:
                via_mpi.preload()
        orphans.sweep(self.recording.folder)

    def end_checkpoints(self) -> bool:
        return self._checkpoints is not None and self._checkpoints.close()

    def _checkpoint(self, has_timelines: bool) -> bytes:
        has_ended, bundler = bool(self.recording.end_ns), self.bundler()
        shortcoming = (
            f"the node's data ends at its last checkpoint, after {bundler.duration_s:.4g} s. Its "
            "spool may have more: run `moneq recover` on that node."
        )
        notes = (
            self.ending() if has_ended else [Diagnostic(Code.UNFINISHED, shortcoming, "checkpoint")]
        )
        return bundler.build(notes, has_timelines or has_ended)

    def admit(self, member: Member) -> int:
        """Adds a rank that has come after the start. Returns the index of its clocks."""
        index = self.recording.clocks.claim(self.recording.clocks_path, member.pid, member.rank)
        self.ranks[index] = processes.Rank(member.pid)
        for source in self.survey.sources:
            try:
                source.reader.follow(member.pid)
            except OSError as error:
                self._warn_of_late_rank(
                    f"{source.sensor.name} lacks a rank that came late ({cause(error)})."
                )
        has_gpus = any(source.sensor.kind == "gpu" for source in self.survey.sources)
        if has_gpus and member.view not in self._views:
            self._warn_of_late_rank(
                "a rank called Initialize too late for its own GPUs to be counted. Call it "
                "before any long work."
            )
        self.write_manifest()
        return index

    def _warn_of_late_rank(self, text: str) -> None:
        self.identity = self.identity.with_diagnostics(Diagnostic(Code.LATE_RANK, text))

    def stop(self) -> bytes:
        self.recording.stop()
        self.write_manifest()
        return super().stop()

    def review(self) -> None:
        self.recording.silence_the_dead()
        if self.recording.start_ns and self._may_recount:
            self.recording.recount()


def _problems(opening: Opening, survey: Survey) -> Iterator[Diagnostic]:
    """Reports what the node cannot measure, or cannot do as the settings ask."""
    for loss in survey.losses:
        yield setup_problem(str(loss), loss.fallback)
    if not opening.has_chosen_cpus:
        yield setup_problem(
            "the job may use none of the CPUs in MONEQ_AGENT_CPUS. Name one that is in its "
            "allocation.",
            "the agent shares the job's CPUs",
        )
    is_strict = opening.identity.run.is_strict
    if not survey.in_total:
        yield setup_problem(
            "no power sensor can be read, so no energy is recorded. Add estimate to "
            f"MONEQ_BACKENDS for an estimate. {survey.remedy()}"
        )
    elif survey.is_estimated and is_strict and not opening.introduction.settings.backends:
        yield setup_problem(
            f"no power sensor can be read. {survey.remedy()} To accept an estimate, "
            "set MONEQ_BACKENDS=estimate,proc."
        )
