"""Runs that end badly: the job still ends, and the energy so far is kept."""

import os
import signal
import sys
from pathlib import Path

import pytest
from harness import agents, command, joules, program, regions, report, slow_cases
from planted import Node, burn, wait_until

import moneq

pytestmark = pytest.mark.usefixtures("package")

TWO_NODES = """
os.environ["MONEQ_SYSROOT"] = f"node{comm.rank // 2}"
moneq.Initialize(output="out/run.h5")
with moneq.tag("work"):
    comm.Barrier()
    if comm.rank % 2 == 0:
        burn(first_package(), 100 + comm.rank)
    comm.Barrier()
"""
KILL_AGENT = """
from harness import agents
if comm.rank == 0:
    for agent in agents():
        if b"MONEQ_SYSROOT=node%d" % {} in open(f"/proc/{{agent}}/environ", "rb").read():
            os.kill(agent, 9)
comm.Barrier()
"""


def run_on_two_nodes(ending, **options):
    """Runs four ranks that use 202 J in the region `work`, and then do what `ending` says."""
    Path("out").mkdir()
    for number in (0, 1):
        Node(f"node{number}").zone("intel-rapl:0", "package-0")
    result = program(TWO_NODES + ending, ranks=4, nodes=2, **options)
    wait_until(lambda: not agents())
    return result


@pytest.mark.every_python
@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("pass", 0),
        ("raise RuntimeError", 1),
        ("os.kill(os.getpid(), 9)", -9),
        *slow_cases(("os._exit(5)", 5), ("os.kill(os.getpid(), 15)", -15)),
    ],
)
def test_a_program_that_never_finalizes_still_gets_its_file(spool, ending, status):
    source = "moneq.Initialize(output='run.h5'); moneq.start_tag('a'); burn(first_package(), 9)\n"
    program(source + ending, status=status)
    wait_until(lambda: not agents())
    summary = report()
    assert (regions(summary), regions(summary, "left_open")) == (joules({"a": 9}), {"a": True})
    assert not summary["complete"]
    assert "ended without Finalize" in summary["warnings"][0]
    assert not list(spool.iterdir())
    assert sorted(os.listdir()) == ["program.py", "run.h5"]


@pytest.mark.every_python
def test_finalize_may_be_left_to_atexit():
    program("import atexit; atexit.register(moneq.Finalize); moneq.Initialize(output='run.h5')")
    assert report()["complete"]


@pytest.mark.parametrize(
    ("leaving", "status"),
    [
        ("raise RuntimeError", 1),
        *slow_cases(("sys.exit(0)", 0), ("MPI.Finalize(); sys.exit(0)", 0)),
    ],
)
@pytest.mark.parametrize("leaver", [3, *slow_cases(0)])
def test_a_rank_that_leaves_does_not_strand_the_others(spool, leaving, status, leaver):
    run_on_two_nodes(f"if comm.rank == {leaver}:\n    {leaving}\nmoneq.Finalize()", status=status)
    summary = report("out/run.h5")
    assert (regions(summary), summary["complete"]) == (joules({"work": 202}), False)
    assert os.listdir("out") == ["run.h5"]
    assert not list(spool.iterdir())


@pytest.mark.slow
def test_a_rank_that_has_long_been_waiting_also_learns_that_another_left():
    # By then it looks only rarely, while the others see it at once and could tidy up.
    run_on_two_nodes("time.sleep(0 if comm.rank == 1 else 1.7)\ncomm.rank == 3 or moneq.Finalize()")
    assert regions(report("out/run.h5")) == joules({"work": 202})
    assert os.listdir("out") == ["run.h5"]


def test_finalize_after_mpi_has_been_finalized_loses_nothing():
    result = run_on_two_nodes("MPI.Finalize()\nmoneq.Finalize()")
    summary = report("out/run.h5")
    assert (regions(summary), summary["complete"]) == (joules({"work": 202}), True)
    assert result.stderr.count("Swap the two calls") == 1
    assert os.listdir("out") == ["run.h5"]


@pytest.mark.slow
def test_in_strict_mode_a_killed_agent_is_an_error_on_every_rank():
    ending = "try:\n    moneq.Finalize()\nexcept moneq.Error:\n    open(f'raised{comm.rank}', 'w')"
    run_on_two_nodes(KILL_AGENT.format(1) + ending, env={"MONEQ_STRICT": 1})
    assert len(list(Path().glob("raised*"))) == 4
    assert report("out/run.h5")["energy_j"] == joules(202)


def test_a_lone_program_outlives_its_agent(capfd, package):
    moneq.Initialize(output="run.h5")
    burn(package, 3)
    os.kill(agents()[0], signal.SIGKILL)
    with moneq.tag("goes on"):
        pass
    assert report(moneq.Finalize())["energy_j"] == joules(3)
    assert "the agent ended early" in capfd.readouterr().err
    assert os.listdir() == ["run.h5"]


@pytest.mark.slow
def test_a_program_that_exits_after_its_agent_died_gets_its_file():
    source = "from harness import agents\nmoneq.Initialize(output='run.h5')\n"
    program(source + "burn(first_package(), 4); os.kill(agents()[0], 9)")
    assert (report()["energy_j"], report()["complete"]) == (joules(4), False)


def test_the_agent_outlives_a_sigterm_that_the_program_catches(package):
    moneq.Initialize()
    os.kill(agents()[0], signal.SIGTERM)
    burn(package, 8)
    assert report(moneq.Finalize())["energy_j"] == joules(8)


@pytest.mark.parametrize("interpreter", ["/nowhere/python", "/bin/false"])
def test_an_agent_that_cannot_start_is_a_warning(monkeypatch, capfd, interpreter):
    monkeypatch.setattr(sys, "executable", interpreter)
    moneq.Initialize()
    assert "The node is not measured" in capfd.readouterr().err
    assert moneq.read() is None
    assert moneq.Finalize() is None
    with pytest.raises(moneq.Error, match="agent"):
        moneq.Initialize(strict=True)


@pytest.mark.slow
def test_a_file_that_outgrows_its_disk_is_recovered_from_the_bundle(spool):
    result = program(
        """
        import resource
        from harness import agents
        moneq.Initialize(output="run.h5")
        burn(first_package(), 9)
        resource.prlimit(agents()[0], resource.RLIMIT_FSIZE, (20_000, 20_000))
        assert moneq.Finalize() is None
        """
    )
    assert "file too large" in result.stderr
    assert "moneq recover" in result.stderr
    command("recover", "run.h5")
    assert (report()["energy_j"], report()["complete"]) == (joules(9), True)
    assert sorted(os.listdir()) == ["program.py", "run.h5"]
    assert not list(spool.iterdir())
