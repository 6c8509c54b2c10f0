"""What a rank of any language says of itself, and what the agent makes of that."""

import json
import os
import shlex
from typing import NamedTuple

from moneq import settings
from moneq._version import VERSION
from moneq.agent import processes
from moneq.agent.imports import add_installed_path
from moneq.agent.redaction import redact_command
from moneq.agent.server import output_path
from moneq.backends import entry_points
from moneq.common import gpu_visibility, typed_json
from moneq.common.diagnostics import Diagnostic
from moneq.common.gpu_visibility import View
from moneq.common.protocol import Json, Record
from moneq.settings import Settings
from moneq.store import staging
from moneq.store.run_info import (
    RunInfo,
)

# A rank that waits for the merge gives it this much longer to answer.
_MERGE_MS_PER_RANK = 10


class Member(NamedTuple):
    """A rank of this node."""

    rank: int
    pid: int
    view: View

    @classmethod
    def of(cls, answers: Record) -> "Member":
        """From its answers to `Introduction.questions`."""
        devices = sorted(answers.all("device"))
        has_files = devices or answers.all("denied_device")
        view = View(answers.variables("gpu_variable"), devices if has_files else None)
        return cls(answers.number("rank"), answers.number("pid"), view)


class Introduction:
    def __init__(self, facts: Record) -> None:
        self.facts = facts
        if not facts.text("program"):  # Only Python has a path to give.
            add_installed_path()
        keywords = json.loads(facts.text("keywords") or "{}")
        resolved = settings.resolve(keywords, facts.variables("setting"))
        self.settings, self.problems, self.notes = resolved
        self.is_wrapper = bool(facts.text("is_wrapper"))

    def questions(self) -> Json:
        """Only a rank itself knows its variables now, and what its cgroup lets it open."""
        stems = [os.path.join(self.settings.sysroot, stem) for stem in gpu_visibility.DEVICE_STEMS]
        return {"gpu_variable": gpu_visibility.VARIABLES, "device_stem": stems}

    def describe(self, ranks: int, is_strict: bool, problems: list[Diagnostic]) -> RunInfo | None:
        """The run, for all its nodes. None if its file could be written nowhere."""
        words = self.facts.all("word") or processes.command_of(self.facts.number("pid"))
        run_id, output = os.urandom(6).hex(), None
        if not self.facts.text("wants_no_file"):
            program = self.facts.text("program") or next(iter(words), "")
            output = output_path.choose(self.settings.output, program, run_id, problems)
            if not output:
                return None
        command = shlex.join(redact_command(words))
        settings = self.settings._asdict()
        return RunInfo(run_id, output or "", command, settings, VERSION, ranks, is_strict)


def for_ranks(run: RunInfo) -> Json:
    """What the core needs to know of a run, since it reads no JSON."""
    parts = run.staging_folder if run.output else None
    return {
        "output": run.output or None,
        "parts": parts,
        "marker": parts and os.path.join(parts, staging.DEPARTURE_MARKER),
        "names": parts and os.path.join(parts, staging.NAMES),
        "quiet": Settings(**run.settings).quiet,
        "merge_ms": _MERGE_MS_PER_RANK * run.ranks,
    }


def for_agents(run: RunInfo) -> Json:
    # One agent looks for plug-ins, or thousands would each open every package's files.
    return {"run": typed_json.dumps(run), "plugins": json.dumps(entry_points.installed())}
