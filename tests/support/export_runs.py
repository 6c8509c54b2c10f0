"""Runs of known energy for the tests of exports, through the real sampler and writer."""

import random
import sys
from unittest import mock

import h5py
import pytest
from simulation import MS, START_NS, Node, counter, described, write

from moneq.accounting.sensor import Sensor
from moneq.cli.main import main

NAMES = ["=1+1", "@SUM(A1)", "-2", '<script>alert("x")</script>', "two\nlines", 'a, "b" c', "%r"]


class Clock:
    now_ms = 0


def first_is_quick(values):
    """Returns values for `parametrize`, of which only the first is in `make test`."""
    first, *others = values
    return [first, *(pytest.param(value, marks=pytest.mark.slow) for value in others)]


def run_here(*words, status=0):
    """Runs a command in this process, which saves loading the libraries each time."""
    with mock.patch.object(sys, "argv", ["moneq", *words]):
        try:
            assert main() == status
        except SystemExit as stop:
            assert stop.code == status  # noqa: PT017


def export(*words, status=0):
    run_here("export", "run.h5", "-o", *words, status=status)


def recorded(built, sensors, clock, times_ms, tags=(), **sizes):
    """Samples a node at `times_ms`. Each of `tags` is a millisecond, rank, name and is_start."""
    node = Node(built, sensors, **sizes)
    steps = [(ms, 0, tag) for ms, *tag in tags] + [(ms, 1, None) for ms in times_ms]
    for clock.now_ms, _, tag in sorted(steps, key=lambda step: step[:2]):
        now_ns = START_NS + round(clock.now_ms * MS)
        if tag:
            node.tag(*tag, now_ns)
        else:
            node.sample(now_ns)
    node.spool.end_ns = now_ns
    return node


def calls(*spans, rank=0):
    """Returns tags, from each call's name, start and end."""
    return [tag for name, a, b in spans for tag in ((a, rank, name, True), (b, rank, name, False))]


def steady_node(built, tags=(), ranks=1):
    """For 1 s, a package draws 100 W and then from half-time 200 W, and a GPU 50 W.

    That is 200 J. The package's cores, at 40 W, and its 60 degrees are only shown.
    """
    clock = Clock()

    def package_uj():
        return round(100_000 * (clock.now_ms + max(clock.now_ms - 500, 0)))

    sensors = [
        counter(package_uj),
        counter(lambda: round(40_000 * clock.now_ms), "cores", part_of="package"),
        Sensor("gpu", "gpu", "W", lambda: 50_000, 1e-3, device="gpu-0"),
        Sensor("heat", "cpu", "degC", lambda: 60),
    ]
    return recorded(built, sensors, clock, range(0, 1001, 10), tags, ranks=ranks)


def job(nodes, ranks=1, **settings):
    """Writes run.h5 from these nodes. None stands for a node that was lost."""
    run = described(len(nodes), len(nodes) * ranks, **settings)
    bundles = [node.bundle(run, number) if node else b"" for number, node in enumerate(nodes)]
    return write(bundles)


def steady(built):
    """Two such nodes of two ranks, with 400 J in all.

    Rank 0 of each is in `solve` for its first 0.6 s, which costs 100 J, and in an inner `halo`
    from 0.1 to 0.2 s, for 15 J. Rank 1 is in `write` for the last 0.4 s, for 100 J. Each follows
    the other.
    """
    tags = calls(("solve", 0, 600), ("halo", 100, 200)) + calls(("write", 600, 1000), rank=1)
    return job([steady_node(built, tags, ranks=2)] * 2, ranks=2)


def named(built):
    """Writes a run with a call of 0.1 s for each of NAMES."""
    spans = [(name, 100 * place, 100 * place + 100) for place, name in enumerate(NAMES)]
    return job([steady_node(built, calls(*spans))])


def rename_host(name):
    with h5py.File("run.h5", "r+") as file:
        nodes, attributes = file["nodes"][:], dict(file["nodes"].attrs)
        nodes = nodes.astype(
            [(c, "S64" if c == "name" else nodes.dtype[c]) for c in nodes.dtype.names]
        )
        nodes["name"] = name.encode()
        del file["nodes"]
        file.create_dataset("nodes", data=nodes).attrs.update(attributes)


def rough(built, seed):
    """Uneven ticks, failed reads and resets, on a timeline that may be merged or thinned."""
    chance, clock = random.Random(seed), Clock()
    failing, counted_uj = chance.choice([0, 0.1, 0.6]), [0]

    def package_uj():
        counted_uj[0] += chance.randrange(500_000, 2_000_000)
        if chance.random() < failing / 10:
            counted_uj[0] = 1
        return None if chance.random() < failing else counted_uj[0]

    def gpu_mw():
        return None if chance.random() < failing else chance.randrange(30_000, 300_000)

    sensors = [counter(package_uj), Sensor("gpu", "gpu", "W", gpu_mw, 1e-3, device="gpu-0")]
    times_ms = [10 * tick + chance.uniform(0, 4) for tick in range(chance.randrange(20, 400))]
    times_ms[0] = 0
    node = recorded(built, sensors, clock, times_ms, memory=chance.choice([2**24, 2**11]))
    return job([node], timeline_limit=chance.choice([2**30, 2**30, 600, 1]))
