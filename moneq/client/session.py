"""A rank's open run, and the ways in which it ends."""

import json
import os
import time

from moneq import _bundle, _wire
from moneq._errors import INSTEAD, Error, cause, from_nodes
from moneq._output import parts_folder
from moneq._wire import Json
from moneq.client import _core
from moneq.client.agent_link import AgentLink
from moneq.client.messages import say
from moneq.client.team import Deserted, Team

_MERGE_PATIENCE_S = 2.0


class Session:
    def __init__(self, world: Team, *, strict: bool, quiet: bool) -> None:
        self.world = world
        self.strict = strict
        self.quiet = quiet
        self.host = os.uname().nodename
        self.run: Json = {"output": None}  # The same on every rank.
        self.spool = ""
        self.has_total = self.is_estimated = False
        # Only on a node's lowest rank:
        self.leaders: Team | None = None
        self.identity: Json = {}
        self.agent: AgentLink | None = None

    def say_once(self, text: str) -> None:
        if self.world.rank == 0:
            say(text)

    def refuse(self, problem: str, *, any_rank: bool = False) -> None:
        """`any_rank` is for a problem that rank 0 may not have."""
        if self.strict:
            raise Error(problem)
        if any_rank or self.world.rank == 0:
            say(problem)

    def settle(self, problems: list[str]) -> None:
        """Collective. Any rank's problem is one warning, or in strict mode an error on all."""
        texts = [
            from_nodes(*message, self.run.get("nodes", 1))
            for message in self.world.collect(problems, self.host)
        ]
        if texts and self.strict:
            raise Error("\n".join(text.partition(INSTEAD)[0] for text in texts))
        for text in texts:
            self.say_once(text)

    def lose_agent(self, error: Error) -> str:
        if self.agent:
            self.agent.dismiss()
        self.agent = None
        return f"{error}. The node is not measured."

    def close(self) -> str | None:
        """Finalize."""
        if not self.run["output"]:
            self.discard()
            return None
        _core.finish()
        if not self.world.is_usable():
            return self._close_without_gather("MPI was finalized before moneq. Swap the two calls")
        try:
            outcome = self._gather()
        except Deserted:
            return self._close_without_gather("a rank left without calling Finalize")
        except BaseException as error:
            self._depart()
            self.disown()  # The agent saves the run by itself.
            if not isinstance(error, OSError | RuntimeError | MemoryError):
                raise
            self.refuse(f"the gather failed ({cause(error)}). {self._promise()}", any_rank=True)
            return None
        self.discard()
        if outcome.get("summary") and not self.quiet:
            self.say_once(outcome["summary"])
        elif not self.strict:
            for failure in outcome["failures"]:
                self.say_once(failure)
        if self.strict and outcome["failures"]:
            raise Error("\n".join(outcome["failures"]))
        path: str | None = outcome.get("path")
        return path

    def leave(self) -> str | None:
        """Ends this rank's part with no collective, as at exit or after an exception."""
        self._depart()
        outcome = self._rescue()
        if outcome.get("summary") and not self.quiet:
            say(outcome["summary"])
        elif outcome.get("path"):
            say(f"the run did not end normally. What it measured is in {outcome['path']}.")
        elif outcome.get("problem") and self.world.rank == 0:
            say(outcome["problem"])
        return outcome.get("path")

    def discard(self) -> None:
        _core.detach()
        if self.agent:
            self.agent.dismiss()
            self.agent = None
        if self.world.is_usable():
            for team in filter(None, (self.leaders, self.world)):
                team.free()

    def disown(self) -> None:
        """Lets go of the agent without a word to it."""
        if self.agent:
            self.agent.close()
            self.agent = None

    def _depart(self) -> None:
        # The merge removes the marker, and waits only for ranks that are still attached.
        # So a rank stays attached for as long as it might write the marker or need to see it.
        self.world.announce_departure()
        _core.detach()

    def _gather(self) -> Json:
        self.world.barrier()
        bundle: bytes | bytearray = b""
        outcome: Json = {}
        if self.leaders:
            bundle = self._take_bundle()
            outcome = self._write(self.leaders, bundle)
        outcome = self.world.broadcast(outcome)
        return outcome if outcome.get("path") else self._fall_back(bundle, outcome["failures"])

    def _take_bundle(self) -> bytes | bytearray:
        try:
            return self._ask(_wire.STOP)
        except Error as error:
            kept = f" Its raw samples stay in {self.spool}." if self.spool else ""
            self.disown()
            return _bundle.encode_lost(self.identity, f"{error}, so the node is left out.{kept}")

    def _write(self, leaders: Team, bundle: bytes | bytearray) -> Json:
        failure = None
        for piece in leaders.gather_in_rounds(bundle):
            try:
                if not failure:  # Even then the rounds go on, or the others would hang.
                    self._ask(_wire.WRITE, piece)
            except Error as error:
                failure = error
        if leaders.rank:
            return {}
        try:
            if not failure:
                return dict(json.loads(self._ask(_wire.PUBLISH)))
        except Error as error:
            failure = error
        lost = None if self.agent else _bundle.decode(bundle).document.get("lost")
        return {"failures": [lost or f"cannot write {self.run['output']}: {failure}."]}

    def _fall_back(self, bundle: bytes | bytearray, failures: list[str]) -> Json:
        """The writer failed. The bundles go to files, and any living agent may merge them."""
        _core.detach()
        has_agent = self.agent is not None and self.agent.is_alive
        has_data = bool(bundle) and "lost" not in _bundle.decode(bundle).document
        if not self.world.total(has_data):
            return {"failures": [*failures, "no file was written."]}
        outcome: Json = {}
        if self.leaders and not has_agent:
            parts = parts_folder(self.run["output"], self.run["id"])
            try:
                _bundle.save(bundle, parts, self.leaders.rank, self.spool)
                outcome = {"problem": f"run `moneq recover` on {self.run['output']} to get it."}
            except Error as error:
                outcome = {"problem": str(error)}
        self.world.barrier()
        outcome = self._rescue() if has_agent else outcome
        merger = self.world.lowest(self.world.rank if "path" in outcome else self.world.size)
        if merger < self.world.size:
            return dict(self.world.broadcast(outcome, merger))
        problems = self.world.collect([outcome["problem"]] if "problem" in outcome else [], "")
        return {"failures": failures + [text for text, _, _ in problems]}

    def _close_without_gather(self, why: str) -> str | None:
        problem = f"{why}. {self._promise()}"
        if not self.strict:
            self.say_once(problem)
        path = self.leave()
        deadline = time.monotonic() + _MERGE_PATIENCE_S
        while not path and time.monotonic() < deadline:
            time.sleep(0.05)
            path = self.run["output"] if os.path.exists(self.run["output"]) else None
        if self.strict:
            raise Error(problem)
        return path

    def _promise(self) -> str:
        return f"The agents write {self.run['output']} once every rank has ended."

    def _rescue(self) -> Json:
        if not self.agent:
            return {}
        try:
            return self.agent.ask(_wire.LEAVE)
        except Error as error:
            return {"problem": f"{error}. Its raw samples stay in {self.spool}."}
        finally:
            self.disown()

    def _ask(self, kind: bytes, payload: _wire.Bytes = b"") -> bytearray:
        if not self.agent:
            raise Error("the agent is not running")
        return self.agent.ask_bytes(kind, payload)
