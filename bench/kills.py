"""Kills jobs at seeded random moments, and checks what `moneq recover` makes of each.

Exits with 1 if a job hangs, a file is corrupt, or a joule that was sampled is lost.
"""

import argparse
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from support.native import build
from support.results import mpich_tools

import moneq
from moneq.cli.progress import track
from moneq.common.files import remove
from moneq.report.text.layout import table
from moneq.store.schema import TABLES

NODES = 2
MONEQ = [sys.executable, "-m", "moneq"]
COUNTER = "sys/class/powercap/intel-rapl:0/energy_uj"
VICTIMS = ("one rank", "one agent", "all agents", "everything", "TERM, then KILL", "and recovery")
# Half of the kills come during Finalize, where the most is going on.
LONGEST_RUN_S, LONGEST_ENDING_S = 0.9, 0.12
PROMPT_S = 25


class Trial(NamedTuple):
    folder: Path
    is_wrapped: bool
    victim: str
    chance: random.Random

    @property
    def environment(self) -> dict[str, str]:
        kept = {name: value for name, value in os.environ.items() if "MONEQ_" not in name}
        return kept | {
            "MONEQ_OUTPUT": f"{self.folder}/out/run.h5",
            "MONEQ_SPOOL": f"{self.folder}/spool",
            "MONEQ_CHECKPOINT": "100ms",
            "MPIR_CVAR_NUM_CLIQUES": str(NODES),
        }

    def processes(self, word: bytes = b"") -> list[int]:
        """Returns the job's processes that have `word` in their command."""
        found = []
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                is_ours = f"={self.folder}/spool\0".encode() in (process / "environ").read_bytes()
                if is_ours and word in (process / "cmdline").read_bytes():
                    found.append(int(process.name))
        return found

    def start(self, mpiexec: str, program: str) -> subprocess.Popen[bytes]:
        (self.folder / "out").mkdir(parents=True)
        hosts = ",".join(f"127.0.0.{node + 1}" for node in range(NODES))
        words, command = [mpiexec], [program]
        if self.is_wrapped:
            words += ["-launcher", "fork", "-hosts", hosts]
            command = [*MONEQ, "run", "--", program]
        for node in range(NODES):
            counter = self.folder / str(node) / COUNTER
            counter.parent.mkdir(parents=True)
            counter.write_text(f"{0:020}\n")
            counter.with_name("name").write_text("package-0\n")
            counter.with_name("max_energy_range_uj").write_text("262143328850\n")
            if node:
                words.append(":")
            words += ["-n", "1", "-env", "MONEQ_SYSROOT", f"{self.folder}/{node}", *command]
        return self._spawn(words)

    def _spawn(self, words: list[str]) -> subprocess.Popen[bytes]:
        nowhere = subprocess.DEVNULL
        return subprocess.Popen(words, 0, None, nowhere, nowhere, nowhere, env=self.environment)

    def mpich_files(self) -> set[str]:
        """A killed job leaves them behind."""
        found = set()
        for pid in self.processes():
            with suppress(OSError):
                maps = Path(f"/proc/{pid}/maps").read_text()
                found.update(re.findall(r"/dev/shm/mpich_\w+$", maps, re.MULTILINE))
        return found

    def strike(self, program: str) -> set[str]:
        """Returns the files that are left for the caller to remove."""
        chance = self.chance
        if chance.random() < 0.5:
            time.sleep(chance.uniform(0, LONGEST_RUN_S))
            litter = self.mpich_files()
        else:
            wait_until((self.folder / "0/sampled").exists)
            litter = self.mpich_files()
            wait_until((self.folder / "0/ending").exists)
            time.sleep(chance.uniform(0, LONGEST_ENDING_S))
        agents = self.processes(b"moneq.agent")
        if self.victim == "one rank":
            ranks = [pid for pid in self.processes() if _is_running(pid, program)]
            send(signal.SIGKILL, chance.sample(ranks, min(len(ranks), 1)))
        elif "agent" in self.victim:
            count = min(len(agents), 1) if self.victim == "one agent" else len(agents)
            send(signal.SIGKILL, chance.sample(agents, count))
        else:
            if "TERM" in self.victim:
                send(signal.SIGTERM, self.processes())
                time.sleep(chance.uniform(0, LONGEST_ENDING_S))
            send(signal.SIGKILL, agents)
            while others := self.processes():
                send(signal.SIGKILL, others)
        return litter

    def recover(self) -> None:
        words = [*MONEQ, "recover", f"{self.folder}/out/run.h5"]
        if self.victim == "and recovery":
            first = self._spawn(words)
            wait_until(lambda: first.poll() is not None or any(self.folder.glob("out/*/node-*.b*")))
            time.sleep(self.chance.uniform(0, 0.03))
            first.kill()
            first.wait()
        self._spawn(words).wait(PROMPT_S)

    def verdict(self, had_file: bool) -> str:
        """Raises AssertionError or moneq.Error."""
        sampled = [_size(self.folder / f"{node}/sampled") for node in range(NODES)]
        files = list(self.folder.glob("out/*.h5"))
        if not files and not any(sampled):
            return "Nothing sampled yet"
        assert len(files) == 1, f"there are {len(files)} files"
        run = moneq.load(files[0])
        for name in TABLES.keys() - {"kinds"}:
            getattr(run, name)
        rows = dict(run.rank_nodes[["rank", "node"]].tolist())
        for node in filter(sampled.__getitem__, range(NODES)):
            planted_j = int((self.folder / str(node) / COUNTER).read_text()) / 1e6
            energy_j = run.nodes["energy_j"][rows[node]] if node in rows else 0
            assert sampled[node] - 1e-6 <= energy_j <= planted_j + 1e-6, (
                f"node {node}: {energy_j} J"
            )
            assert run.timeline("package-0", rows[node]).value[-1] <= energy_j
        return "Written by the job" if had_file else "Recovered"


