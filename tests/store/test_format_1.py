"""A file of format 1 gives what it was written with, and what follows from that. No more."""

import shutil

import h5py
import numpy as np
import pytest
from harness import TESTS

import moneq
from moneq.store.read import format_1
from moneq.store.read import run as run_module
from moneq.store.schema import OPTIONAL_TABLES

SAMPLE, RECOVERED = TESTS / "samples/format-1.h5", TESTS / "samples/format-1-recovered.h5"


def test_all_that_was_measured_is_the_jobs_even_on_a_shared_node():
    run = moneq.load(RECOVERED)
    assert (run.energy_j, run.measured_j, run.others_j, run.split) == (1099, 1099, 0, [])
    np.testing.assert_equal(run.nodes["measured_j"], run.nodes["energy_j"])
    np.testing.assert_equal(run.nodes["others_j"], [0, 0, 0, np.nan])
    np.testing.assert_equal(run.node_sensors["others_j"], 0 * run.node_sensors["energy_j"])


def test_no_tree_rank_energy_or_identity_is_made_up():
    run = moneq.load(SAMPLE)
    assert not any(len(getattr(run, name)) for name in OPTIONAL_TABLES)
    assert np.isnan([*run.rank_nodes["energy_j"], *run.rank_regions["energy_j"], run.mpi_j]).all()
    assert np.isnan(run.regions["apportioned_j"]).all()
    assert (run.exit_status, run.labels, set(run.job.values())) == (None, {}, {""})
    assert (set(run.regions["kind"]), set(run.sensors["summable"])) == ({"tag"}, {True})


@pytest.mark.parametrize("slab_rows", [3, 1000])
def test_the_ranks_that_tagged_give_the_split_and_the_imbalance(monkeypatch, slab_rows):
    monkeypatch.setattr(run_module, "_SLAB_ROWS", slab_rows)
    run = moneq.load(SAMPLE)
    assert (run.nodes["tagging_ranks"].tolist(), run.split) == ([2, 2], ["tagging-ranks"])
    for number, region in enumerate(run.regions):
        own = run.rank_regions[run.rank_regions["region"] == number]
        assert region["min_time_s"] == own["time_s"].min()
        assert region["mean_time_s"] == pytest.approx(own["time_s"].mean())
        assert region["slowest_rank"] == own["rank"][own["time_s"].argmax()]


def test_its_warnings_get_their_codes_from_their_texts():
    run = moneq.load(RECOVERED)
    codes = ["node-lost", "node-shared", "estimated", "partly-metered", "left-open", "too-short"]
    assert [one.code for one in run.diagnostics] == codes
    assert [one.severity for one in run.diagnostics] == ["error"] + ["warning"] * 5
    assert [one.text for one in run.diagnostics] == run.warnings


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ('still open at the end, and closed there: "no power was measured.".', "left-open"),
        ("on n1: powercap/dram-0 was reset, so the total lacks 2 s of its energy.", "sensor-gap"),
        ("MONEQ_MEMORY='x' is not valid. Use a size. Instead, the default is used.", "setup"),
        ("line 7 was skipped.", "unknown"),
    ],
)
def test_the_earliest_phrase_gives_the_code(text, code):
    assert format_1.diagnostic(text).code == code


def test_a_file_that_lacks_a_column_of_its_own_version_is_damaged():
    with h5py.File(shutil.copy(SAMPLE, "run.h5"), "r+") as file:
        file.attrs["format_version"] = 2
    with pytest.raises(moneq.Error, match="is damaged"):
        moneq.load("run.h5")
