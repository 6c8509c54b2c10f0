"""`moneq model` on simulated runs whose power and time follow a known law."""

import json
import os
import shutil
from collections import Counter
from pathlib import Path

import h5py
import numpy as np
import pytest
import simulation
from in_process import command
from models import model_value
from simulation import MS, START_NS, Node, described, write

import moneq
from moneq.accounting.sensor import Sensor
from moneq.analysis.model.prediction import Trials, predict
from moneq.analysis.model.windows import window_rows
from moneq.backends.contract import Backend, with_defaults
from moneq.common import model_file

GHZ = (1.2, 1.6, 2.4, 2.8)


class Counters(Backend):
    name, refresh_s = "counters", 0.1


@pytest.fixture
def record(built, monkeypatch):
    """Writes a run from each node's phases. A phase has seconds, and rates or watts by name."""

    def declared(sensor, backend):
        backend = Counters() if sensor.unit == "Hz" else backend
        return with_defaults(sensor._replace(refresh_s=0.0), backend)

    monkeypatch.setattr(simulation, "with_defaults", declared)

    def bundle(phases, number, nodes, steps):
        sums, now = Counter(), dict(phases[0][1])

        def sensor(name):
            def read():
                value = now[name] if name == "frequency" else sums[name]
                return None if name in now.get("unread", ()) else round(value)

            if name in ("node", "cpu", "memory"):
                inside = "" if name == "node" or "node" not in now else "node"
                return Sensor(name, name, "J", read, 1e-6, device=name, part_of=inside)
            return Sensor(name, "cpu", "Hz", read, is_counter=name != "frequency")

        names = [name for name in now if name != "unread"]
        node, now_ns = Node(built, list(map(sensor, names)), memory=2**18), START_NS
        node.sample(now_ns)
        for seconds, values in phases:
            now.clear()
            now.update(values)
            for step in range(1, steps + 1):
                now_ns += round(seconds * 1000 * MS / steps)
                for name in names:
                    scale = 1e6 if name in ("node", "cpu", "memory") else 1
                    sums[name] += values[name] * scale * seconds / steps
                # The meter's stream is the first, and the counters' only ticks once a phase.
                for stream in node.spool.streams[: None if step == steps else 1]:
                    stream.step(now_ns, False)
        node.spool.end_ns = now_ns
        return node.bundle(described(nodes, nodes), number)

    def record_run(path, *nodes, steps=1, **facts):
        write([bundle(phases, n, len(nodes), steps) for n, phases in enumerate(nodes)])
        os.renames("run.h5", path)
        with h5py.File(path, "r+") as file:
            file.attrs.update({"run_id": path.encode().hex(), **facts})

    return record_run


def model(*words):
    return json.loads(command("model", *words, "--json").stdout)


def refusal(*words, status=1):
    return command("model", *words, status=status).stderr


def loads(seed, ghz=2.0, has_meter=False, count=20):
    """Tenths of a second. A node's meter sees 15 W more than its processor and memory draw."""
    phases = []
    for work, misses, faults in np.random.default_rng(seed).uniform(0.1, 1, (count, 3)):
        watts = {"cpu": 30 + 10 * work * ghz**2, "memory": 5 + 20 * misses}
        watts |= {"node": sum(watts.values()) + 15 + faults} if has_meter else {}
        rates = {"instructions": work * 1e9, "cache-misses": misses * 1e8, "faults": faults * 1e8}
        phases.append((0.1, watts | rates | {"frequency": ghz * 1e9}))
    return phases


def about(law):
    """A run counts whole events and microjoules, which leaves traces of other terms."""
    return pytest.approx(law, rel=1e-3, abs=0)


def main_terms(shown, law):
    assert shown["held_out_error"] < 1e-5
    return {name: shown["coefficients"].get(name) for name in law}


