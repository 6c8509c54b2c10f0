"""Which node and rank each location of a trace belongs to."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import count
from typing import Any

from moneq.exchange.otf2_library import api, otf2

_RANK = re.compile(r"(?:MPI )?Rank (\d{1,9})", re.IGNORECASE)


class SystemTree:
    """A trace's `locations` and `names` by host, where a host is a node of the system tree."""

    def __init__(self, definitions: Any) -> None:
        self._hosts = {
            entry.system_tree_node
            for entry in definitions.system_tree_node_domains
            if entry.system_tree_node_domain == api.SYSTEM_TREE_DOMAIN_SHARED_MEMORY
        } | {node for node in definitions.system_tree_nodes if node.class_name == "node"}
        processes = [g for g in definitions.location_groups if not _is_accelerator(g)]
        self._first_processes = {self._host(g.system_tree_parent): g for g in reversed(processes)}
        self._ranks = {g: int(rank[1]) for g in processes if (rank := _RANK.fullmatch(g.name))}
        if len(set(self._ranks.values())) < len(self._ranks):
            self._ranks = {}
        self._spare_ranks = count(max(self._ranks.values(), default=-1) + 1)
        self._threads = Counter[int]()

        self.locations: dict[Any, list[Any]] = {}
        for location in definitions.locations:
            host = self._host(self._process(location).system_tree_parent)
            self.locations.setdefault(host, []).append(location)
        uses = Counter(host.name for host in self.locations if host)
        self.names = {host: host.name if host else "" for host in self.locations}
        for number, host in enumerate(self.locations):
            if host and uses[host.name] > 1:
                self.names[host] += f"#{number}"

    def rank_nodes(self) -> dict[int, str]:
        """Returns the host of each MPI rank, since one with no calls has a share of it too."""
        hosts = {rank: self._host(group.system_tree_parent) for group, rank in self._ranks.items()}
        return {rank: self.names[host] for rank, host in hosts.items() if host in self.names}

    def thread(self, location: Any) -> tuple[int, int]:
        """Returns the rank and a new thread number for a location, which may be a GPU's stream."""
        process = self._process(location)
        if process not in self._ranks:
            self._ranks[process] = next(self._spare_ranks)
        rank = self._ranks[process]
        self._threads[rank] += 1
        return rank, self._threads[rank] - 1

    def scope(self, metric: Any, recorder: Any) -> tuple[Any, str]:
        """Returns a metric's host, or None if it has several, and its device if it has one."""
        scope = getattr(metric, "scope", recorder)
        if isinstance(scope, otf2.definitions.Group):
            scope = recorder
        if isinstance(scope, otf2.definitions.Location):
            host = self._host(self._process(scope).system_tree_parent)
            return host, _gpu_of(scope) if is_stream(scope) else ""
        place = getattr(scope, "system_tree_parent", scope)
        host = self._host(place)
        if host in self.locations:
            return host, "" if place is host else _full_name(place)
        below = [host for host in self.locations if place in _upwards(host)]
        return below[0] if len(below) == 1 else None, ""

    def _process(self, location: Any) -> Any:
        group = location.group
        if not _is_accelerator(group):
            return group
        on_host = self._first_processes.get(self._host(group.system_tree_parent), group)
        return group.creating_location_group or on_host

    def _host(self, place: Any) -> Any:
        return next((above for above in _upwards(place) if above in self._hosts), place)


def is_stream(location: Any) -> bool:
    return bool(location.type == api.LOCATION_TYPE_ACCELERATOR_STREAM)


def _is_accelerator(group: Any) -> bool:
    return bool(group.location_group_type == api.LOCATION_GROUP_TYPE_ACCELERATOR)


def _upwards(place: Any) -> Iterator[Any]:
    while place is not None:
        yield place
        place = place.parent


def _full_name(place: Any) -> str:
    return place.name if place.class_name in place.name else f"{place.class_name} {place.name}"


def _gpu_of(stream: Any) -> str:
    """Names a stream's GPU. Score-P calls a stream `CUDA[0:7]`, with the device first."""
    number = re.search(r"\[(\d+):", stream.name)
    return f"GPU {number[1] if number else stream.group.name}"
