"""Exports to OTF2, read back by `otf2-print`."""

import os
import random
import re
import resource
import shutil
import signal
from collections import defaultdict
from pathlib import Path

import pytest
from export_runs import NAMES, calls, export, first_is_quick, job, named, rough, steady, steady_node
from harness import command, execute, joules, measuring

import moneq

otf2 = pytest.importorskip("otf2")


def printed(*options):
    if not shutil.which("otf2-print"):
        pytest.skip("needs otf2-print, from Debian's otf2-tools")
    result = execute(["otf2-print", "--warnings-as-errors", *options, "out.otf2"])
    assert not result.stderr
    assert "INVALID" not in result.stdout
    return result.stdout


def last_values():
    """By metric, summed over the locations."""
    last = {}
    for location, members in re.findall(r"^METRIC +(\d+) +\d+ +(.*)", printed(), re.MULTILINE):
        for name, value in re.findall(r'\("(.*?)" <\d+>; DOUBLE; (.*?)\)', members):
            last[name, location] = float(value)
    sums = defaultdict(float)
    for (name, _), value in last.items():
        sums[name] += value
    return sums


def spans_ms():
    """Each call, from locations on which every leave is of the latest enter."""
    stacks, spans = defaultdict(list), []
    pattern = r'^(ENTER|LEAVE) +(\d+) +(\d+) +Region: "(.*)"'
    for edge, location, ticks, name in re.findall(pattern, printed(), re.MULTILINE):
        if edge == "ENTER":
            stacks[location].append((name, int(ticks) / 1e6))
        else:
            spans.append((*stacks[location].pop(), int(ticks) / 1e6))
            assert spans[-1][0] == name
    assert not any(stacks.values())
    return sorted(spans)


def test_otf2_print_shows_the_same_joules_and_calls(built):
    steady(built)
    export("out.otf2")
    energies = {"meter/package": 300, "meter/cores": 80, "meter/gpu": 100}
    assert last_values() == joules(energies | {"meter/gpu (W)": 100, "meter/heat": 120})
    assert spans_ms() == sorted([("solve", 0, 600), ("halo", 100, 200), ("write", 600, 1000)] * 2)
    definitions = printed("-G")
    assert re.search(r'Name: "MPI Rank 3" .*Parent: "node::n1"', definitions)
    assert re.search(r'Name: "meter/cores" .*"counted": false.*ACCUMULATED_START', definitions)
    assert "Global Offset: 0, Length: 1000000000" in definitions


@pytest.mark.parametrize("seed", first_is_quick(range(12)))
def test_metrics_keep_the_joules_through_gaps_merging_and_thinning(built, seed):
    run = rough(built, seed)
    export("out.otf2")
    last = last_values()
    assert last["meter/package"] + last["meter/gpu"] == joules(run.energy_j)


@pytest.mark.parametrize("seed", first_is_quick(range(3)))
def test_calls_that_overlap_are_written_so_that_they_nest(built, seed):
    chance = random.Random(seed)
    spans = [(f"r{n}", *sorted(chance.choices(range(0, 1001, 50), k=2))) for n in range(25)]
    job([steady_node(built, calls(*spans))])
    export("out.otf2")
    assert spans_ms() == sorted(spans)


def test_odd_names_stay_as_they_are(built):
    named(built)
    export("out.otf2")
    assert "two\nlines" in printed("-G")
    with otf2.reader.open("out.otf2") as trace:
        assert [region.name for region in trace.definitions.regions] == NAMES


def test_a_run_with_a_lost_node_and_no_regions_is_a_valid_trace(built):
    job([None, steady_node(built)])
    export("out.otf2")
    assert last_values()["meter/package"] == joules(150)
    assert "; incomplete" in printed("-I")


def test_an_estimate_says_so_and_has_its_date():
    with measuring(output="run.h5", backends="estimate") as summary, moneq.tag("spin"):
        sum(range(10**6))
    export("out.otf2")
    assert last_values() == joules({"estimate/job-cpu-estimate": summary["energy_j"]})
    assert re.search(r'Name: "spin".*\(estimated\)', printed("-G"))
    with otf2.reader.open("out.otf2") as trace:
        date_s = trace.definitions.clock_properties.realtime_timestamp / 1e9
    assert date_s == pytest.approx(moneq.load("run.h5").start_unix_s, abs=1e-3)


def test_an_earlier_export_is_replaced_whole(built):
    steady(built)
    export("out.otf2")
    job([steady_node(built)])
    export("out.otf2")
    assert last_values()["meter/package"] == joules(150)
    assert sorted(os.listdir("out")) == ["0.def", "0.evt"]


def foreign_trace():
    with otf2.writer.open(".", "out"):
        pass


def export_with_notes():
    export("out.otf2")
    Path("out/notes.txt").write_text("mine")


@pytest.mark.parametrize(
    "obstruct",
    [
        lambda: os.mkdir("out"),
        lambda: Path("out").write_text("a program"),
        lambda: Path("out.def").write_text("a container's recipe"),
        lambda: Path("out.otf2").write_text("no trace"),
        lambda: os.symlink("nowhere", "out"),
        foreign_trace,
        export_with_notes,
    ],
)
def test_nothing_but_an_earlier_export_is_replaced(built, capfd, obstruct):
    def contents():
        return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}

    job([steady_node(built)])
    obstruct()
    before, _ = contents(), capfd.readouterr()
    export("out.otf2", status=1)
    assert re.fullmatch(
        r"moneq: out\S* is in the way.* Give another name.\n", capfd.readouterr().err
    )
    assert contents() == before


@pytest.mark.slow
def test_a_write_that_fails_leaves_the_earlier_export(built):
    def limit_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))

    job([steady_node(built)])
    export("out.otf2")
    steady(built)
    said = command("export", "run.h5", "-o", "out.otf2", status=1, preexec_fn=limit_files).stderr
    assert re.fullmatch(r"moneq: cannot write out.otf2 \(.*\). Name another place.\n", said)
    assert last_values()["meter/package"] == joules(150)
