"""Whose energy it is, on the simulated clock: ranks, devices, threads, paths and other jobs."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
from simulation import MS, START_NS, Node, counter, write

from moneq.accounting.ownership import Owners
from moneq.accounting.sensor import Sensor

TICK_NS = 10 * MS
SEEDS = [*range(8), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(8, 60))]


class Job:
    """A node whose sensors draw what each tick says. A name tells a sensor's kind."""

    def __init__(self, built, names=("package",), ranks=1, **more):
        self.now_ns, self._joules = START_NS, dict.fromkeys(names, 1000.0)
        self.node = Node(built, list(map(self._sensor, names)), ranks, **more)
        self._columns = dict(zip(names, self.node.spool.columns, strict=True))
        self.node.spool.timers.step_load(START_NS, {})
        self.node.sample(START_NS)

    def _sensor(self, name):
        def read():
            return round(self._joules[name] * 1e6)

        if name == "package":
            return counter(read)
        return Sensor(name, name.partition("-")[0], "J", read, 1e-6, device=name, group=name)

    def own(self, name, ranks, **more):
        column = self._columns[name]
        column.stream.set_owners(column.number, Owners(dict.fromkeys(ranks, 1.0), **more))

    def start(self, index, *names):
        for name in names:
            self.node.tag(index, name, True, self.now_ns)

    def end(self, index, *names):
        for name in names:
            self.node.tag(index, name, False, self.now_ns)

    def draw(self, joules, busy=(), others=0.0, ticks=1):
        """Takes samples. `busy` has the threads that each rank uses, and `others` the rest."""
        for _ in range(ticks):
            self.now_ns += TICK_NS
            for name, more in (joules if isinstance(joules, dict) else {"package": joules}).items():
                self._joules[name] += more / ticks
            cpu_ns = {rank: round(threads * TICK_NS) for rank, threads in enumerate(busy)}
            self.node.spool.timers.step_load(self.now_ns, cpu_ns, round(others * TICK_NS))
            self.node.sample(self.now_ns)

    def run(self):
        self.node.spool.end_ns = self.now_ns
        run = write([self.node.bundle()])
        check_sums(run)
        return run


def check_sums(run):
    total = pytest.approx(run.energy_j, abs=1e-9)
    assert run.rank_nodes["energy_j"].sum() == total
    assert run.paths["self_j"].sum() + run.untagged_j == total
    assert run.regions["self_j"].sum() + run.untagged_j == total
    assert sum(run.by_kind_j.values()) == total
    assert run.energy_j + run.others_j == pytest.approx(run.measured_j)
    rows = run.rank_regions
    entered_j = np.bincount(rows["region"], rows["energy_j"], len(run.regions))
    assert entered_j + run.regions["followed_j"] == pytest.approx(run.regions["energy_j"])
    assert (rows["energy_j"] <= run.rank_nodes["energy_j"][rows["rank"]] + 1e-9).all()
    for table in (run.regions, run.paths, rows):
        assert (table["energy_j"] + 1e-9 >= table["self_j"]).all()
        assert (table["self_j"] >= 0).all()
    assert min(run.others_j, *run.rank_nodes["energy_j"], *run.rank_sensors["energy_j"]) >= 0


def regions(run, column="energy_j"):
    return dict(run.regions[["name", column]].tolist())


def paths(run, column="self_j"):
    names = []
    for parent, region in run.paths[["parent", "region"]].tolist():
        names.append((f"{names[parent]}/" if parent >= 0 else "") + run.regions["name"][region])
    return dict(zip(names, run.paths[column].tolist(), strict=True))


def test_a_rank_that_computes_beside_one_that_sleeps_gets_three_quarters(built):
    job = Job(built, ranks=2)
    job.own("package", [], threads=2)
    job.start(0, "solve")
    job.start(1, "wait")
    job.draw(100, busy=[1, 0], ticks=5)
    run = job.run()
    assert regions(run) == pytest.approx({"solve": 75, "wait": 25})
    assert regions(run, "apportioned_j") == pytest.approx({"solve": 25, "wait": 25})
    assert run.rank_nodes["cpu_time_s"] == pytest.approx([0.05, 0])
    assert run.split == ["cpu-time"]


