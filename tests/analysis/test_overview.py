"""The arithmetic behind the plots."""

from itertools import pairwise

import numpy as np
import pytest
from harness import joules
from page_runs import Planted, amend, job, refill, spike, steady, with_others
from seeds import seeds

from moneq.analysis.overview.envelope import envelope
from moneq.analysis.overview.outliers import spread
from moneq.analysis.overview.overview import overview
from moneq.analysis.overview.plot_lines import MAX_LINES, lines_by_unit
from moneq.analysis.spans import occupancy


def integral(view, power_w):
    return np.nansum(power_w) * (view.edges_s[-1] - view.edges_s[0]) / len(power_w)


def lines(view, unit="W"):
    return {line.title.removeprefix("meter/"): drawn for line, drawn in view.lines[unit]}


@seeds(100, quick=20)
def test_each_bin_has_the_extremes_and_the_mean_of_the_rows_that_overlap_it(seed):
    chance = np.random.default_rng(seed)
    # Whole seconds, so that rows often end right on an edge, or outside all of them.
    time_s = np.cumsum(chance.integers(1, chance.choice([2, 4, 30]), chance.integers(1, 60))) - 9.0
    edges_s = np.arange(chance.integers(2, 40)) * float(chance.choice([1, 2, 7]))
    level = chance.uniform(0, 300, (3, len(time_s)))
    level[chance.random(level.shape) < chance.choice([0, 0.3])] = np.nan
    level[:, 0] = np.nan
    peak = level + chance.uniform(0, 50, level.shape)

    expected = np.full((3, 3, len(edges_s) - 1), np.nan)
    for place, (start_s, end_s) in enumerate(pairwise(edges_s)):
        shared_s = np.diff(time_s.clip(start_s, end_s), prepend=time_s[0].clip(start_s, end_s))
        for sensor in range(3):
            if (rows := (shared_s > 0) & ~np.isnan(level[sensor])).any():
                own = level[sensor, rows]
                mean = np.average(own, weights=shared_s[rows])
                expected[:, sensor, place] = own.min(), mean, peak[sensor, rows].max()
    np.testing.assert_allclose(envelope(edges_s, time_s, level, peak), expected, rtol=1e-9)


def test_a_first_sample_counts_for_the_extremes_and_not_for_the_mean():
    level = np.array([[900.0, 100, 100]])
    low, mean, high = envelope(np.array([0.0, 1, 2]), np.array([0.0, 1, 2]), level, level)
    assert (low.tolist(), mean.tolist(), high.tolist()) == ([[100] * 2], [[100] * 2], [[900, 100]])


@seeds(20, quick=4)
def test_occupancy_is_the_time_that_spans_share_with_each_bin(seed):
    chance = np.random.default_rng(seed)
    starts_s = chance.uniform(-2, 12, 30)
    ends_s, edges_s = starts_s + chance.exponential(0.5, 30), np.linspace(0, 10, 21)
    expected = [
        (ends_s.clip(*ends) - starts_s.clip(*ends)).sum() / 0.5 for ends in pairwise(edges_s)
    ]
    assert occupancy(edges_s, starts_s, ends_s) == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("unit", ["J", "W"])
@pytest.mark.parametrize("memory", [2**20, 2**11])
def test_one_sample_on_one_node_shows_even_after_its_row_was_merged(built, unit, memory):
    quiet, spiky = steady(100, "package", "cpu", unit), Planted("package", spike(7, 900), unit=unit)
    run = job(built, [[quiet], [spiky], [quiet]], seconds=20, memory=memory)
    assert (run.streams["samples_per_row"] > 8).all() == (memory < 2**20)
    view = overview(run, most_bins=250)
    low, mean, high = lines(view)["package"]
    assert (low.min(), high.max(), view.total_w.high.max()) == pytest.approx((100, 900, 1100))
    assert view.edges_s[high.argmax()] == pytest.approx(7, abs=0.35)
    assert integral(view, mean) == joules(2000 + 8 / 3)


def test_the_total_and_the_heat_map_hold_the_energy_of_what_is_counted(built):
    package = Planted("package", lambda time_s: 100 if time_s < 1 else 300)
    core = steady(60, "core", more={"part_of": "package"})
    gpu = steady(250, "gpu", "gpu", more={"group": "gpus"})
    view = overview(job(built, [[package, core], [package, gpu]]))
    assert integral(view, view.total_w.mean) == joules(1300)
    assert [integral(view, node_w) for node_w in view.node_w] == [joules(400), joules(900)]
    assert {name: integral(view, line.mean) for name, line in lines(view).items()} == {
        "package": joules(400),
        "gpu": joules(500),
        "core": joules(120),
    }


