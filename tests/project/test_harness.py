"""Tests signal and count the agents that the harness finds, so it must find no others."""

import subprocess
import sys

from harness import agents, processes
from planted import wait_until

FAMILY = """
import os, sys
for name in (None, "moneq-nvml"):
    if not os.fork():
        if name:
            with open("/proc/self/comm", "w") as title:
                title.write(name)
            print(os.getpid(), flush=True)
        break
sys.stdin.read()
"""


def test_an_agents_child_is_no_agent_and_only_a_named_one_is_a_worker():
    words = [sys.executable, "-c", FAMILY, "moneq.agent"]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as agent:
        worker = int(agent.stdout.readline())
        assert len(processes()) == 3
        assert agents(with_workers=False) == [agent.pid]
        assert set(agents()) == {agent.pid, worker}
    wait_until(lambda: not processes())