def test_the_worked_example_of_the_docs(built):
    job = Job(built, ["package", "gpu-0"], ranks=2)
    job.own("package", [], threads=2)
    job.own("gpu-0", [0])
    job.start(0, "solve")
    job.start(1, "solve")
    job.draw({"package": 600, "gpu-0": 900}, busy=[1, 1], ticks=3)
    job.end(1, "solve")
    job.start(1, "wait")
    job.draw({"package": 260, "gpu-0": 600}, busy=[1, 0], ticks=2)
    job.end(0, "solve")
    job.end(1, "wait")
    job.start(0, "output")
    job.draw({"package": 130, "gpu-0": 50}, busy=[1, 0])
    run = job.run()
    assert regions(run) == pytest.approx({"solve": 2295, "wait": 65, "output": 180})
    assert run.rank_nodes["energy_j"] == pytest.approx([2142.5, 397.5])
    assert regions(run, "apportioned_j") == pytest.approx({"solve": 65, "wait": 65, "output": 0})


def test_each_gpu_goes_to_its_owner_with_no_doubt_of_the_split(built):
    job = Job(built, ["gpu-0", "gpu-1"], ranks=2)
    for rank, name in enumerate(["train", "load"]):
        job.own(f"gpu-{rank}", [rank])
        job.start(rank, name)
    job.draw({"gpu-0": 400, "gpu-1": 60}, busy=[0, 1], ticks=50)
    run = job.run()
    assert regions(run) == pytest.approx({"train": 400, "load": 60})
    assert (run.regions["uncertainty_j"] < 0.05 * run.regions["energy_j"]).all()
    assert run.rank_sensors[["rank", "sensor"]].tolist() == [(0, 0), (1, 1)]


def test_a_gpu_follows_its_owner_into_another_ranks_region(built):
    job = Job(built, ["gpu-0"], ranks=2)
    job.own("gpu-0", [1])
    job.start(0, "step", "inner")
    job.draw({"gpu-0": 70})
    assert paths(job.run()) == pytest.approx({"step": 0, "step/inner": 70})


def test_ranks_follow_only_into_regions_that_they_never_enter(built):
    job = Job(built, ranks=2)
    job.start(0, "solve")
    job.draw(100)  # Rank 1 is only late.
    job.start(0, "io")
    job.draw(40)
    job.end(0, "io")
    job.start(1, "solve")
    job.draw(10)
    run = job.run()
    assert regions(run) == pytest.approx({"solve": 80, "io": 40})
    assert paths(run) == pytest.approx({"solve": 60, "solve/io": 20, "io": 20})
    assert (run.untagged_j, regions(run, "followed_j")["io"]) == pytest.approx((50, 20))


def test_a_rank_follows_several_others_alike(built):
    job = Job(built, ranks=3)
    job.start(0, "a")
    job.start(1, "b")
    job.draw(90)
    assert regions(job.run()) == pytest.approx({"a": 45, "b": 45})


def test_a_meters_parts_shape_it_and_go_to_their_owners(built):
    job = Job(built, ["gpu-0", "node"], ranks=2)
    job.own("gpu-0", [0])
    job.start(0, "train")
    job.start(1, "load")
    job.draw({"gpu-0": 300, "node": 400}, ticks=4)
    run = job.run()
    assert (run.energy_j, regions(run)) == (400, pytest.approx({"train": 350, "load": 50}))


def test_a_meter_that_updates_rarely_does_not_blur_what_its_parts_resolve(built):
    job = Job(built, ["package", "node"])
    for _ in range(2):
        for step in range(100):
            name, joules = ("hot", 2.0) if step % 10 < 5 else ("cold", 0.5)
            job.start(0, name)
            # It shows the second's 125 J of the package, and 50 J more, in one step.
            job.draw({"package": joules, "node": 175 * (step == 99)}, ticks=1)
            job.end(0, name)
    run = job.run()
    assert run.energy_j == pytest.approx(350)
    assert regions(run) == pytest.approx({"hot": 250, "cold": 100}, rel=0.02)


