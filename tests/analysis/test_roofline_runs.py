"""`moneq roofline` on runs that the real sampler and writer made, and by region."""

import numpy as np
import pytest
import simulation
from export_runs import Clock, calls, job, recorded, steady
from fake_gpus import ACTIVITY, nvidia
from harness import measuring
from logs import has
from page_runs import amend, refill
from pytest import approx  # noqa: PT013
from roofline_logs import PIPES, figures, refusal, roofline, shown
from seeds import seeds

import moneq
from moneq.analysis.roofline import from_run
from moneq.analysis.roofline.peaks import GpuChoice
from moneq.analysis.roofline.region_shares import RowAttributor
from moneq.analysis.roofline.roofline import roofline as analysed
from moneq.backends.support import gpus

# FP16, FP32, FP64, tensor and DRAM, and the watts.
STENCIL, DGEMM, IDLE = (0, 0, 0.1, 0, 0.8, 200), (0, 0, 0, 0.9, 0.3, 400), (0, 0, 0, 0, 0, 50)
PHASES = calls(("step", 0, 8000), ("stencil", 0, 6000), ("dgemm", 6000, 8000))


@pytest.fixture(autouse=True)
def as_dcgm(monkeypatch):
    monkeypatch.setattr(simulation.Meter, "name", "dcgm")


def phases(ms):
    return STENCIL if ms <= 6000 else DGEMM if ms <= 8000 else IDLE


def gpu(clock, level, address="0000:07:00.0", pipes=PIPES, unit="J"):
    """`level` gives what it did in the 100 ms before a time."""

    def microjoules():
        return sum(level(ms)[5] for ms in range(100, clock.now_ms + 1, 100)) * 100_000

    def activity(place):
        value = level(clock.now_ms)[place]
        return value and round(value * 1e6)

    yield (
        gpus.draw(address, "energy", "J", microjoules, 1e-6)
        if unit == "J"
        else gpus.draw(address, "power", "W", lambda: level(clock.now_ms)[5], 1)
    )
    for place, pipe in enumerate((*PIPES, "dram")):
        if pipe in (*pipes, "dram"):
            sensor = gpus.draw(address, f"{pipe}_active", "1", lambda p=place: activity(p), 1e-6)
            yield sensor._replace(is_draw=False, group=f"{address} activity")


def node(built, tags=PHASES, level=phases, times_ms=range(0, 10_001, 100), own=(), **sizes):
    clock = Clock()
    return recorded(built, list(gpu(clock, level, **dict(own))), clock, times_ms, tags, **sizes)


def regions(found):
    return {region["name"]: region for region in found["regions"]}


def test_each_region_has_its_own_roofline_and_flops_per_joule(built):
    job([node(built)] * 2)
    found = roofline("run.h5", "--gpu", "a100-40")
    assert (found["samples"], found["dropped"], found["warnings"]) == (160, 40, [])
    assert found["memory_bound"] == approx(0.75)
    assert found["flop_per_j"] == approx((6 * 0.97e12 + 2 * 17.55e12) / 2100)
    stencil, dgemm, step = map(regions(found).get, ("stencil", "dgemm", "step"))
    assert [r["samples"] for r in (stencil, dgemm, step)] == [120, 40, 160]
    assert [r["memory_bound"] for r in (stencil, dgemm, step)] == approx([1, 0, 0.75])
    assert stencil["median_intensity"]["fp64"] == approx(0.97 / (0.8 * 1.555))
    assert dgemm["median_intensity"]["tensor"] == approx(17.55 / (0.3 * 1.555))
    assert dgemm["flop_share"] == {"fp16": 0, "fp32": 0, "fp64": 0, "tensor": 1}
    assert stencil["flop_per_j"] == approx(0.97e12 / 200)
    assert dgemm["flop_per_j"] == approx(17.55e12 / 400)
    assert step["flop_per_j"] == approx((6 * 0.97e12 + 2 * 17.55e12) / 2000)
    rows = [line.split() for line in shown("run.h5").splitlines()]
    assert next(row for row in rows if row[:1] == ["stencil"])[-2:] == ["0.970", "4.85"]


