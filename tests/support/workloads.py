"""Programs whose power is known at every moment, measured by a sensor that lags."""

import heapq
import math
import shutil
from bisect import bisect_right
from collections import defaultdict
from itertools import accumulate
from typing import NamedTuple

from simulation import MS, START_NS, WRAPS_AT, Node, counter, described, write

from moneq.accounting.sensor import Sensor


class Phase(NamedTuple):
    regions: tuple  # Those that are open, from the outermost.
    ms: float
    watts: float


class Device(NamedTuple):
    declared_ms: float = 1.0
    update_ms: float = 1.0
    is_gauge: bool = False


def repeated(chance, steps, total_ms, jitter=0.02):
    """`steps` over and over, between two idle spells. Each call varies a little."""
    idle_w, cycle_ms = chance.uniform(30, 120), sum(ms for _, ms, _ in steps)
    phases = [
        Phase(
            tuple(regions), ms * chance.uniform(1 - jitter, 1 + jitter), w * chance.gauss(1, 0.01)
        )
        for regions, ms, w in steps * math.ceil(total_ms / cycle_ms)
    ]
    return [Phase((), chance.uniform(20, 60), idle_w), *phases, Phase((), 40, idle_w)]


def sampled(built, chance, phases, device, ranks=1):
    """Returns the node, and the joules that each region truly drew."""
    ends = list(accumulate((round(phase.ms * MS) for phase in phases), initial=START_NS))
    drawn_j = [round(phase.ms * MS) * 1e-9 * phase.watts for phase in phases]
    so_far_j, update_ns = list(accumulate(drawn_j, initial=1000)), device.update_ms * MS
    offset_ns, now_ns = chance.uniform(0, update_ns), START_NS

    def read():
        updated_ns = now_ns - (now_ns - offset_ns) % update_ns
        i = min(max(bisect_right(ends, updated_ns) - 1, 0), len(phases) - 1)
        if device.is_gauge:
            return round(phases[i].watts * 1e6)
        return round(so_far_j[i] * 1e6 + phases[i].watts * (updated_ns - ends[i]) / 1e3) % WRAPS_AT

    refresh_s = device.declared_ms / 1e3
    gauge = Sensor("power", "cpu", "W", read, 1e-6, device="package", refresh_s=refresh_s)
    sensor = gauge if device.is_gauge else counter(read, refresh_s=refresh_s)
    node = Node(built, [sensor], ranks, memory=2**14)
    node.sample(START_NS)

    def delay_ns():
        return round(30_000 + chance.expovariate(1 / 40_000))

    interval_ns = round(node.spool.plans[0].interval_s * 1e9)
    due = [(tick + delay_ns(), False) for tick in range(START_NS, ends[-1], interval_ns)[1:]]
    truth_j, opened, asked_ns = defaultdict(float), (), 0
    for edge_ns, phase, joules in zip(ends, [*phases, Phase((), 0, 0)], [*drawn_j, 0], strict=True):
        while due and due[0][0] < edge_ns:
            now_ns, is_asked = heapq.heappop(due)
            node.sample(now_ns, is_asked)
        kept = max(n for n in range(len(opened) + 1) if opened[:n] == phase.regions[:n])
        for rank in range(ranks):
            for name in reversed(opened[kept:]):
                node.tag(rank, name, False, edge_ns)
            for name in phase.regions[kept:]:
                node.tag(rank, name, True, edge_ns)
        opened = phase.regions
        for name in opened:
            truth_j[name] += joules
        if node.spool.timers.asked_ns != asked_ns:
            asked_ns = node.spool.timers.asked_ns
            heapq.heappush(due, (asked_ns + delay_ns(), True))
    now_ns = ends[-1] + 1
    node.sample(now_ns)
    node.spool.end_ns = now_ns
    return node, truth_j


def measured(built, chance, phases, device, ranks=1, nodes=1):
    """Each region's row in the file, with the joules that it truly drew."""
    bundles, run = [], described(nodes, nodes * ranks)
    for number in range(nodes):
        node, truth_j = sampled(built, chance, phases, device, ranks)
        bundles.append(node.bundle(run, number))
        shutil.rmtree(node.spool.folder)
    return {row["name"]: (row, nodes * truth_j[row["name"]]) for row in write(bundles).regions}
