"""An import gives its joules to the job, the rank and the call path that spent them."""

import random
import shutil
import time
from collections import Counter
from pathlib import Path

import export_runs
import h5py
import numpy as np
import pytest
from harness import TESTS, by_rank, joules, measuring, paths, regions, report
from logs import (
    METER,
    PACKAGE,
    START_UNIX_S,
    has,
    imported,
    meter_csv,
    planted_log,
    stamp,
    steady,
    written,
)

import moneq
from moneq.accounting.sensor import Sensor
from moneq.exchange.importers.log import SensorShares

INTO = ("--into", "run.h5")
SECONDS = np.arange(-1, 12)
GPUS = [Sensor(f"gpu-{n}", "gpu", "J", device=f"gpu-{n}", part_of="node") for n in range(2)]


def on_one_node(calls, ranks=1, streams=None, shares=None):
    log = planted_log(streams or [steady(METER, 100)], calls, ["n0"] * ranks)
    log.shares["n0"] = {name: SensorShares(*own) for name, own in (shares or {}).items()}
    return log


def counter_csv(times_s, joules_so_far):
    return "time,J\n" + "".join(
        f"{stamp(t)},{1 + j}\n" for t, j in zip(times_s, joules_so_far, strict=True)
    )


def keep_calls(most, is_format_1=False):
    """Cuts the log of run.h5 to the first calls of each rank's regions, or of each rank."""
    with h5py.File("run.h5", "r+") as file:
        calls, seen = np.sort(file["calls"][:], order="end_s"), Counter()
        keys = calls[["rank"] if is_format_1 else ["rank", "region"]].tolist()
        calls = calls[[seen.update([key]) or seen[key] <= most for key in keys]]
        file["calls"].resize(calls.shape)
        file["calls"][:] = calls
        if is_format_1:
            del file["paths"]


def assert_adds_up(path):
    run = moneq.load(path)
    tree, ranks, whole = run.paths, run.rank_regions, pytest.approx(run.energy_j, rel=1e-9)
    assert run.measured_j - run.others_j == whole
    assert run.rank_nodes["energy_j"].sum() == whole
    assert tree["self_j"].sum() + run.untagged_j == whole
    assert tree["energy_j"][tree["parent"] < 0].sum() + run.untagged_j == whole

    def by_region(rows, column):
        return pytest.approx(np.bincount(rows["region"], rows[column], len(run.regions)), abs=1e-6)

    assert run.regions["self_j"] == by_region(tree, "self_j")
    assert run.regions["calls"] == by_region(tree, "calls") == by_region(ranks, "calls").expected
    assert run.regions["energy_j"] - run.regions["followed_j"] == by_region(ranks, "energy_j")
    assert all(run.regions["apportioned_j"] <= run.regions["uncertainty_j"] + 1e-9)
    assert all(run.regions["energy_j"] <= run.energy_j + 1e-6)
    own_j = np.bincount(ranks["rank"], ranks["self_j"], run.ranks)
    assert all(own_j[run.rank_nodes["rank"]] <= run.rank_nodes["energy_j"] + 1e-6)
    for name in ("regions", "paths", "nodes", "rank_nodes", "rank_regions", "rank_sensors"):
        rows = getattr(run, name)
        for column in {"energy_j", "self_j", "followed_j", "others_j"} & set(rows.dtype.names):
            assert all(rows[column] >= 0), (name, column)
    return run


def test_a_region_that_is_called_in_two_places_has_two_paths():
    calls = [(0, "setup", 0, 4), (0, "io", 1, 2), (0, "checkpoint", 5, 9), (0, "io", 6, 9)]
    summary = written(on_one_node(calls))
    assert paths(summary) == joules(
        {"setup": 400, "setup/io": 100, "checkpoint": 400, "checkpoint/io": 300}
    )
    assert paths(summary, "time_s")["checkpoint/io"] == 3
    assert (summary["split"], regions(summary, "apportioned_j")["io"]) == ([], 0)


def test_a_call_is_under_those_that_were_open_when_it_started():
    summary = written(on_one_node([(0, "a", 0, 4), (0, "b", 2, 8), (0, "c", 5, 6)]))
    assert paths(summary, "self_j") == joules({"a": 200, "a/b": 500, "b": 0, "b/c": 100})
    assert paths(summary, "calls") == {"a": 1, "a/b": 1, "b": 0, "b/c": 1}