def test_power_per_node_comes_back_from_runs_at_several_frequencies(record):
    for n, ghz in enumerate(GHZ):
        record(f"runs/{n}.h5", loads(n, ghz), loads(n + 9, ghz), steps=10)
    shown = model("fit", "runs", "-o", "model.json")
    law = {"intercept": 35, "instructions*frequency^2": 1e-26, "cache-misses": 2e-7}
    assert main_terms(shown, law) == about(law)
    assert (shown["rows"], shown["counters"]) == (160, ["instructions", "cache-misses"])
    assert (shown["group"], shown["warnings"]) == ("run", [])
    saved = model_file.load("model.json")
    assert (saved.is_from_runs, saved.kind, saved.frequency) == (True, "total", "frequency")
    rates = {"instructions": 5e8, "cache-misses": 5e7, "frequency": 2e9}
    assert model_value(saved, rates) == pytest.approx(65, rel=1e-4)


@pytest.mark.parametrize(
    ("kind", "has_meter", "law"),
    [
        ("cpu", False, {"intercept": 30, "instructions": 4e-8}),
        ("memory", False, {"intercept": 5, "cache-misses": 2e-7}),
        ("cpu", True, {"intercept": 30, "instructions": 4e-8}),
        ("other", True, {"intercept": 15, "faults": 1e-8}),
        ("total", True, {"intercept": 50, "instructions": 4e-8, "cache-misses": 2e-7}),
    ],
)
def test_each_kind_of_power_has_its_own_model(record, kind, has_meter, law):
    record("a.h5", loads(0, has_meter=has_meter), steps=10)
    shown = model("fit", "a.h5", "--power", kind)
    assert (shown["kind"], main_terms(shown, law)) == (kind, about(law))


def test_what_an_apu_holds_is_taken_off_the_node_only_once(record):
    record("a.h5", loads(0, has_meter=True), steps=10)
    run = moneq.load("a.h5")
    # As on MI300A, the CPU's sensor then sees a part of what the GPU's does.
    apu = run.sensors["name"] == "memory"
    run.sensors["kind"][apu], run.sensors["includes"][apu] = "gpu", "cpu,memory,gpu"
    node_w, apu_w, other_w = (
        window_rows("a.h5", run, kind, ["faults"], 100)[:, 0] for kind in ("total", "gpu", "other")
    )
    assert other_w == pytest.approx(node_w - apu_w)


def test_windows_are_several_periods_of_a_slow_meter(record):
    record("a.h5", loads(0, count=80))
    shown = model("fit", "a.h5", "--linear", "--counters", "instructions,cache-misses")
    law = {"intercept": 35, "instructions": 4e-8, "cache-misses": 2e-7}
    assert (shown["rows"], shown["coefficients"]) == (20, about(law))


def test_windows_with_a_gap_in_the_power_are_left_out(record):
    phases = loads(0, count=40)
    phases[10][1]["unread"] = ["cpu"]
    record("a.h5", phases, steps=10)
    shown = model("fit", "a.h5")
    assert (shown["rows"], shown["held_out_error"] < 1e-5) == (38, True)
    assert "left out 2 of 40 rows: power is missing in 2, from a.h5." in shown["warnings"]


@pytest.mark.slow
def test_programs_are_held_out_whole_and_a_copy_of_a_run_counts_once(record):
    for n in range(4):
        record(f"runs/{n}.h5", loads(n), steps=10, command=f"./app{n % 3}")
    shutil.copy("runs/0.h5", "runs/copy.h5")
    shown = model("fit", "runs")
    assert (shown["rows"], list(shown["groups"])) == (80, ["./app0", "./app1", "./app2"])
    assert "the same run was given before" in shown["warnings"][0]
    assert len(model("fit", "runs", "--group", "run")["groups"]) == 4


def test_a_fit_says_that_its_power_is_not_the_jobs_share(record):
    record("runs/shared.h5", loads(0), steps=10, others_j=500.0)
    warnings = model("fit", "runs")["warnings"]
    assert "other programs' energy is in runs/shared.h5, as nodes were shared." in warnings
    assert not any("apportioned" in text for text in warnings)


