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
from moneq.agent.server import batch_job, output_path
from moneq.backends import entry_points
from moneq.common import gpu_visibility, typed_json
from moneq.common.diagnostics import Diagnostic
from moneq.common.gpu_visibility import GpuVisibility
from moneq.common.protocol import Fields, Record
from moneq.settings import Settings
from moneq.store import staging
from moneq.store.run_info import RunInfo

# A rank that waits for the merge gives it this much longer to answer.
_MERGE_MS_PER_RANK = 10


class RankInfo(NamedTuple):
    """A rank of this node, and the GPUs that it can see."""

    rank: int
    pid: int
    visibility: GpuVisibility

    @classmethod
    def of(cls, answers: Record) -> "RankInfo":
        """Parses a rank's answers to `Handshake.questions`."""
        devices = sorted(answers.all("device"))
        has_files = devices or answers.all("denied_device")
        variables = answers.variables("gpu_variable")
        visibility = GpuVisibility(variables, devices if has_files else None)
        return cls(answers.number("rank"), answers.number("pid"), visibility)


class Handshake:
    """A rank's first message, and the settings that follow from it."""

    def __init__(self, process_info: Record) -> None:
        self.process_info = process_info
        if not process_info.text("program"):  # Only Python has a path to give.
            add_installed_path()
        keywords = json.loads(process_info.text("keywords") or "{}")
        variables = process_info.variables("setting")
        self.settings, self.problems, self.overrides = settings.resolve(keywords, variables)
        self.is_wrapper = bool(process_info.text("is_wrapper"))

    def questions(self) -> Fields:
        """Asks for what only a rank knows: its variables, and what its cgroup lets it open."""
        stems = [os.path.join(self.settings.sysroot, stem) for stem in gpu_visibility.DEVICE_STEMS]
        return {"gpu_variable": gpu_visibility.VARIABLES, "device_stem": stems}

    def describe(self, ranks: int, is_strict: bool, problems: list[Diagnostic]) -> RunInfo | None:
        """Describes the run for all its nodes. Returns None if its file can be written nowhere."""
        process = self.process_info
        words = process.all("word") or processes.command_of(process.number("pid"))
        run_id, output = os.urandom(6).hex(), None
        if not process.text("wants_no_file"):
            program = process.text("program") or next(iter(words), "")
            output = output_path.choose(self.settings.output, program, run_id, problems)
            if not output:
                return None
        command = shlex.join(redact_command(words))
        settings, job = self.settings._asdict(), batch_job.identify(os.environ)
        return RunInfo(run_id, output or "", command, settings, VERSION, ranks, is_strict, job=job)


def fields_for_ranks(run: RunInfo) -> Fields:
    """Returns what the C core needs to know of a run, since it reads no JSON."""
    folder = run.staging_folder if run.output else None
    return {
        "output": run.output or None,
        "parts": folder,
        "marker": folder and os.path.join(folder, staging.DEPARTURE_MARKER),
        "names": folder and os.path.join(folder, staging.NAMES),
        "quiet": Settings(**run.settings).quiet,
        "merge_ms": _MERGE_MS_PER_RANK * run.ranks,
    }


def fields_for_agents(run: RunInfo) -> Fields:
    """Returns what the ranks pass on, unread, to the other nodes' agents."""
    # One agent looks for plug-ins, or thousands would each open every package's files.
    return {"run": typed_json.dumps(run), "plugins": json.dumps(entry_points.installed())}
