"""A program written for the original MonEQ."""

import os
from pathlib import Path

import pytest
from fake_meters import EMON_SUPPLIES, EMON_WATTS, node_card
from harness import regions, report
from toolchains import PROGRAMS, WARNINGS, compile_with, config, find_mpi

import moneq


@pytest.fixture(scope="module", params=["c", pytest.param("c++", marks=pytest.mark.slow)])
def legacy(request, tmp_path_factory):
    """Runs it on 2 ranks, and gives what it printed by label."""
    mpi, path = find_mpi(language=request.param), tmp_path_factory.mktemp("legacy") / "legacy"
    compilers = {"c": ("mpicc", "-std=gnu89"), "c++": ("mpicxx", "-DOMPI_SKIP_MPICXX")}
    compiler, option = compilers[request.param]
    flags = config("--cflags", "--libs", mpi=mpi, cache=path.parent)
    source = ["-x", request.param, PROGRAMS / "legacy.c", "-x", "none"]
    compile_with(mpi.tool(compiler), option, *WARNINGS, *source, *flags, "-o", path)

    def run(*words, **variables):
        lines = mpi.run([[path, *words]] * 2, env=variables).stdout.splitlines()
        return {label: text.split() for label, _, text in (line.partition(": ") for line in lines)}

    return run


def numbers(words):
    return pytest.approx(list(map(float, words)), abs=0.011)


def test_on_a_node_card_it_reads_the_seven_domains(legacy, rig, install):
    install("emon")
    node_card(rig)
    printed, watts = legacy(MONEQ_OUTPUT="run.h5"), list(EMON_WATTS.values())
    assert [sum(watts)] == numbers(printed["power"])
    assert [sum(watts), *watts] == numbers(printed["domains"])
    second = [own * b / (a + b) for own, (_, a, b) in zip(watts, EMON_SUPPLIES, strict=True)]
    assert [sum(watts), *second] == numbers(printed["supply 1"])
    assert [0, *watts] == numbers(printed["from supplies"])
    assert (printed["null"], printed["id and ratio"]) == (["-1.00"], ["7", "32"])
    assert printed["domain 2 has id 3"] == ["VTM", "ratio", "16"]
    assert "work loop" in printed
    assert regions(report(), "calls") == {"work loop": 4000}
    assert moneq.load("run.h5").streams["interval_s"][0] == 0.02


@pytest.mark.timing
def test_elsewhere_the_first_read_has_the_processors_and_the_memorys_power(legacy, node):
    if os.geteuid():
        pytest.skip("needs root, for perf events")
    node.processor()
    node.perf({"energy-pkg": 100, "energy-ram": 20})
    printed = legacy()
    assert list(map(float, printed["power"])) == pytest.approx([120], rel=0.2)
    domains = list(map(float, printed["domains"]))
    assert domains == pytest.approx([120, 100, 20, 0, 0, 0, 0, 0], rel=0.2)
    assert "from supplies" not in printed


@pytest.mark.parametrize("call", ["auto", "other"])
def test_with_collection_disabled_it_reads_power_and_leaves_no_file(
    legacy, rig, install, call, spool
):
    install("emon")
    node_card(rig)
    assert [sum(EMON_WATTS.values())] == numbers(legacy(call)["power"])
    assert (os.listdir(), list(spool.iterdir())) == ([], [])


def test_the_prefix_names_the_folder_unless_there_is_an_output(legacy, package):
    os.mkdir("old results")
    legacy(MonEQ_PREFIX="old results")
    (path,) = Path("old results").iterdir()
    assert path.name.startswith("moneq-legacy-")
    legacy(MonEQ_PREFIX="old results", MONEQ_OUTPUT="run.h5")
    assert (report()["complete"], len(os.listdir("old results"))) == (True, 1)