def test_runs_that_cannot_be_fitted_are_refused_with_the_cause(record):
    record("a.h5", loads(0), steps=10)
    record("guess.h5", loads(1), estimated=True)
    record("cut.h5", loads(1), complete=False)
    record("bare.h5", [(1, {"cpu": 50, "memory": 5})])
    record("meter.h5", loads(1, has_meter=True))
    record("short.h5", loads(1, count=2))
    Path("table.csv").write_text("a,power\n1,2\n")
    os.mkdir("empty")
    for words, message in {
        "a.h5 guess.h5": "the energy of guess.h5 is an estimate",
        "a.h5 cut.h5": "cut.h5 is incomplete",
        "a.h5 bare.h5": "bare.h5 has no counters. Record the runs with MONEQ_COUNTERS=1",
        "a.h5 meter.h5": "cannot fit: the total of a.h5 is cpu + memory, and that of meter.h5",
        "short.h5": "too few rows: the fit needs 8, and has 1. Give more or longer runs",
        "a.h5 --counters cpu": '"cpu" is a voltage, current, power or energy',
        "a.h5 --counters cycles": 'a.h5 has no counter "cycles". It has "instructions"',
        "a.h5 --power gpu": "no gpu power on n0. Give --power one of total, cpu, memory",
        "a.h5 --group app": "Give --group one of run, command",
        "a.h5 table.csv": "table.csv is not a run",
        "empty": "empty has no .h5 files",
        "a.h5 -o a.h5": "a.h5 is not an earlier model, so it is kept",
    }.items():
        assert message in refusal("fit", *words.split())
    assert "is an estimate" in refusal("predict", "a.h5", "guess.h5")


