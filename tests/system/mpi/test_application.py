"""The application is unharmed, even at 1 ms."""

import os
from pathlib import Path

import pytest
from harness import (
    agents,
    cpu_sets,
    joules,
    measuring,
    messages,
    open_files,
    program,
    regions,
    report,
    sensors,
)

import moneq

FAST = {"MONEQ_INTERVAL": "1ms", "MONEQ_OUTPUT": "run.h5"}
pytestmark = [pytest.mark.usefixtures("package"), pytest.mark.every_python]
alone_and_under_mpi = pytest.mark.parametrize("ranks", [0, 2])


@alone_and_under_mpi
def test_sleeps_and_polls_with_no_retry_complete(ranks):
    program(
        """
        import ctypes
        libc = ctypes.CDLL(None)
        moneq.Initialize()
        for _ in range(50):
            assert libc.nanosleep((ctypes.c_long * 2)(0, 3_000_000), None) == 0
            assert libc.poll(None, 0, 3) == 0
            await_sample(first_package())
        moneq.Finalize()
        """,
        ranks,
        env=FAST,
    )
    assert sensors(report())["package-0"]["samples"] > 50


@alone_and_under_mpi
def test_the_programs_own_alarms_and_signal_state_are_untouched(ranks):
    program(
        """
        import signal

        def state():
            lines = open("/proc/self/status").readlines()
            kept = ("SigBlk", "SigIgn", "SigCgt", "Threads")
            return [line for line in lines if line.startswith(kept)]

        alarms = []
        signal.signal(signal.SIGALRM, lambda *_: alarms.append(1))
        signal.setitimer(signal.ITIMER_REAL, 1000)
        before = state()
        moneq.Initialize()
        assert state() == before
        time.sleep(0.1)
        assert signal.getitimer(signal.ITIMER_REAL)[0] > 900 and not alarms
        for count in range(1, 41):
            signal.setitimer(signal.ITIMER_REAL, 0.002)
            wait_until(lambda: len(alarms) == count)
        moneq.Finalize()
        assert state() == before and len(alarms) == 40
        """,
        ranks,
        env=FAST,
    )
    assert report()["complete"]


@alone_and_under_mpi
def test_the_agent_is_no_child_and_sends_no_sigchld(ranks):
    program(
        """
        import signal

        def has_children():
            try:
                os.waitpid(-1, os.WNOHANG | 0x40000000)  # __WALL
            except ChildProcessError:
                return False
            return True

        deaths = []
        signal.signal(signal.SIGCHLD, lambda *_: deaths.append(1))
        moneq.Initialize()
        assert not has_children() and not deaths
        child = os.posix_spawn("/bin/sh", ["sh", "-c", "exit 7"], {})
        assert os.wait() == (child, 7 << 8)
        moneq.Finalize()
        assert not has_children() and len(deaths) == 1
        """,
        ranks,
        env=FAST,
    )
    assert report()["complete"]


def test_it_works_in_a_program_that_ignores_sigchld_and_has_closed_its_input():
    program(
        """
        import signal, socket
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        socket.setdefaulttimeout(0.001)
        os.close(0)
        moneq.Initialize()
        burn(first_package(), 3)
        moneq.Finalize()
        """,
        env=FAST,
    )
    assert report()["energy_j"] == joules(3)


@alone_and_under_mpi
@pytest.mark.parametrize("finalizes", [True, False])
def test_exit_status_and_standard_output_are_the_programs(ranks, finalizes):
    result = program(
        f"""
        moneq.Initialize()
        os.write(1, b"mine\\n")
        if {finalizes}:
            moneq.Finalize()
        sys.exit(3)
        """,
        ranks,
        env=FAST,
        status=3,
    )
    assert result.stdout == "mine\n" * max(ranks, 1)


@pytest.mark.timing
def test_sampling_goes_on_while_the_program_holds_the_gil():
    program(
        """
        import ctypes
        moneq.Initialize()
        with moneq.tag("held"):
            ctypes.PyDLL(None).usleep(500_000)  # PyDLL keeps the GIL.
        moneq.Finalize()
        """,
        env=FAST,
    )
    run = moneq.load("run.h5")
    time_s, (call,) = run.timeline("package-0").time_s, run.calls
    assert ((time_s > call["start_s"]) & (time_s < call["end_s"])).sum() > 100


