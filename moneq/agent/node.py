"""A node's part in a run: finding its sensors, recording, and saving without a gather."""

import time
from contextlib import closing

from moneq._output import remove_folder
from moneq._settings import Settings
from moneq._view import View
from moneq._wire import Json
from moneq.agent import further, job, recording, rescue
from moneq.agent.bundling import make_bundle
from moneq.agent.survey import Survey
from moneq.agent.surveyor import Surveyor


class Opening:
    """From PREPARE until the sensors are known, which further agents may have a part in."""

    def __init__(self, request: Json) -> None:
        pids, plugins, views = (request.pop(key) for key in ("pids", "plugins", "views"))
        self.identity = request
        self.ranks = [job.Rank(pid) for pid in pids]
        job.take_cpu_set(pids)
        self.settings = Settings(**request["settings"])
        self._surveyor = Surveyor(
            self.settings, job.with_descendants(pids), plugins, [View(*view) for view in views]
        )
        self._meeting = further.Meeting() if self._surveyor.further_ranks else None

    def invitation(self) -> Json:
        ranks = self._surveyor.further_ranks
        return {"meeting": self._meeting.name, "ranks": ranks} if self._meeting else {}

    def conclude(self) -> Survey:
        if not self._meeting:
            return self._surveyor.conclude({})
        with closing(self._meeting):
            return self._surveyor.conclude(self._meeting.arrivals())


class Node:
    """This node's part in the run, once its sensors are known."""

    def __init__(self, opening: Opening) -> None:
        self.identity = request = opening.identity
        self.ranks, settings = opening.ranks, opening.settings
        self.survey = opening.conclude()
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
            self.survey.sources, settings, len(self.ranks), name, self.problems
        )

    def start(self, request: Json) -> None:
        self.identity.update(request)
        self.recording.start()

    def stop(self) -> bytes:
        self.recording.stop()
        return make_bundle(self.identity, self.survey, self.recording)

    def review(self) -> None:
        recording = self.recording
        recording.silence_the_dead()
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
