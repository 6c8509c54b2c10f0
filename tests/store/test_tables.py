"""A run as pandas tables."""

import sys

import numpy as np
import pytest
from export_runs import NAMES, Clock, job, named, recorded, rough, steady, steady_node
from harness import joules
from simulation import counter

import moneq
from moneq.store.read import series, tables

pytest.importorskip("pandas")


def test_the_counted_rows_of_samples_add_up_to_the_total(built):
    samples = steady(built).to_pandas()
    assert samples[samples.counted].energy_j.sum() == joules(400)
    own = samples[samples.node == "n1"].groupby("sensor").energy_j.sum(min_count=1)
    assert own.dropna().to_dict() == joules({"package": 150, "cores": 40, "gpu": 50})


def test_a_sample_has_its_sensors_unit_and_the_energy_since_the_row_before(built):
    samples = steady(built).to_pandas("samples")
    rows = samples[(samples.node == "n0") & np.isclose(samples.time_s, 0.6)].set_index("sensor")
    assert rows.loc["package"].to_dict() == pytest.approx(
        {"node": "n0", "backend": "meter", "kind": "cpu", "unit": "J", "counted": True}
        | {"estimated": False, "time_s": 0.6, "value": 70, "peak": 200, "power_w": 200}
        | {"energy_j": 2, "gaps": 0}
    )
    assert rows.loc["gpu", ["unit", "value", "energy_j"]].tolist() == pytest.approx(["W", 50, 0.5])
    assert rows.loc["heat", ["unit", "value", "counted"]].tolist() == ["degC", 60, False]
    assert rows.loc["heat", ["power_w", "energy_j"]].isna().all()


def test_a_failed_read_and_a_reset_are_unknown_and_never_zero(built):
    clock = Clock()
    readings = {0: 0, 10: 10**6, 20: None, 30: 3 * 10**6, 40: 5, 50: 10**6 + 5}
    sensor = counter(lambda: readings[clock.now_ms])
    samples = job([recorded(built, [sensor], clock, readings)]).to_pandas()
    assert samples.energy_j.tolist() == pytest.approx(
        [np.nan, 1, np.nan, 2, np.nan, 1], nan_ok=True
    )
    assert samples.gaps.tolist() == [0, 0, 1, 0, 1, 0]


@pytest.mark.parametrize("seed", range(16))
def test_rows_add_up_to_each_sensors_sum_through_gaps_merging_and_thinning(built, seed):
    run = rough(built, seed)
    samples = run.to_pandas()
    sums = run.to_pandas("node_sensors").set_index("sensor").energy_j
    assert samples.groupby("sensor").energy_j.sum().to_dict() == joules(sums.to_dict())
    assert not (samples.energy_j < 0).any()


def test_batches_of_any_size_give_the_same_table(built, monkeypatch):
    run = steady(built)
    whole = run.to_pandas()
    monkeypatch.setattr(tables, "_BATCH_ROWS", 37)
    monkeypatch.setattr(series, "_BATCH_CELLS", 37)
    assert run.to_pandas().equals(whole)


def test_tables_have_names_in_place_of_row_numbers(built):
    run = steady(built)
    by_node = run.to_pandas("node_regions").set_index(["node", "region"]).energy_j
    assert by_node["n1"].to_dict() == joules({"solve": 100, "halo": 15, "write": 100})
    by_sensor = run.to_pandas("sensor_regions").query("counted and region == 'solve'")
    assert by_sensor.groupby("sensor").energy_j.sum().to_dict() == joules(
        {"package": 140, "gpu": 60}
    )
    assert run.to_pandas("rank_nodes").node.tolist() == ["n0", "n0", "n1", "n1"]
    assert run.to_pandas("calls").query("rank == 3").region.tolist() == ["write"]
    assert run.to_pandas("rank_regions").query("rank == 2").region.tolist() == ["solve", "halo"]
    assert run.to_pandas("nodes").energy_j.tolist() == joules([200, 200])


def test_odd_names_come_back_as_they_were(built):
    assert named(built).to_pandas("regions").name.tolist() == NAMES


def test_nodes_that_share_a_host_name_stay_apart(built):
    run = steady(built)
    run.nodes["name"] = "host"
    by_node = run.to_pandas().query("counted").groupby("node").energy_j.sum()
    assert by_node.to_dict() == joules({"host#0": 200, "host#1": 200})
    assert run.to_pandas("nodes").name.tolist() == ["host#0", "host#1"]


def test_a_lost_node_has_no_samples_and_no_energy(built):
    run = job([steady_node(built), None])
    assert set(run.to_pandas().node) == {"n0"}
    nodes = run.to_pandas("nodes")
    assert nodes.complete.tolist() == [True, False]
    assert nodes.energy_j.isna().tolist() == [False, True]
    assert all(run.to_pandas(table).columns.size for table in tables.TABLES)


def test_an_unknown_table_and_a_missing_pandas_say_what_to_do(built, monkeypatch):
    run = steady(built)
    with pytest.raises(KeyError, match=r"Use one of samples, .*regions"):
        run.to_pandas("joules")
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(moneq.Error, match=r'needs pandas.*pip install "moneq\[all\]"'):
        run.to_pandas()