@pytest.mark.parametrize(("names", "levels"), [(100, 64), (2, 8)])
def test_deep_calls_make_no_deeper_path_than_in_a_live_run(names, levels):
    calls = [(0, f"f{n % names}", n / 25, 10 - n / 25) for n in range(100)]
    assert max(len(row["path"]) for row in written(on_one_node(calls))["tree"]) == levels
    assert_adds_up("run.h5")


def test_threads_have_their_own_stacks_and_share_their_ranks_energy():
    summary = written(on_one_node([(0, "map", 0, 10), (0, "work", 2, 6, 1), (0, "work", 2, 4, 2)]))
    assert regions(summary) == joules({"map": 1000, "work": 400})
    assert paths(summary) == joules({"map": 600 + 200 / 3 + 100, "work": 400 / 3 + 100})
    assert summary["split"] == ["threads"]


def test_ranks_in_no_region_follow_only_into_regions_that_they_never_enter():
    calls = [(0, "solve", 0, 5), (0, "sync", 6, 8), *((rank, "sync", 9, 9) for rank in (1, 2))]
    summary = written(on_one_node(calls, ranks=4))
    assert regions(summary) == joules({"solve": 500, "sync": 100})
    assert regions(summary, "followed_j") == joules({"solve": 375, "sync": 50})
    assert regions(summary, "apportioned_j") == joules({"solve": 0, "sync": 100})
    assert (by_rank(summary), summary["split"]) == (joules([250] * 4), ["equal", "followed"])
    sync = next(region for region in summary["regions"] if region["name"] == "sync")
    assert [sync[key] for key in ("min_time_s", "mean_time_s", "slowest_rank")] == [0, 2 / 3, 0]


def test_an_imported_gpu_goes_to_the_rank_that_had_it_in_the_run():
    shares = {"gpu-0": (400, 0, {0: 400}), "gpu-1": (60, 0, {1: 60})}
    streams = [steady(GPUS[0], 40), steady(GPUS[1], 6)]
    written(on_one_node([(0, "train", 0, 10), (1, "load", 0, 10)], 2, streams, shares))
    rows = [f"{stamp(t)}, {gpu}, {w}\n" for t in SECONDS for gpu, w in enumerate((50, 10))]
    summary = imported("timestamp, index, power.draw [W]\n" + "".join(rows), *INTO)
    assert regions(summary) == joules({"train": 400, "load": 60})
    assert by_rank(summary) == joules([400, 60])
    run = assert_adds_up("out.h5")
    shown = run.sensor_regions[run.sensor_regions["sensor"] >= 2]
    assert shown["energy_j"].tolist() == joules([0, 500, 100, 0])


def test_what_a_meter_adds_to_the_runs_gpus_is_shared_equally():
    shares = {"gpu-0": (400, 0, {0: 400}), "gpu-1": (100, 40, {1: 60})}
    streams = [steady(GPUS[0], 40), steady(GPUS[1], 10)]
    written(on_one_node([(0, "train", 0, 10), (1, "load", 0, 10)], 2, streams, shares))
    summary = imported(meter_csv(SECONDS, 70), *INTO)
    assert regions(summary) == joules({"train": 500, "load": 160})
    assert (summary["others_j"], summary["split"]) == (joules(40), ["equal"])


def test_a_meter_on_a_shared_node_gives_the_job_and_its_ranks_the_runs_shares():
    calls, shares = [(0, "solve", 0, 10), (1, "wait", 0, 10)], {0: 150, 1: 50}
    log = on_one_node(calls, 2, [steady(PACKAGE, 50)], {"package-0": (500, 300, shares)})
    log.split = {"other-jobs", "cpu-time"}
    written(log)
    summary = imported(meter_csv(SECONDS, 200), *INTO)
    assert [summary[key] for key in ("measured_j", "others_j")] == joules([2000, 1200])
    assert summary["by_kind_j"] == joules({"cpu": 200, "other": 600})
    assert (
        regions(summary) == regions(summary, "apportioned_j") == joules({"solve": 600, "wait": 200})
    )
    run = assert_adds_up("out.h5")
    assert (run.split, run.nodes["shared"].tolist()) == (["other-jobs", "cpu-time"], [True])
    assert run.node_sensors[["counted", "splits"]].tolist() == [(False, True), (True, False)]
    assert sorted(run.rank_sensors["energy_j"]) == joules([50, 150, 200, 600])


