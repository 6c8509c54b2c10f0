"""The original MonEQ's text: what its nodes' files would hold, one after another."""

import math
import time
from collections.abc import Iterable, Iterator
from heapq import merge

import numpy as np

from moneq._errors import Error
from moneq.backends.emon import DOMAINS
from moneq.exchange.export_calls import Trace
from moneq.store.run import Run
from moneq.store.series import Floats, Node, Series
from moneq.store.wording import printable

_TICKS_PER_US = 1600  # Blue Gene/Q's time base.
_BOARDS, _MIDPLANES = 16, 2
_DOMAIN_OF_KIND = {"cpu": "chip-core", "memory": "dram", "gpu": "pci-express"}
_MARKERS = {True: "---MonEQ_START_POWER_TAG={}\n", False: "---MonEQ_END_POWER_TAG={}\n"}
_FAILED_WATTS = -1.0
_SLAB_ROWS = 2**12
_ONE_RANK = "MonEQ's text has the tags of one rank on each node. Use .otf2 or .json for them all."


def write(path: str, run: Run, nodes: Iterable[Node], trace: Trace) -> list[str]:
    """Returns warnings of what the text lacks."""
    if math.isnan(run.energy_j):
        raise Error(f"{run.path} has no energy, which is all that MonEQ's text holds. Use .csv.")
    regions = [printable(name) for name in run.regions["name"]]
    origin_unix_s = 0.0 if math.isnan(run.start_unix_s) else run.start_unix_s + trace.origin_s
    with open(path, "w", encoding="utf-8") as file:
        for node in nodes:
            counted = [series for series in node.series if series.counted]
            if not any(len(series.energy_j) for series in counted):
                continue
            # The format has no place for a remark but a tag.
            remarks = ["estimated"] * any(series.estimated for series in counted)
            times_us = _times_us(counted, trace)
            rows = enumerate(_rows(node, times_us, origin_unix_s + times_us / 1e6, trace))
            tags = _tags(node, times_us, trace, regions)
            file.writelines(_MARKERS[True].format(remark) for remark in remarks)
            file.writelines(line for _, line in merge(tags, rows, key=lambda placed: placed[0]))
            file.writelines(_MARKERS[False].format(remark) for remark in remarks)
    return [_ONE_RANK] * bool(np.any(run.nodes["tagging_ranks"] > 1))


def _times_us(counted: list[Series], trace: Trace) -> Floats:
    """Those of the sensor with the most rows, stretched to cover the others."""
    times = [trace.ns(series.timeline.time_s) for series in counted if len(series.energy_j)]
    edges = [min(own[0] for own in times), max(own[-1] for own in times)]
    return np.unique(np.rint(np.append(max(times, key=len), edges) / 1e3))


def _rows(node: Node, times_us: Floats, unix_s: Floats, trace: Trace) -> Iterator[str]:
    counted = [series for series in node.series if series.counted]
    columns = [_watts(counted, times_us, trace)]
    for domain in DOMAINS:
        own = [series for series in node.series if series.name == f"emon/{domain}"]
        alike = [s for s in counted if _DOMAIN_OF_KIND.get(s.sensor["kind"]) == domain]
        columns.append(_watts(own or alike, times_us, trace))
    rack, board = divmod(node.number, _BOARDS * _MIDPLANES)
    # The original forgets the comma before the rack's row, which is always 0 here.
    place = "0,{},{},{}".format(rack, *divmod(board, _BOARDS))
    table = np.column_stack([times_us, unix_s, *columns])
    for start in range(0, len(table), _SLAB_ROWS):
        for time_us, now_s, *watts in table[start : start + _SLAB_ROWS].tolist():
            clock = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(now_s))
            when = f"{clock},{math.floor(now_s)},{int(time_us) * _TICKS_PER_US},{time_us / 1e6:f}"
            yield f"{when}{place},{','.join([f'{value:.4f}' for value in watts])}\n"


def _watts(sensors: list[Series], times_us: Floats, trace: Trace) -> Floats:
    """Readings at these times, whose trapezoids hold the sensors' joules."""
    total_w = np.zeros(len(times_us))
    before = np.maximum(np.arange(len(times_us)) - 1, 0)
    after = np.minimum(np.arange(len(times_us)) + 1, len(times_us) - 1)
    for series in sensors:
        line = series.timeline
        own_us = np.rint(trace.ns(line.time_s) / 1e3)
        rows, joules = series.joules_so_far()
        is_as_read = line.unit == "W" and not series.is_merged and np.array_equal(own_us, times_us)
        if is_as_read and (len(sensors) == 1 or len(rows) == len(times_us)):
            total_w += np.nan_to_num(line.value, nan=_FAILED_WATTS)
        elif len(rows):
            so_far = np.interp(times_us, own_us[rows], joules)
            span_s = np.maximum(times_us[after] - times_us[before], 1) / 1e6
            total_w += (so_far[after] - so_far[before]) / span_s
        elif len(sensors) == 1:
            total_w += _FAILED_WATTS
    return total_w


def _tags(
    node: Node, times_us: Floats, trace: Trace, regions: list[str]
) -> Iterator[tuple[int, str]]:
    """Each with the row that it goes before. As in the original, they are one rank's."""
    tracks = list(trace.tracks(node.number))
    edges = [track.edges() for track in tracks if track.rank == tracks[0].rank]
    for time_ns, is_start, region in merge(*edges, key=lambda edge: edge[0]):
        row = min(int(np.searchsorted(times_us, round(time_ns / 1e3))), len(times_us) - 1)
        yield row, _MARKERS[is_start].format(regions[region])