def test_long_timeline_gives_the_same_in_pieces(built, monkeypatch):
    job([node(built)])
    whole = roofline("run.h5")
    monkeypatch.setattr(from_run, "_BATCH_ROWS", 7)
    for ours, theirs in zip(roofline("run.h5")["regions"], whole["regions"], strict=True):
        assert figures(ours) == approx(figures(theirs))
        assert ours["flop_per_j"] == approx(theirs["flop_per_j"])


def test_power_gauge_serves_as_well_as_a_counter(built):
    job([node(built, level=lambda _: DGEMM, own={"unit": "W"})])
    assert roofline("run.h5")["flop_per_j"] == approx(17.55e12 / 400)


def test_blank_rows_and_an_absent_pipe_are_counted_and_told(built):
    def level(ms):
        return (0, 0, None, 0, 0.8, 200) if ms in (300, 7000) else phases(ms)

    job([node(built, level=level, own={"pipes": PIPES[1:]})])
    found = roofline("run.h5")
    assert (found["samples"], found["blank"], regions(found)["dgemm"]["blank"]) == (78, 2, 1)
    assert regions(found)["dgemm"]["flop_per_j"] == approx(17.55e12 / 400)
    assert has(found, "no fp16_active,")


def test_rows_weigh_by_the_time_that_they_cover(built):
    job([node(built, times_ms=[0, 6000, *range(6100, 8001, 100)])])
    found = roofline("run.h5")
    assert (found["samples"], found["memory_bound"]) == (21, approx(0.75))
    assert found["median_intensity"]["pseudo64"] == approx(0.97 / (0.8 * 1.555))


def test_halved_timeline_keeps_the_operations_and_says_so(built):
    job([node(built, memory=2**12)])
    found = roofline("run.h5")
    assert found["samples"] < 80
    assert found["flop_per_j"] == approx((6 * 0.97e12 + 2 * 17.55e12) / 2100)
    assert has(found, "timeline was halved", "MONEQ_MEMORY")


def test_regions_past_the_log_of_calls_are_named(built):
    ticks = [("tick", n / 2, n / 2 + 0.25) for n in range(10_001)]
    job([node(built, calls(*ticks, ("late", 6000, 8000)))])
    found = roofline("run.h5")
    assert has(found, "cut short", 'of "tick" are', "MONEQ_TAG_LIMIT")
    assert regions(found)["late"]["memory_bound"] == 0
    assert has(found, "too short", '"tick"')
    assert regions(found)["tick"]["memory_bound"] == 1


def test_each_recorded_model_has_its_own_roof(built):
    other = {"address": "0000:08:00.0"}
    run = job([node(built), node(built, own=other)])

    def under(*models):
        run.sensors["model"] = [models["08:00" in name] for name in run.sensors["name"]]
        return analysed([from_run.read(run, "run.h5")], GpuChoice())

    found = under("NVIDIA A100-SXM4-40GB", "NVIDIA H100 80GB HBM3")
    medians = {w.key.roof.name: w.median("fp64") for w in found.workloads}
    assert medians == approx({"a100-40": 9.7 / 8 / 1.555, "h100": 33.5 / 8 / 3.35})
    assert found.warnings == []
    with pytest.raises(moneq.Error, match=r'"NVIDIA L4", is not in the table.*--peaks'):
        under("NVIDIA L4", "NVIDIA L4")