def test_a_meter_of_one_node_adds_up_with_what_the_sampler_gave_the_other(built):
    export_runs.steady(built)
    summary = imported("t_s,W\n0,600\n0.5,600\n1,600\n", *INTO, "--offset", "0", "--node", "1")
    assert by_rank(summary) == joules([100, 100, 300, 300])
    assert paths(summary) == joules({"solve": 100 + 360, "solve/halo": 15 + 60, "write": 100 + 240})
    assert_adds_up("out.h5")


def test_an_import_keeps_what_describes_the_run_and_lists_its_sources(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "42")
    with measuring(output="run.h5", quiet=True, labels={"n": 512}) as before, moneq.tag("all"):
        pass
    times_s = moneq.load("run.h5").start_unix_s - START_UNIX_S + np.arange(-1, 60)
    Path("logs").mkdir()
    for name in ("first.csv", "second.csv"):
        Path("logs", name).write_text(meter_csv(times_s, 100))
        summary = imported(Path("logs", name), *INTO)
        Path("out.h5").rename("run.h5")
    assert (summary["labels"], summary["job"]["id"]) == ({"n": "512"}, "42")
    for key in ("cpu_time_s", "cpus"):
        assert by_rank(summary, key) == by_rank(before, key)
    sources = [("first.csv", "meter", "meter"), ("second.csv", "meter", "meter-2")]
    assert moneq.load("run.h5").sources.tolist() == sources


def test_a_hot_tag_that_fills_the_log_costs_later_regions_nothing():
    edges_s = []
    with measuring(output="run.h5", quiet=True, tag_limit=50, scope="node"):
        for name, inner_calls in (("setup", 500), ("solve", 500), ("output", 0)):
            with moneq.tag(name):
                time.sleep(0.02)
                edges_s.append(time.time() - START_UNIX_S)
                for _ in range(inner_calls):
                    with moneq.tag("inner"):
                        pass
                time.sleep(0.01)
                edges_s.append(time.time() - START_UNIX_S)
                time.sleep(0.02)
    run = moneq.load("run.h5")
    logged = Counter(run.regions["name"][run.calls["region"]])
    assert logged == {"setup": 1, "solve": 1, "output": 1, "inner": 47}
    times_s = run.start_unix_s - START_UNIX_S + np.arange(-0.1, run.duration_s + 0.1, 0.005)
    so_far_j = np.interp(times_s, edges_s, [0, 0, 0, 800, 800, 1000])
    summary = imported(counter_csv(times_s, so_far_j), *INTO)
    for found in (regions(summary), paths(summary)):
        assert [found[name] for name in ("setup", "solve", "output")] == joules([0, 800, 200])
    assert paths(summary, "calls")["solve/inner"] == 500
    assert has(summary, 'only its first calls of "inner",')
    assert_adds_up("out.h5")


def test_unlogged_calls_get_the_power_of_their_own_paths_and_are_followed():
    steps = [(0, "step", t, t + 0.075) for t in np.arange(1, 6, 0.1)]
    kernels = [(0, "kernel", t + 0.01, t + 0.06) for _, _, t, _ in steps]
    writes = [(0, "write", t, t + 0.02) for t in np.arange(6, 10, 0.1)]
    calls = [*steps, *kernels, *writes, (0, "solve", 1, 6), (0, "output", 6, 10)]
    written(on_one_node(calls, 2, [steady(PACKAGE, 10)]))
    times_s = np.linspace(0, 10, 1001)
    text = counter_csv(times_s, np.interp(times_s, [0, 1, 6, 10], [0, 20, 820, 1020]))
    exact = imported(text, *INTO)
    keep_calls(5)
    summary = imported(text, *INTO)
    assert paths(exact)["solve/step/kernel"] == joules(400)
    assert paths(summary) == joules(paths(exact))
    assert regions(summary, "followed_j") == joules(regions(exact, "followed_j"))
    doubts = regions(summary, "uncertainty_j")
    assert (doubts["kernel"], doubts["write"]) == pytest.approx((360, 35), rel=0.01)
    assert doubts["solve"] == pytest.approx(0, abs=1)