def test_a_gpu_of_others_is_measured_but_not_the_jobs(built):
    job = Job(built, ["gpu-0", "gpu-1"])
    job.own("gpu-1", [], is_others=True)
    job.start(0, "train")
    job.draw({"gpu-0": 50, "gpu-1": 400}, ticks=2)
    run = job.run()
    assert (run.energy_j, run.others_j, regions(run)) == (50, 400, pytest.approx({"train": 50}))
    assert (run.rank_sensors["sensor"].tolist(), run.split) == ([0], ["other-gpus"])


def test_a_daemons_burst_leaves_the_total_exactly_the_sensors(built):
    job = Job(built)
    job.start(0, "solve")
    job.draw(30, busy=[1], others=1, ticks=30)
    job.draw(170, busy=[1], ticks=170)
    run = job.run()
    assert (run.energy_j, run.others_j, run.split) == (run.measured_j, 0, [])
    assert regions(run) == pytest.approx({"solve": 200})


def test_a_child_process_has_its_own_stack_in_its_parents_rank(built):
    job = Job(built, children=[0, 0])
    job.start(0, "map")
    job.start(1, "work")
    job.start(2, "work")
    job.draw(90)
    run = job.run()
    assert regions(run) == pytest.approx({"map": 90, "work": 90})
    assert paths(run) == pytest.approx({"map": 30, "work": 60})  # None has run, as far as is known.
    assert (run.ranks, sorted(run.calls["thread"])) == (1, [0, 1, 2])


def test_a_ranks_time_in_a_region_is_that_for_which_any_of_its_processes_was_inside(built):
    job = Job(built, children=[0, 0])
    job.start(1, "work")
    job.draw(30, ticks=30)
    job.start(2, "work")
    job.draw(20, ticks=20)
    job.end(1, "work")
    job.draw(50, ticks=50)
    (work,) = job.run().regions
    assert (work["energy_j"], work["mean_time_s"]) == pytest.approx((100, 1))


def test_regions_that_overlap_in_turn_make_few_paths(built):
    job = Job(built)
    job.start(0, "a")
    for _ in range(100):
        job.start(0, "b")
        job.end(0, "a")
        job.draw(1)
        job.start(0, "a")
        job.end(0, "b")
        job.draw(2)
    assert paths(job.run()) == pytest.approx({"a": 0, "a/b": 100, "b": 0, "b/a": 200})


def test_deep_recursion_makes_few_paths_and_loses_nothing(built):
    job, chance = Job(built), random.Random(1)
    for _ in range(30):
        names = chance.choices("lr", k=200)
        job.start(0, *names, "leaf")
        job.draw(1)
        job.end(0, "leaf", *reversed(names))
    run = job.run()
    assert regions(run, "self_j") == pytest.approx({"l": 0, "r": 0, "leaf": 30})
    assert (len(run.paths) < 2**9 + 2**8, run.paths["calls"].sum()) == (True, 30 * 201)


def test_a_path_has_at_most_64_levels(built):
    job = Job(built)
    job.start(0, *(f"level {number}" for number in range(100)))
    job.draw(5)
    run = job.run()
    assert max(path.count("/") for path in paths(run)) == 63
    assert regions(run, "self_j")["level 99"] == pytest.approx(5)


def test_too_many_paths_spoil_no_region(built, capfd):
    job = Job(built)
    for outer in range(100):
        job.start(0, f"outer {outer}")
        for inner in range(100):
            job.start(0, f"inner {inner}")
            if outer == inner:
                job.draw(1)
            job.end(0, f"inner {inner}")
        job.end(0, f"outer {outer}")
    run = job.run()
    assert set(np.round(run.regions["energy_j"], 6)) == {1}
    assert regions(run, "self_j")["inner 99"] == pytest.approx(1)
    assert "too many call paths" in capfd.readouterr().err


@pytest.mark.parametrize("seed", SEEDS[:4])
def test_a_full_log_keeps_each_regions_first_calls_and_all_of_the_rare(built, seed):
    chance = random.Random(seed)
    job, starts = Job(built, tag_limit=200), {name: [] for name in "abcdef"}
    for name in ["a"] * 300 + chance.choices("abcdef", [50, 30, 20, 3, 2, 1], k=700):
        starts[name].append((job.now_ns - START_NS) / 1e9)
        job.start(0, name)
        job.now_ns += MS
        job.end(0, name)
    run = job.run()
    logged = {
        name: sorted(run.calls["start_s"][run.calls["region"] == number])
        for number, name in enumerate(run.regions["name"])
    }
    most = max(map(len, logged.values()))
    assert len(run.calls) == 200
    for name, own in logged.items():
        assert own == pytest.approx(starts[name][: len(own)])
        assert len(own) >= min(len(starts[name]), most - 1)


