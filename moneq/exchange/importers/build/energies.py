"""Writes where a node's joules went: to the job or others, and to ranks, regions and paths."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from moneq.accounting.attribution import Split
from moneq.exchange.importers.build.call_tree import CallTree
from moneq.exchange.importers.build.node_sensors import NodeSensors
from moneq.exchange.importers.build.regions import Regions
from moneq.exchange.importers.build.totals import FileSensor
from moneq.store.read.arrays import Floats, Table, table
from moneq.store.write.run_file import RunFileWriter


class Recorded(NamedTuple):
    """A node's rows of a run's tables."""

    rank_nodes: Table
    rank_sensors: Table
    node_regions: Table
    sensor_regions: Table  # Only of the sensors that are not attributed again.
    rank_regions: Table


class Energies:
    """Each counted sensor's joules are either kept as the run gave them out, or attributed anew."""

    def __init__(self, file: RunFileWriter, regions: Regions, tree: CallTree) -> None:
        self._file, self._regions, self._tree = file, regions, tree

    def add_ranks(
        self, recorded: Recorded, counted: Sequence[FileSensor], parts: Sequence[FileSensor]
    ) -> None:
        """Writes the ranks' joules, in all and from each sensor that is counted or splits one."""
        ranks = recorded.rank_nodes.copy()
        if not len(ranks):
            return
        ranks["energy_j"] = sum(c.job_j * c.share.ranks for c in counted) if counted else math.nan
        self._file.add_rows("rank_nodes", ranks)
        for one in (*counted, *parts):
            rows = recorded.rank_sensors[recorded.rank_sensors["sensor"] == one.number]
            if not len(rows):
                rows = table("rank_sensors", len(ranks), rank=ranks["rank"], sensor=one.number)
                rows["energy_j"] = one.job_j * one.share.ranks
                rows = rows[one.share.job * one.share.ranks > 0]
            self._file.add_rows("rank_sensors", rows)

    def add_regions(self, recorded: Recorded, sensors: NodeSensors, counted: list[int]) -> float:
        """Writes the regions' joules by sensor, node and rank. Returns the node's tagged joules."""
        attributor, regions, node = sensors.attributor, self._regions, sensors.node_number
        by_rank = attributor.rank_regions if len(attributor.regions) else recorded.rank_regions
        if not len(by_rank) and not len(recorded.sensor_regions):
            return 0.0
        by_sensor = np.concatenate([recorded.sensor_regions, *self._sensor_regions(sensors)])
        self._file.add_rows("sensor_regions", by_sensor)
        is_counted = np.isin(by_sensor["sensor"], counted)
        kept = recorded.sensor_regions[is_counted[: len(recorded.sensor_regions)]]
        regions.keep(kept)

        numbers = np.unique(by_sensor["region"][is_counted])
        sums = table("node_regions", len(numbers), node=node, region=numbers)
        new = [sensors.attributions[n] for n in counted if n in sensors.attributions]
        by_rank = by_rank.copy()
        for column in ("energy_j", "self_j"):
            sums[column] = regions.sums(by_sensor[is_counted], column)[numbers]
            # A file has no ranks' regions by sensor, so each keeps the same part of its joules.
            part = _part(regions.sums(kept, column), regions.sums(recorded.node_regions, column))
            part = part[by_rank["region"]]
            by_rank[column] = np.where(part > 0, by_rank[column] * part, 0 if counted else math.nan)
        for attribution in new:
            by_rank["energy_j"] += attribution.rank_energy_j
            by_rank["self_j"] += attribution.rank_self_j
            self._tree.add_energy(attribution.path_self_j)
            regions.add_attributed(attributor.regions, attribution)
        self._file.add_rows("node_regions", sums)
        self._file.add_rows("rank_regions", by_rank)
        followed_j = sums["energy_j"] - regions.sums(by_rank, "energy_j")[numbers]
        regions.add_node(sums, followed_j, by_rank)
        return float(sums["self_j"].sum())

    def _sensor_regions(self, sensors: NodeSensors) -> Iterator[Table]:
        own, node = sensors.attributor.regions, sensors.node_number
        for sensor, attribution in sensors.attributions.items():
            rows = table("sensor_regions", len(own), node=node, sensor=sensor, region=own)
            rows["energy_j"], rows["self_j"] = attribution.energy_j, attribution.self_j
            self._regions.is_cut[sensors.attributor.cut_regions] = True
            yield rows


def conventions(sensors: NodeSensors, counted: Sequence[FileSensor]) -> Iterator[Split]:
    """Yields those by which the import itself split a node's total."""
    for one in counted:
        if one.share.is_equal:
            yield Split.EQUAL
        if attribution := sensors.attributions.get(one.number):
            if attribution.followed_j.any():
                yield Split.FOLLOWED
            if sensors.attributor.has_threads:
                yield Split.THREADS


def _part(kept_j: Floats, all_j: Floats) -> Floats:
    return np.asarray(np.divide(kept_j, all_j, out=np.zeros_like(all_j), where=all_j > 0))