@pytest.mark.slow
def test_time_follows_work_frequency_and_ranks_and_never_the_cycles(record):
    for n in range(18):
        ghz, ranks, work = GHZ[n % 3], 2 ** (n // 3 % 3), (1 + n * 7 % 5) * 1e10
        time_s = 2 + work / (ranks * ghz * 2e9)
        rates = {"instructions": work / time_s / 2, "cycles": ranks * ghz * 1e9 / 2}
        node = [(time_s, {"cpu": 50, **rates, "frequency": ghz * 1e9})]
        record(f"runs/{n}.h5", node, node, ranks=ranks, estimated=True)
    shown = model("fit", "runs", "--target", "time", "-o", "time.json")
    law = {"intercept": 2, "instructions/ranks/frequency": 0.5}
    assert main_terms(shown, law) == about(law)
    assert (shown["counters"], shown["group"], len(shown["groups"])) == (
        ["instructions"],
        "setting",
        9,
    )
    inputs = {"instructions": 8e10, "ranks": 4, "frequency": 2e9}
    assert model_value(model_file.load("time.json"), inputs) == pytest.approx(7, rel=1e-4)


def job(ghz):
    """Watts and seconds. Energy is least near 2 GHz, by 2.4% against the nearest that is run."""
    return 90 + 4.5 * ghz**3, 2 + 40 / ghz


@pytest.mark.slow
def test_prediction_at_a_fifth_frequency_is_within_5_percent_and_names_the_best(record):
    chance = np.random.default_rng(0)
    for n, ghz in enumerate(GHZ * 3):
        watts, time_s = job(ghz) * chance.normal(1, 0.02, 2)
        hertz = ghz * 1e9 * chance.normal(1, 0.001)
        record(f"runs/{n}.h5", *[[(time_s, {"cpu": watts / 2, "frequency": hertz})]] * 2)
    shown = model("predict", "runs", "--frequency", "2GHz,3400MHz")
    best, (watts, time_s) = shown["best"], job(2)
    assert (best["frequency_hz"], best["ranks"], best["nodes"]) == (2e9, 2, 2)
    found = [best["power_w"], best["time_s"], best["energy_j"]]
    assert found == pytest.approx([watts, time_s, watts * time_s], rel=0.05)
    assert [one["runs"] for one in shown["settings"]] == [3, 3, 0, 3, 3, 0]
    assert [one["extrapolated"] for one in shown["settings"]] == [False] * 5 + [True]
    result = command("model", "predict", "runs", "--frequency", "2.0", "--frequency", "3400")
    lines = result.stdout.splitlines()
    assert lines[0].startswith("Least energy: 2000 MHz on 2 ranks, with 2")
    assert [line.split()[0] for line in lines if line.endswith("extrapolated")] == ["3400"]


def noisy(seed, repeats, noise=0.02):
    ghz = np.tile(GHZ, repeats)
    watts, time_s = job(ghz) * np.random.default_rng(seed).normal(1, noise, (2, len(ghz)))
    return predict(Trials(ghz * 1e9, None, None, watts, time_s, []), [2e9], [])


@pytest.mark.slow
def test_prediction_holds_over_many_draws_of_the_noise():
    watts, time_s = job(2)
    for seed in range(100):
        prediction = noisy(seed, repeats=3)
        best = prediction.best
        assert best.frequency_hz == 2e9
        found = [best.power_w, best.time_s, best.energy_j]
        assert found == pytest.approx([watts, time_s, watts * time_s], rel=0.05)


def test_prediction_at_other_rank_counts_adds_nodes_as_the_runs_did(record):
    def law(ranks):
        return -(-ranks // 8) * 100 + 5 * ranks, 1 + 320 / ranks + 0.1 * ranks

    for ranks in (4, 8, 16, 32):
        nodes, (watts, time_s) = -(-ranks // 8), law(ranks)
        record(f"runs/{ranks}.h5", *[[(time_s, {"cpu": watts / nodes})]] * nodes, ranks=ranks)
    shown = model("predict", "runs", "--ranks", "24,64")
    new = [one for one in shown["settings"] if not one["runs"]]
    assert [(one["nodes"], one["extrapolated"]) for one in new] == [(3, False), (8, True)]
    for one in new:
        assert (one["power_w"], one["time_s"]) == pytest.approx(law(one["ranks"]), rel=1e-4)
    assert (shown["best"]["ranks"], shown["best"]["frequency_hz"]) == (8, None)


def table(*rows):
    lines = [f"{mhz},{n},{40 + n * mhz / 200},{1 + 1e5 / mhz / n}\n" for mhz, n in rows]
    Path("table.csv").write_text("".join(["clock,ranks,power,run_time\n", *lines]))


def test_corner_that_no_run_is_near_is_an_extrapolation_though_each_part_was_run():
    table((1000, 2), (1500, 2), (2000, 2), (1000, 4), (1000, 8))
    shown = model("predict", "table.csv", "--frequency", "1100")
    flags = {(s["frequency_hz"] / 1e6, s["ranks"]): s["extrapolated"] for s in shown["settings"]}
    assert (flags[1100, 4], flags[1000, 8], flags[2000, 8]) == (False, False, True)
    assert shown["best"]["extrapolated"]
    assert "is an extrapolation. Run it before you rely on it." in shown["warnings"][0]


def test_rival_within_the_error_and_too_few_settings_are_told():
    assert "may be as good" in noisy(0, repeats=1, noise=0.05).warnings[-1]
    ghz = np.array([1.2, 2.4])
    prediction = predict(Trials(ghz * 1e9, None, None, *job(ghz), []), [2e9], [])
    assert prediction.held_out_error is None
    assert "nothing to test the models on" in prediction.warnings[-1]


def test_prediction_that_the_runs_cannot_support_is_refused(record):
    table((1000, 2), (1500, 2), (2000, 2))
    assert "every run has the same rank count" in refusal("predict", "table.csv", "--ranks", "4")
    table((1000, 2), (1001, 2))
    assert "same frequency" in refusal("predict", "table.csv", "--frequency", "2GHz")
    assert "too few settings" in refusal("predict", "table.csv")
    record("a.h5", [(1, {"cpu": 50})])
    assert "MONEQ_COUNTERS=1" in refusal("predict", "a.h5", "--frequency", "2GHz")
    for flag, value in [("--frequency", v) for v in ("fast", "0", "1,8GHz", "2Hz", "nan")]:
        assert "argument --frequency" in refusal("predict", "a.h5", flag, value, status=2)
    assert "no list of ranks" in refusal("predict", "a.h5", "--ranks", "0", status=2)