def play_at_random(job, chance, processes, names, ticks, draw):
    """Has three threads of each process open and close regions, and calls `draw` between."""
    opened = {(process, thread): [] for process in range(processes) for thread in range(3)}
    with ExitStack() as stack:
        threads = [stack.enter_context(ThreadPoolExecutor(1)) for _ in range(3)]
        for tick in range(ticks):
            tick_ns = job.now_ns
            for offset_ns in sorted(chance.randrange(TICK_NS) for _ in range(chance.randrange(6))):
                job.now_ns = tick_ns + offset_ns
                (process, thread), own = chance.choice(list(opened.items()))
                if own and chance.random() < 0.6:
                    name = own.pop(chance.choice([-1, -1, chance.randrange(len(own))]))
                    threads[thread].submit(job.end, process, name).result()
                else:
                    own.append(chance.choice(names[: 2 + process]))
                    threads[thread].submit(job.start, process, own[-1]).result()
            job.now_ns = tick_ns
            draw(tick)


@pytest.mark.parametrize("seed", SEEDS)
def test_ranks_paths_and_kinds_add_up_to_the_job(built, seed):
    chance = random.Random(seed)
    ranks = chance.randint(1, 4)
    children = chance.choices(range(ranks), k=chance.randrange(3))
    names = ["package", "gpu-0", "gpu-1", "node"][: chance.randint(1, 4)]
    job, drawn = Job(built, names, ranks, children=children), []

    def draw(tick):
        if tick % 40 == 0:
            for name in names:
                owners = chance.sample(range(ranks), chance.randint(0, ranks))
                is_others = name.startswith("gpu") and chance.random() < 0.2
                job.own(name, owners, threads=chance.randint(1, 8), is_others=is_others)
        joules = {name: round(chance.uniform(0, 3), 3) for name in names}
        if "node" in names:
            joules["node"] = sum(joules.values())
        drawn.append(joules.get("node", sum(joules.values())))
        busy = [chance.choice([0, 1, chance.random()]) for _ in range(ranks)]
        job.draw(joules, busy, others=seed % 2 * chance.uniform(0, 3))

    play_at_random(job, chance, ranks + len(children), "abcdefg", 150, draw)
    run = job.run()
    assert run.measured_j == pytest.approx(sum(drawn))
    assert ("other-jobs" in run.split) == bool(seed % 2)
    # The sampler's own sums hold too, before the end makes up for races, of which there are none.
    for column in job.node.spool.columns[:3]:
        sampled = column.stream.attributed(column.number)
        left_j = column.stream.sums(column.number)["integral"] - sampled.others_device_j
        assert sum(sampled.ranks.values()) == pytest.approx(left_j)
        tagged_j = sum(own[-1] for own in [*sampled.timers, *sampled.followed])
        assert tagged_j <= left_j + 1e-9


@pytest.mark.parametrize("seed", SEEDS)
def test_two_jobs_add_up_to_the_node(built, seed):
    chance = random.Random(seed)
    ticks = [
        (round(chance.uniform(1, 3), 3), [chance.choice([0, 1, 2, 2]) for _ in range(2)])
        for _ in range(150)
    ]
    runs = []
    for own in range(2):
        job = Job(built)

        def draw(tick, job=job, own=own):
            joules, busy = ticks[tick]
            job.draw(joules, [busy[own]], busy[1 - own])

        ticks[0] = (ticks[0][0], [1, 1])
        play_at_random(job, chance, 1, "ab", len(ticks), draw)
        runs.append(job.run())
    node_j = sum(joules for joules, _ in ticks)
    assert [run.measured_j for run in runs] == pytest.approx([node_j] * 2)
    assert sum(run.energy_j for run in runs) == pytest.approx(node_j)
    assert runs[0].regions["apportioned_j"] == pytest.approx(runs[0].regions["energy_j"])
