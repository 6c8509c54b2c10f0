"""Planted energy through the real sampler, mpiexec and HDF5."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from harness import (
    MPI_PRELUDE,
    PRELUDE,
    SUPPORT,
    agents,
    command,
    counted,
    execute,
    joules,
    launch,
    program,
    regions,
    report,
    sensors,
)
from planted import DRAM_RANGE_UJ, PACKAGE_RANGE_UJ, Node

import moneq


def plant_two_socket_node(root):
    """Every counter is about to wrap, and package 0 and its DRAM each show up twice."""
    node = Node(root)
    for socket in (0, 1):
        node.zone(f"intel-rapl:{socket}", f"package-{socket}", PACKAGE_RANGE_UJ - 150_000_000)
        dram = f"intel-rapl:{socket}/intel-rapl:{socket}:0"
        node.zone(dram, "dram", DRAM_RANGE_UJ - 10_000_000, DRAM_RANGE_UJ)
        node[f"intel-rapl:{socket}:0"].folder.symlink_to(dram)
    node.zone("intel-rapl:0:1", "core")
    node.zone("intel-rapl-mmio:0", "package-0")
    node.zone("intel-rapl:2", "psys")


@pytest.mark.every_python
def test_planted_energy_comes_back_from_two_nodes_through_wraps_and_duplicates(spool):
    for number in (0, 1):
        plant_two_socket_node(f"node{number}")
    result = program(
        """
        node = Node(f"node{comm.rank // 2}")
        os.environ["MONEQ_SYSROOT"] = str(node.root)
        scale = 1 + comm.rank // 2

        def phase(joules):
            comm.Barrier()
            if comm.rank % 2 == 0:
                burn(node["intel-rapl:0"], joules * scale)
                for repeat in ("intel-rapl-mmio:0", "intel-rapl:0:1", "intel-rapl:2"):
                    node[repeat].add(joules * scale)
                burn(node["intel-rapl:1"], joules * scale)
                burn(node["intel-rapl:0:0"], joules * scale / 4)
                burn(node["intel-rapl:1:0"], joules * scale / 4)
                time.sleep(0.05)
            comm.Barrier()

        moneq.Initialize(output="run.h5")
        phase(8)
        with moneq.tag("solve"):
            phase(40)
            for _ in range(2):
                with moneq.tag("inner"):
                    phase(100)
        with moneq.tag("output"):
            phase(20)
        assert moneq.Finalize() == os.path.abspath("run.h5")
        """,
        ranks=4,
        nodes=2,
    )

    # A phase of E joules puts 2.5 E on node 0, and twice that on node 1.
    summary = report()
    assert summary["energy_j"] == joules(268 * 7.5)
    assert summary["untagged_j"] == joules(8 * 7.5)
    assert summary["by_kind_j"] == {"cpu": joules(268 * 6), "memory": joules(268 * 1.5)}
    assert regions(summary) == joules({"solve": 1800, "inner": 1500, "output": 150})
    assert regions(summary, "self_j") == joules({"solve": 300, "inner": 1500, "output": 150})
    assert regions(summary, "calls") == {"solve": 4, "inner": 8, "output": 4}
    assert [node["energy_j"] for node in summary["nodes"]] == joules([670, 1340])
    assert counted(sensors(summary, 1)) == ["dram-0", "dram-1", "package-0", "package-1"]
    assert sensors(summary, 1)["core-0"]["energy_j"] == joules(536)
    assert (summary["complete"], summary["estimated"], summary["ranks"]) == (True, False, 4)
    assert summary["warnings"] == summary["missing"] == []

    run = moneq.load("run.h5")
    assert run.rank_nodes[["rank", "node"]].tolist() == [(0, 0), (1, 0), (2, 1), (3, 1)]
    assert run.timeline("dram-1", node=1).value[-1] == joules(134)
    by_sensor = {
        (row["node"], run.sensors["name"][row["sensor"]], run.regions["name"][row["region"]]): row
        for row in run.sensor_regions
    }
    assert by_sensor[1, "dram-0", "inner"]["energy_j"] == joules(100)
    assert by_sensor[0, "package-1", "solve"]["self_j"] == joules(40)
    assert len(run.sensors) == len(summary["nodes"][0]["sensors"]), "alike nodes share tables"

    assert result.stdout == ""
    assert result.stderr.count("2010 J (cpu + memory)") == 1
    assert not agents()
    assert not list(spool.iterdir())
    assert sorted(os.listdir()) == ["node0", "node1", "program.py", "run.h5"]


@pytest.mark.slow
def test_four_ranks_count_their_node_once(package):
    program(
        """
        from harness import agents
        moneq.Initialize(output="run.h5")
        if comm.rank == 3:
            assert len(agents()) == 1
            burn(first_package(), 2000)
        moneq.Finalize()
        """,
        ranks=4,
    )
    assert report()["energy_j"] == joules(2000)


def test_ranks_in_no_region_follow_one_that_is_whatever_they_tag_at_other_times(package):
    program(
        """
        def phase(joules):
            comm.Barrier()
            if comm.rank == 0:
                burn(first_package(), joules)
            comm.Barrier()

        moneq.Initialize(output="run.h5")
        if comm.rank == 1:
            moneq.start_tag("early")
        phase(100)
        if comm.rank == 1:
            moneq.end_tag("early")
        if comm.rank == 2:
            moneq.start_tag("late")
        phase(60)
        if comm.rank == 2:
            moneq.end_tag("late")
        moneq.Finalize()
        """,
        ranks=3,
    )
    summary = report()
    assert regions(summary) == joules({"early": 100, "late": 60})
    assert summary["untagged_j"] == joules(0)


def test_a_program_that_tags_on_one_rank_gets_the_whole_node(package):
    program(
        """
        moneq.Initialize(output="run.h5")
        if comm.rank == 1:
            with moneq.tag("only"):
                burn(first_package(), 120)
        moneq.Finalize()
        """,
        ranks=2,
    )
    assert regions(report()) == joules({"only": 120})


def test_time_is_the_slowest_ranks(package):
    program(
        """
        moneq.Initialize(output="run.h5")
        with moneq.tag("wait"):
            time.sleep(0.05 + 0.25 * comm.rank)
        moneq.Finalize()
        """,
        ranks=2,
    )
    times = moneq.load("run.h5").rank_regions["time_s"]
    assert times[0] >= 0.05
    assert regions(report(), "time_s")["wait"] == times[1] >= 0.3


def test_nodes_with_different_sensors_share_a_file_and_say_which_is_estimated():
    Node("node0").zone("intel-rapl:0", "package-0")
    Node("node1")
    program(
        """
        os.environ["MONEQ_SYSROOT"] = f"node{comm.rank}"
        moneq.Initialize(output="run.h5")
        assert moneq.read().estimated == (comm.rank == 1)
        if comm.rank == 0:
            burn(first_package(), 50)
        moneq.Finalize()
        """,
        ranks=2,
        nodes=2,
    )
    summary = report()
    assert summary["estimated"]
    assert [node["estimated"] for node in summary["nodes"]] == [False, True]
    assert summary["nodes"][0]["energy_j"] == joules(50)
    assert summary["warnings"][0].startswith(f"on {os.uname().nodename}: no power was measured")


def test_a_given_communicator_is_measured_alone_and_its_messages_stay_the_programs(package):
    program(
        """
        part = comm.Split(comm.rank // 2)
        if comm.rank < 2:
            pending = part.irecv(source=MPI.ANY_SOURCE, tag=MPI.ANY_TAG)
            for name in ("first.h5", "run.h5"):
                moneq.initialize(part, output=name)
                with moneq.tag(name):
                    part.Barrier()
                moneq.finalize()
            assert not pending.test()[0]
            part.Barrier()
            part.send("mine", 1 - part.rank)
            assert pending.wait() == "mine"
        """,
        ranks=3,
    )
    assert report()["ranks"] == 2
    assert regions(report("first.h5"), "calls") == {"first.h5": 2}
    assert regions(report(), "calls") == {"run.h5": 2}


@pytest.mark.slow
def test_bundles_larger_than_a_round_arrive_whole(package):
    program(
        """
        moneq.Initialize(output="run.h5", tag_limit=400_000)
        for _ in range(400_000 - comm.rank):
            moneq.start_tag("call"); moneq.end_tag("call")
        moneq.Finalize()
        """,
        ranks=3,
        nodes=3,
    )
    calls = moneq.load("run.h5").calls
    assert np.bincount(calls["rank"]).tolist() == [400_000, 399_999, 399_998]
    assert (np.diff(calls["start_s"][calls["rank"] == 1]) > 0).all()


@pytest.mark.slow
def test_a_wide_job_keeps_every_node_and_its_report_shows_the_extremes():
    for number in range(17):
        Node(f"node{number}").zone("intel-rapl:0", "package-0")
    program(
        """
        os.environ["MONEQ_SYSROOT"] = f"node{comm.rank}"
        moneq.Initialize(output="run.h5", memory="64K")
        for number in range(2000):
            with moneq.tag(f"part {(number + comm.rank) % 2000}"):
                number or burn(first_package(), 100 + comm.rank)
        moneq.Finalize()
        """,
        ranks=17,
        nodes=17,
    )
    run = moneq.load("run.h5")
    assert run.nodes["energy_j"].tolist() == joules(list(range(100, 117)))
    assert len(run.node_regions) == len(run.rank_regions) == 17 * 2000
    assert regions(report())["part 16"] == joules(116)
    sections = command("report", "run.h5").stdout.split("\n\n")
    (node_table,) = (section for section in sections if "other node" in section)
    assert all(text in node_table for text in ("116.0 J", "100.0 J", "1 other node"))
    assert "108.0 J" not in node_table


def test_a_wall_clock_that_is_off_is_recorded_and_moves_no_sample(package, built):
    program(
        """
        os.environ["PLANTED_WALL_S"] = str(comm.rank * 90)
        moneq.Initialize(output="run.h5")
        moneq.Finalize()
        """,
        env={"LD_PRELOAD": built("wall clock")},
        ranks=3,
        nodes=3,
    )
    nodes = moneq.load("run.h5").nodes
    assert (abs(nodes["clock_offset_s"] - [0, 90, 180]) <= nodes["clock_error_s"] + 1e-3).all()
    assert (abs(nodes["start_s"]) < 10).all()


def test_nodes_that_booted_at_different_times_share_one_time_axis(package):
    unshare = [shutil.which("unshare") or "false", "--time", "--fork", "--monotonic"]
    if subprocess.run([*unshare, "1", "true"], capture_output=True).returncode:
        pytest.skip("needs the right to make a time namespace")
    Path("program.py").write_text(
        f"{PRELUDE}{MPI_PRELUDE}moneq.Initialize(output='run.h5')\n"
        "with moneq.tag('meet'): comm.Barrier()\nmoneq.Finalize()\n"
    )
    (mpiexec, *_), split = launch(4, nodes=4)
    words = [mpiexec]
    for uptime_s in (1000, 5000, 0, 90000):
        words += ["-n", "1", *unshare, str(uptime_s), sys.executable, "program.py", ":"]
    execute(words[:-1], env={"PYTHONPATH": SUPPORT, **split})

    run = moneq.load("run.h5")
    slack_s = 2 * run.nodes["clock_error_s"].max()
    assert run.calls["start_s"].max() <= run.calls["end_s"].min() + slack_s
    assert (abs(run.nodes["clock_offset_s"]) <= run.nodes["clock_error_s"] + 1e-3).all()