def test_a_file_of_format_1_takes_a_meter_and_keeps_its_own_joules():
    shutil.copy(TESTS / "samples" / "format-1.h5", "run.h5")
    before, run = report(), moneq.load("run.h5")
    times_s = run.start_unix_s - START_UNIX_S + np.arange(-1, run.duration_s + 2)
    summary = imported(meter_csv(times_s, 5000), *INTO, "--node", 0)
    first, *others = [node["energy_j"] for node in summary["nodes"]]
    assert first == joules(5000 * run.nodes["duration_s"][0])
    assert others == [node["energy_j"] for node in before["nodes"][1:]]
    assert regions(summary, "calls") == regions(before, "calls")
    assert sum(by_rank(summary)) == joules(summary["energy_j"])
    assert sum(paths(summary, "self_j").values()) == joules(
        summary["energy_j"] - summary["untagged_j"]
    )


def random_calls(rng, ranks):
    """Calls that start and end on whole seconds, and may overlap in any way."""
    calls = []
    for rank in range(ranks):
        names = rng.sample("abcde", rng.randint(1, 4))
        for _ in range(rng.choice([0, 3, 12]) if rank else 6):
            start = rng.randrange(20)
            end = min(start + rng.randrange(8), 20)
            calls.append((rank, rng.choice(names), start, end, rng.choice([0, 0, 1, 2])))
    return calls


def walked(calls, weights, watts):
    """Returns each region's energy and self energy, by the rules for one second after another."""
    energy_j, self_j = Counter(), Counter()

    def give(amount_j, open_calls):
        innermost = {call[4]: call[1] for call in open_calls}
        energy_j.update(dict.fromkeys({call[1] for call in open_calls}, amount_j))
        for name in innermost.values():
            self_j[name] += amount_j / len(innermost)

    ordered = sorted(calls, key=lambda call: (-call[2], call[3]))[::-1]
    for second, power_w in enumerate(watts):
        now = [call for call in ordered if call[2] <= second < call[3]]
        for rank, weight in enumerate(weights):
            entered = {call[1] for call in calls if call[0] == rank}
            led = [c for c in now if c[0] == rank] or [c for c in now if c[1] not in entered]
            for leader in (leaders := {call[0] for call in led}):
                give(power_w * weight / len(leaders), [c for c in led if c[0] == leader])
    return energy_j, self_j


@pytest.mark.parametrize("seed", range(12))
def test_random_ranks_threads_and_devices_match_a_walk_through_every_second(seed):
    rng = random.Random(seed)
    calls = random_calls(rng, ranks := rng.randint(1, 5))
    streams, shares, expected = [], {}, [Counter(), Counter()]
    for sensor in (PACKAGE, *GPUS):
        watts = [rng.uniform(10, 200) for _ in range(20)]
        streams.append(("n0", sensor, np.arange(21), np.cumsum([1, *watts])))
        owners = {rank: rng.random() for rank in rng.sample(range(ranks), rng.randint(1, ranks))}
        others = rng.choice([0, rng.random()])
        shares[sensor.name] = sum(owners.values()) + others, others, owners
        weights = [owners.get(rank, 0) / shares[sensor.name][0] for rank in range(ranks)]
        for sums, more in zip(expected, walked(calls, weights, watts), strict=True):
            sums.update(more)
    summary = written(on_one_node(calls, ranks, streams, shares))
    for key, sums in zip(("energy_j", "self_j"), expected, strict=True):
        assert regions(summary, key) == joules({name: sums[name] for name in regions(summary)})
    assert_adds_up("run.h5")


@pytest.mark.parametrize("seed", range(12))
def test_sums_add_up_whatever_a_run_logged_and_whatever_is_imported(seed):
    rng = random.Random(seed)
    hosts = [f"n{rng.randrange(2)}" for _ in range(4)] + ["n0", "n1"]
    calls = random_calls(rng, len(hosts))

    def stream(sensor, host):
        return host, sensor, np.arange(21), np.cumsum([rng.uniform(10, 200) for _ in range(21)])

    written(planted_log([stream(PACKAGE, "n0"), stream(PACKAGE, "n1")], calls, hosts))
    keep_calls(rng.choice([1, 2, 5]), is_format_1=seed % 4 == 0)
    more = [(rank, name.upper(), *rest) for rank, name, *rest in random_calls(rng, 2)]
    streams = [stream(rng.choice([METER, GPUS[0]]), host) for host in ("n0", "n1")[: 1 + seed % 2]]
    written(planted_log(streams, more * (seed % 3 == 0), hosts), "out.h5", "run.h5")
    assert_adds_up("out.h5")