@pytest.mark.parametrize("ending", ["sys.exit(0)", "moneq.Finalize(); sys.exit(0)", "os._exit(0)"])
def test_a_forked_child_adds_its_own_tags_and_changes_nothing_else(ending):
    result = program(
        f"""
        moneq.Initialize(quiet=True)
        moneq.start_tag("parent")
        if os.fork() == 0:
            moneq.end_tag("parent")
            moneq.Initialize()
            with moneq.tag("child"):
                burn(first_package(), 2)
            {ending}
        assert os.wait()[1] == 0
        burn(first_package(), 15)
        time.sleep(0.01)
        moneq.end_tag("parent")
        moneq.Finalize()
        """,
        env=FAST,
    )
    summary = report()
    assert regions(summary) == joules({"parent": 17, "child": 2})
    assert (summary["complete"], summary["warnings"], result.stderr) == (True, [], "")
    assert sorted(os.listdir()) == ["program.py", "run.h5"]


@alone_and_under_mpi
def test_ranks_import_nothing_heavy_and_keep_no_descriptor(ranks):
    program(
        f"""
        before = os.listdir("/proc/self/fd")
        moneq.Initialize()
        moneq.Finalize()
        assert not {{"numpy", "h5py"}} & set(sys.modules)
        if not {ranks}:
            assert "mpi4py" not in sys.modules
            assert os.listdir("/proc/self/fd") == before
        """,
        ranks,
        env=FAST,
    )
    assert report()["complete"]


def test_the_agent_stands_apart_from_the_rank(monkeypatch):
    monkeypatch.setenv("LD_PRELOAD", "libm.so.6")
    monkeypatch.setenv("PYTHONHOME", "/nowhere")
    monkeypatch.setenv("KEPT", "yes")
    cpus = os.sched_getaffinity(0)
    with open("inherited", "w") as inherited:
        os.set_inheritable(inherited.fileno(), True)
        os.sched_setaffinity(0, {min(cpus)})
        try:
            with measuring():
                (agent,) = agents()
                environment = Path(f"/proc/{agent}/environ").read_text().split("\0")
                files = open_files(agent)
                assert os.getsid(agent) == agent
                assert os.sched_getaffinity(agent) >= os.sched_getaffinity(os.getppid())
        finally:
            os.sched_setaffinity(0, cpus)
    assert "KEPT=yes" in environment
    assert not any(variable.startswith("LD_PRELOAD") for variable in environment)
    assert any(file.startswith("socket:") for file in files)
    assert os.path.realpath("inherited") not in files


def test_the_programs_own_modules_do_not_shadow_the_agents():
    for name in ("h5py", "resource"):
        Path(f"{name}.py").write_text("raise SystemExit('the wrong module')")
    program("moneq.Initialize(); moneq.Finalize()", env=FAST)
    assert report()["complete"]


def test_the_spool_is_private(spool):
    with measuring():
        (folder,) = spool.iterdir()
        modes = {path.stat().st_mode & 0o077 for path in (folder, *folder.iterdir())}
    assert modes == {0}


def test_the_agent_keeps_to_the_chosen_cpus_and_the_rank_to_its_own(package):
    cpus = os.sched_getaffinity(0)
    with measuring(agent_cpus=max(cpus)) as run:
        package.add(7)
        assert cpu_sets(agents()) == {(max(cpus),)}
        assert os.sched_getaffinity(0) == cpus
    assert (run["energy_j"], run["warnings"]) == (joules(7), [])


def test_cpus_that_the_job_may_not_use_cost_a_warning_and_not_the_run():
    source = "moneq.Initialize(); first_package().add(7); moneq.Finalize()"
    (warning,) = messages(program(source, env=FAST | {"MONEQ_AGENT_CPUS": 8191, "MONEQ_QUIET": 1}))
    assert "none of the CPUs in MONEQ_AGENT_CPUS" in warning
    assert report()["energy_j"] == joules(7)
