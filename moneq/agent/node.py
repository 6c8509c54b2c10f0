"""A node's part in a run: finding its sensors, recording, and saving without a gather."""

import os
import time
from collections.abc import Mapping, Sequence
from contextlib import closing

from moneq import _sampler
from moneq._output import remove_folder
from moneq._wire import Json
from moneq.agent import further, job, publishing, recording, rescue
from moneq.agent.bundling import make_bundle
from moneq.agent.introduction import Introduction, Member
from moneq.agent.survey import Survey
from moneq.agent.surveyor import Surveyor

# Clocks for latecomers, and for the programs under `moneq run`. They cost nothing until claimed.
_SPARE_RANKS = min(max(2 * (os.cpu_count() or 1), 64), 1024)


class Opening:
    """From PREPARE until the sensors are known, which further agents may have a part in."""

    def __init__(
        self,
        identity: Json,
        own: Introduction,
        members: Sequence[Member],
        plugins: Mapping[str, str],
    ) -> None:
        self.identity, self.introduction, self.members = identity, own, members
        pids = [member.pid for member in members]
        self.ranks = {index: job.Rank(pid) for index, pid in enumerate(pids)}
        job.take_cpu_set(pids)
        self._surveyor = Surveyor(
            own.settings, job.with_descendants(pids), plugins, [member.view for member in members]
        )
        self._meeting = further.Meeting() if self._surveyor.further_ranks else None

    def invitation(self) -> Json:
        ranks = self._surveyor.further_ranks
        return {"meeting": self._meeting.name, "assistant": ranks} if self._meeting else {}

    def conclude(self) -> Survey:
        if not self._meeting:
            return self._surveyor.conclude({})
        with closing(self._meeting):
            return self._surveyor.conclude(self._meeting.arrivals())


class Node:
    """This node's part in the run, once its sensors are known."""

    def __init__(self, opening: Opening, expects_more: bool = False) -> None:
        own = opening.introduction
        self.identity = identity = opening.identity
        self.ranks = opening.ranks  # By the index of their clocks.
        self._views = [member.view for member in opening.members]
        self._is_wrapped = own.is_wrapper
        self._shown = own.facts.all("shown")
        self.survey = opening.conclude()
        self.problems = [str(loss) for loss in self.survey.losses]
        if not self.survey.in_total:
            self.problems.append(
                "no power sensor can be read, so no energy is recorded. Add estimate to "
                f"MONEQ_BACKENDS for an estimate. {self.survey.remedy()}"
            )
        elif self.survey.is_estimated and identity["run"]["strict"] and not own.settings.backends:
            self.problems.append(
                f"no power sensor can be read. {self.survey.remedy()} To accept an estimate, "
                "set MONEQ_BACKENDS=estimate,proc."
            )
        name = f"moneq-{identity['run']['id']}-{min(identity['ranks'])}"
        spares = _SPARE_RANKS + len(self.ranks) if expects_more or own.is_wrapper else 0
        self.recording = recording.prepare(
            self.survey.sources, own.settings, len(self.ranks), name, self.problems, spares
        )
        self.recording.clocks.announce_total(bool(self.survey.in_total), self.survey.is_estimated)

    def places(self) -> Json:
        return {"clocks": self.recording.clocks_path, "spool": self.recording.folder}

    def start(self, clock: Json, shown: list[str]) -> None:
        self.identity.update(clock=clock, shown=self._shown + shown)
        self.recording.start()

    def preload_writer(self) -> None:
        if self.identity["node"] == 0 and self.identity["run"]["output"]:
            publishing.preload()

    def admit(self, member: Member) -> int:
        """Adds a rank that has come after the start. Returns the index of its clocks."""
        index = self.recording.clocks.claim(self.recording.clocks_path, member.pid, member.rank)
        self.ranks[index] = job.Rank(member.pid)
        for source in self.survey.sources:
            if isinstance(source.reader, _sampler.JobReader):
                source.reader.follow(member.pid)
        has_gpus = any(source.sensor.kind == "gpu" for source in self.survey.sources)
        if has_gpus and member.view not in self._views:
            self.identity["doubts"].append(
                "a rank called Initialize too late for its own GPUs to be counted. Call it "
                "before any long work."
            )
        return index

    def stop(self) -> bytes:
        self.recording.stop()
        shortcomings = list(self.identity["shortcomings"])
        if not all(map(self.recording.clocks.has_finalized, self.ranks)):
            ending = "was killed" if self._is_wrapped else "ended without Finalize"
            shortcomings.append(f"the program {ending}.")
        return make_bundle(
            self.identity | {"shortcomings": shortcomings}, self.survey, self.recording
        )

    def review(self) -> None:
        recording = self.recording
        recording.silence_the_dead()
        has_choice = sum(s.sensor.is_countable for s in self.survey.sources) > len(
            self.survey.in_total
        )
        # Ranks have been told that the live total is an estimate, so it stays one.
        if recording.start_ns and has_choice and not self.survey.is_estimated:
            recording.recount()

    def is_running(self, index: int) -> bool:
        return not self.recording.clocks.has_left(index) and self.ranks[index].is_alive()

    def await_ranks(self, timeout_s: float) -> bool:
        """Returns whether every rank has ended its part in time."""
        begun = time.monotonic()
        while any(map(self.is_running, self.ranks)):
            waited_s = time.monotonic() - begun
            if waited_s > timeout_s:
                return False
            time.sleep(0.005 if waited_s < 1 else 0.1)
        return True

    def rescue(self) -> Json:
        run, node = self.identity["run"], self.identity["node"]
        if not self.recording.start_ns or not run["output"]:
            self.discard()
            return {}
        return rescue.save(self.stop(), run, node, self.recording.folder)

    def discard(self) -> None:
        remove_folder(self.recording.folder)