def _is_running(pid: int, program: str) -> bool:
    with suppress(OSError):
        return os.readlink(f"/proc/{pid}/exe") == program
    return False


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def send(number: int, pids: list[int]) -> None:
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


def wait_until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + PROMPT_S
    while not condition():
        assert time.monotonic() < deadline, "it hangs"
        time.sleep(0.001)


def attempt(trial: Trial, mpiexec: str, program: str) -> str:
    job = trial.start(mpiexec, program)
    try:
        litter = trial.strike(program)
        job.wait(PROMPT_S)
        wait_until(lambda: not trial.processes())
        remove(*litter)
        had_file = (trial.folder / "out/run.h5").exists()
        trial.recover()
        outcome = trial.verdict(had_file)
    except (AssertionError, moneq.Error, subprocess.TimeoutExpired) as error:
        send(signal.SIGKILL, trial.processes())
        print(f"{trial.folder} ({trial.victim}): {error}", file=sys.stderr)
        return "Failed"
    shutil.rmtree(trial.folder)
    return outcome


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    if not (tools := mpich_tools()):
        parser.error("only MPICH can emulate nodes. Run `make clean bench-kills MPI=mpich`.")
    mpicc, mpiexec = tools

    os.chdir(folder := os.path.realpath(tempfile.mkdtemp()))
    program = os.path.abspath(build("rank", mpicc, source="kills_rank.c"))
    counts = Counter[tuple[str, str]]()
    for number in track(range(arguments.kills), "killing", "jobs", arguments.kills):
        is_wrapped, victim = bool(number // len(VICTIMS) % 2), VICTIMS[number % len(VICTIMS)]
        chance = random.Random(f"{arguments.seed} {number}")
        trial = Trial(Path(folder, str(number)), is_wrapped, victim, chance)
        counts[victim, attempt(trial, mpiexec, program)] += 1

    outcomes = ("Written by the job", "Recovered", "Nothing sampled yet", "Failed")
    rows = [(victim, *(counts[victim, outcome] for outcome in outcomes)) for victim in VICTIMS]
    print(table(("Killed", *(f">{outcome}" for outcome in outcomes)), rows))
    if has_failed := any(row[-1] for row in rows):
        print(f"\nThe failed runs are kept in {folder}.")
    else:
        shutil.rmtree(folder)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
