"""What a sample costs on a node with many ranks, beside one with a single rank."""

import os
import subprocess
import time
from collections.abc import Iterator

import numpy as np
from support.machine import SETTLE_S, await_agents, cpu_s
from support.native import build
from support.results import Row

import moneq

PROCESSES = 128
INTERVAL_S = 0.01
WINDOW_S = 2.0


def _cpu_per_sample(program: str, ranks: int, is_in_step: bool) -> float:
    """Returns the CPU time of a sample.

    As many processes wake for any number of ranks, since a core that stays awake samples faster.
    """
    job = {
        "MONEQ_OUTPUT": "crowd.h5",
        "MONEQ_BACKENDS": "powercap",
        "MONEQ_INTERVAL": str(INTERVAL_S),
        "MASTER_PORT": os.urandom(4).hex(),  # It only tells this job from others.
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(ranks)),
    }
    processes = [
        subprocess.Popen(
            [program, str(round(INTERVAL_S * 1e9)), str(0 if is_in_step else number)]
            + (["rank"] if number < ranks else []),
            env=os.environ | job | dict.fromkeys(("RANK", "LOCAL_RANK"), str(number)),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        for number in range(PROCESSES)
    ]
    try:
        for process in processes:
            assert process.stdout is not None
            process.stdout.readline()
        (agent,) = await_agents(1)
        time.sleep(SETTLE_S)
        start_unix_s, begun_s = time.time(), cpu_s(agent)
        time.sleep(WINDOW_S)
        end_unix_s, used_s = time.time(), cpu_s(agent) - begun_s
    finally:
        for process in processes:
            assert process.stdin is not None
            process.stdin.close()
        failures = sum(process.wait() != 0 for process in processes)
    await_agents(0)
    run = moneq.load("crowd.h5")
    if failures or (run.ranks, len(run.rank_regions)) != (ranks, 50 * ranks):
        raise RuntimeError("the ranks that were timed were not all recorded")
    unix_s = run.start_unix_s + run.timeline("package-0").time_s
    os.unlink("crowd.h5")
    return used_s / int(np.sum((unix_s > start_unix_s) & (unix_s <= end_unix_s)))


def crowd_rows(rounds: int) -> Iterator[Row]:
    program = build("crowd_rank", None, source="crowd_rank.c")
    cases = {"in step": True, "each in other regions": False}
    times = [
        [_cpu_per_sample(program, 1, True)]
        + [_cpu_per_sample(program, PROCESSES, is_in_step) for is_in_step in cases.values()]
        for _ in range(rounds)
    ]
    for place, name in enumerate(cases, 1):
        pairs = [(own[place], own[0]) for own in times]
        yield Row(f"CPU per sample, {PROCESSES} ranks {name}", "µs", "one rank", pairs, max_ratio=2)