def test_failed_reads_are_a_gap_in_the_line_and_no_dip_in_the_total(built):
    flaky = Planted("gpu", lambda time_s: None if 1 < time_s < 1.05 else 200, "gpu", "W")
    view = overview(job(built, [[steady(100), flaky]]))
    gpu_w = lines(view)["gpu"].mean
    assert view.edges_s[:-1][np.isnan(gpu_w)][[0, -1]] == pytest.approx([1, 1.05], abs=1e-3)
    assert np.array(view.total_w) == pytest.approx(300)


def test_a_region_is_marked_by_the_share_of_ranks_inside(built):
    view = overview(job(built, [[steady(100)]] * 2, calls=[("solve", 0.5, 1)]))
    (share,) = view.regions.values()
    assert (share.max(), integral(view, share)) == pytest.approx((1, 0.5))
    late = overview(amend(calls={"start_s": [0.5, 0.75]}))
    assert late.regions[0][late.edges_s.searchsorted([0.4, 0.6, 0.9])] == pytest.approx([0, 0.5, 1])


def test_a_lane_counts_each_rank_once_and_only_ranks_that_enter_its_region(built):
    job(built, [[steady(100)]] * 3, calls=[("solve", 0, 1), ("write", 1, 2)])
    # Three threads of rank 0 solve, and then rank 1 does. Only rank 2 writes.
    spans = {"start_s": [0, 0, 0.1, 0.5, 1], "end_s": [0.5, 0.5, 0.4, 1, 2]}
    view = overview(refill("calls", 5, rank=[0, 0, 0, 1, 2], region=[0, 0, 0, 0, 1], **spans))
    bins = view.edges_s.searchsorted([0.2, 0.7, 1.5])
    assert view.regions[0][bins] == pytest.approx([0.5, 0.5, 0])
    assert view.regions[1][bins] == pytest.approx([0, 0, 1])


def test_a_call_that_was_never_ended_has_a_lane_to_the_end(built):
    view = overview(job(built, [[steady(100)]], calls=[("solve", 0.5, 99)]))
    assert integral(view, view.regions[0]) == pytest.approx(1.5)


def test_nodes_are_set_against_each_other_by_what_was_measured(built):
    job(built, [[steady(100)], [steady(100)], [steady(40)]])
    found = spread(with_others(np.array([0, 0, 120.0])))
    assert (found.power_w, found.is_outlier.any()) == (pytest.approx([100] * 3), False)


def test_a_device_is_drawn_once_and_a_limit_is_no_power(built):
    on_gpu = {"device": "gpu"}
    planted = [
        steady(250, "energy", "gpu", more=on_gpu),
        steady(250, "power", "gpu", "W", on_gpu),
        steady(700, "limit", "gpu", "W", {"is_draw": False}),
    ]
    assert [line.title for line in lines_by_unit(job(built, [planted]))["W"]] == ["meter/energy"]


def test_too_many_sensors_are_pooled_and_none_loses_its_spike(built):
    cores = [steady(5, f"core-{number}") for number in range(30)]
    rails = [steady(1, f"rail-{letter}") for letter in "abcdefghijklmnop"]
    planted = [*cores, Planted("core-30", spike(1, 70, 5)), *rails, Planted("z", spike(1, 80, 1))]
    drawn = lines(overview(job(built, [planted])))
    assert len(drawn) == MAX_LINES
    assert (drawn["core-*"].high.max(), drawn["all others"].high.max()) == pytest.approx((70, 80))


@pytest.mark.parametrize(
    ("powers_w", "outliers"),
    [
        ([100, 101, 99, 100, 130, 60], [4, 5]),
        ([100, 100, 100, 100, 104], []),
        ([100, 150, 200, 250, 300], []),
        ([100, 300], []),
    ],
)
def test_an_outlier_is_far_from_the_median_in_per_cent_and_for_the_spread(
    built, powers_w, outliers
):
    found = spread(job(built, [[steady(watts)] for watts in powers_w], seconds=0.1))
    assert found.power_w == pytest.approx(powers_w)
    assert np.flatnonzero(found.is_outlier).tolist() == outliers


def test_a_row_of_the_heat_map_shows_the_oddest_of_its_nodes(built):
    powers_w = [100, 101, 140, 100, 70, 100]
    found = spread(job(built, [[steady(watts)] for watts in powers_w], seconds=0.1))
    assert (found.representatives(2), found.representatives(9)) == ([2, 4], [*range(6)])