@pytest.mark.parametrize("has_gpm", [pytest.param(0, marks=pytest.mark.slow), 1])
def test_activity_that_a_vendors_library_gave_has_its_roofline(rig, install, monkeypatch, has_gpm):
    install("nvml")
    install("dcgm")
    monkeypatch.setenv("MONEQ_GPU_ACTIVITY", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    for number, fp64 in enumerate((0.375, 0.01)):
        planted = ACTIVITY | {"fp64": fp64}
        nvidia(rig, number, gpm=has_gpm, model="NVIDIA A100-SXM4-80GB", **planted)
    with measuring(output="run.h5", interval="200ms"), moneq.tag("solve"):
        rig.run(1)
    found = roofline("run.h5")
    assert (found["gpus"][0]["name"], found["compute_bound"]) == ("a100-80", 1)
    assert regions(found)["solve"]["median_intensity"]["fp64"] == approx(0.75 * 9.7 / 2.039)
    assert found["flop_per_s"] == approx((0.1875 * 19.5 + 0.375 * 9.7) * 1e12)
    run = moneq.load("run.h5")
    assert found["flop_per_j"] == approx(
        found["flop_per_s"] * run.duration_s / run.energy_j, rel=0.3
    )
    assert has(found, "left out 1 GPU")


def two_gpus(built):
    """Rank 0 is in `stencil` and rank 1 in `dgemm`, and each keeps a GPU of its own busy."""
    clock, tags = Clock(), calls(("stencil", 0, 1000)) + calls(("dgemm", 0, 1000), rank=1)
    sensors = [*gpu(clock, lambda _: STENCIL), *gpu(clock, lambda _: DGEMM, "0000:08:00.0")]
    run = job([recorded(built, sensors, clock, range(0, 1001, 100), tags, ranks=2)], ranks=2)
    counters = np.flatnonzero(run.sensors["unit"] == "J")
    return refill("rank_sensors", 2, rank=[0, 1], sensor=counters, energy_j=[200, 400])


def test_a_gpus_activity_goes_to_the_regions_of_the_rank_that_owns_it(built):
    two_gpus(built)
    stencil, dgemm = map(regions(roofline("run.h5", "--gpu", "a100-40")).get, ("stencil", "dgemm"))
    assert (stencil["memory_bound"], dgemm["memory_bound"]) == (1, 0)
    assert (stencil["flop_per_j"], dgemm["flop_per_j"]) == approx((0.97e12 / 200, 17.55e12 / 400))


@pytest.mark.parametrize(
    ("others_j", "memory_bound", "words"),
    [(400, 1, "left out 1 GPU that only other jobs used"), (100, 0.5, "was not the job's")],
)
def test_other_jobs_work_on_a_gpu_is_left_out_or_told(built, others_j, memory_bound, words):
    is_second = np.isclose(two_gpus(built).node_sensors["energy_j"], 400)
    amend(node_sensors={"others_j": is_second * float(others_j)})
    found = roofline("run.h5")
    assert found["memory_bound"] == approx(memory_bound)
    assert has(found, words)


def test_run_without_activity_is_told_how_to_record_it(built):
    steady(built)
    assert "MONEQ_GPU_ACTIVITY=1" in refusal("run.h5")


@seeds(5)
def test_a_row_is_attributed_to_a_region_by_the_ranks_and_time_inside_it(built, seed):
    chance, is_inside, tags = np.random.default_rng(seed), np.zeros((4, 2, 1000), bool), []
    for rank, region in [(0, 0), (0, 1), (1, 0), (1, 1), (2, 0)]:
        for start, end in np.sort(chance.choice(1000, 8, replace=False)).reshape(-1, 2).tolist():
            is_inside[rank, region, start:end] = True
            tags += calls((str(region), start, end), rank=rank)
    job([node(built, tags, times_ms=range(0, 1001, 100), ranks=4)], ranks=4)

    def check(run, expected):
        own = RowAttributor(run)
        own.select(0)
        names, owner, row, share = own.shares(np.arange(2, 19) / 20, [0])
        found = np.zeros((2, 16))
        found[np.array(names, int)[owner], row] = share
        assert found == approx(expected.reshape(2, 20, 50).mean(2)[:, 2:18])

    is_tagged, never_enters = is_inside.any(1, keepdims=True), ~is_inside.any(2, keepdims=True)
    leaders = np.array([(is_inside & foreign).any(1).sum(0) for foreign in never_enters])
    by_rank = is_inside + (never_enters & ~is_tagged) * is_inside.sum(0) / leaders[:, None].clip(1)
    check(refill("rank_sensors", 0), by_rank.mean(0))
    for owners in ([0], [3], [1, 2]):
        check(refill("rank_sensors", len(owners), rank=owners), by_rank[owners].mean(0))
    check(amend({"split": "tagging-ranks"}, nodes={"tagging_ranks": 3}), is_inside[:3].mean(0))
