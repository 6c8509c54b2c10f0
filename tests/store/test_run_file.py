"""The file: what it holds, who can read it, and what is refused."""

import json
import os
import random
import shutil
import time
from pathlib import Path

import h5py
import numpy as np
import pytest
from harness import ROOT, TESTS, command, execute, joules, measuring, program, report
from planted import await_sample, burn

import moneq
from moneq.accounting.attribution import Split
from moneq.common.diagnostics import Code
from moneq.store.schema import TABLES, Attributes

SAMPLE = TESTS / "samples/format-1.h5"


def test_plain_h5py_finds_the_run_its_units_and_its_samples(package):
    begun = time.time()
    program(
        "moneq.Initialize(output='run.h5', interval='5ms')\n"
        "with moneq.tag('solve'): burn(first_package(), 30)\nmoneq.Finalize()",
        env={"API_TOKEN": "hunter2"},
    )
    with h5py.File("run.h5") as file:
        assert (file.attrs["format"], file.attrs["format_version"]) == ("moneq", 2)
        assert file.attrs["command"].endswith(" program.py")
        assert json.loads(file.attrs["settings"])["interval"] == {"*": 0.005}
        assert begun < file.attrs["start_unix_s"] < time.time()
        assert file["nodes"]["name"][0].decode() == os.uname().nodename
        units = dict(zip(file["regions"].dtype.names, file["regions"].attrs["units"], strict=True))
        assert (units["energy_j"], units["time_s"]) == ("J", "s")
        sensor = file["sensors"][0]
        assert (sensor["name"], sensor["refresh_s"]) == (b"package-0", 0.001)
        assert (sensor["resolution"], sensor["wraps_at"]) == pytest.approx((61.035e-6, 262143.33))
        values = file[f"timelines/{sensor['timeline']}/value"]
        assert (values[-1, 0], values.attrs["units"][0]) == (joules(30), "J")
    assert b"hunter2" not in Path("run.h5").read_bytes()


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_a_file_that_is_open_in_h5py_still_loads(mode):
    with h5py.File(shutil.copyfile(SAMPLE, "run.h5"), mode):
        assert moneq.load("run.h5").timeline("dram-0").value[-1] == joules(40)


def test_h5dump_reads_it():
    if not shutil.which("h5dump"):
        pytest.skip("needs h5dump")
    assert '"solve' in execute(["h5dump", SAMPLE]).stdout


def test_load_gives_arrays_whose_power_adds_up_across_a_gap(node, package):
    witness = node.zone("intel-rapl:1", "package-1")
    with measuring(output="run.h5"):
        burn(package, 10)
        package.set("")
        await_sample(witness)
        await_sample(witness)
        package.set(10**9 + 30 * 10**6)
    timeline = moneq.load("run.h5").timeline("package-0")
    good = ~np.isnan(timeline.value)
    assert timeline.gaps.sum() == (~good).sum() > 0
    assert np.isnan(timeline.power_w[~good]).all()
    assert (timeline.power_w[good][1:] * np.diff(timeline.time_s[good])).sum() == joules(30)


def test_a_wrong_sensor_or_node_is_answered_with_the_right_ones():
    run = moneq.load(SAMPLE)
    with pytest.raises(KeyError, match="powercap/package-0"):
        run.timeline("package")
    with pytest.raises(IndexError, match="0 to 1"):
        run.timeline("package-0", node=2)


def test_a_run_does_not_read_samples_from_a_later_run_under_its_name(package):
    with measuring(output="run.h5"):
        pass
    first = moneq.load("run.h5")
    with measuring(output="run.h5"):
        pass
    with pytest.raises(moneq.Error, match="another run"):
        first.timeline("package-0")


def edited(change):
    def make(path):
        shutil.copyfile(SAMPLE, path)
        with h5py.File(path, "r+") as file:
            change(file)

    return make


def point_nowhere(file):
    rows = file["node_sensors"][()]
    rows["node"] = 7
    file["node_sensors"][...] = rows


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda path: None, "no such file"),
        (Path.mkdir, "not a moneq file"),
        (os.mkfifo, "not a moneq file"),
        (Path.touch, "is empty"),
        (lambda path: path.write_text("time,watts\n"), "not a moneq file"),
        (lambda path: h5py.File(path, "w").close(), "not a moneq file"),
        (edited(lambda file: file.attrs.update(format=[1, 2])), "not a moneq file"),
        (lambda path: path.write_bytes(SAMPLE.read_bytes()[:5]), "truncated"),
        (lambda path: path.write_bytes(SAMPLE.read_bytes()[:2000]), "truncated"),
        (lambda path: path.write_bytes(SAMPLE.read_bytes()[:-1]), "truncated"),
        (edited(lambda file: file.attrs.update(format_version=3)), "version 3.*Upgrade"),
        (edited(lambda file: file.attrs.update(format_version="new")), "damaged"),
        (edited(lambda file: file.pop("regions")), "damaged"),
        (edited(point_nowhere), "damaged"),
    ],
)
def test_a_bad_file_is_refused_by_name(make, reason):
    make(Path("bad.h5"))
    with pytest.raises(moneq.Error, match=f"bad.h5.*{reason}") as refusal:
        moneq.load("bad.h5")
    result = command("report", "bad.h5", status=1)
    assert (result.stdout, result.stderr) == ("", f"moneq: {refusal.value}\n")


@pytest.mark.slow
def test_a_flipped_bit_never_changes_a_number_unnoticed():
    def numbers(path):
        summary = report(path)
        return [summary[key] for key in ("energy_j", "by_kind_j", "regions", "nodes")]

    chance, original, expected, refused = random.Random(1), SAMPLE.read_bytes(), numbers(SAMPLE), 0
    for _ in range(150):
        damaged = bytearray(original)
        damaged[chance.randrange(len(damaged))] ^= 1 << chance.randrange(8)
        Path("flipped.h5").write_bytes(damaged)
        try:
            assert numbers("flipped.h5") == expected
        except moneq.Error:
            refused += 1
    assert refused


def test_the_format_page_names_every_table_column_attribute_and_code():
    page = (ROOT / "docs/reference/format.md").read_text()
    names = {"format", "format_version", *Attributes._fields, *TABLES}
    names |= {column.name for table in TABLES.values() for column in table}
    names |= {one.value for one in (*Code, *Split)}
    assert [name for name in sorted(names) if f"`{name}`" not in page] == []
