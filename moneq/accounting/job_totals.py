"""The job's sums and warnings, which grow as each node is added."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from moneq.common.errors import from_nodes
from moneq.common.text import some_of
from moneq.store.bundle import Document
from moneq.store.summary import partly_metered, too_short

_MOST_CALLS = 2**63 - 1
_NAMED_NODES = 16
_FIGURE = re.compile(r"(?<= )[\d.]+(?:e[-+]\d+)?(?= [Js]\b|%)")


def add_known(total: float, more: float) -> float:
    """NaN stands for "not measured", which must neither count as zero nor spoil a sum."""
    return more if math.isnan(total) else total if math.isnan(more) else total + more


@dataclass
class Region:
    name: str
    number: int
    calls: int = 0
    time_s: float = 0.0
    energy_j: float = math.nan
    self_j: float = math.nan
    too_short: bool = False
    left_open: bool = False


@dataclass
class Warnings:
    """The same text from many nodes becomes one warning, with the first node's figures."""

    senders: dict[str, tuple[str, str, int]] = field(default_factory=dict)

    def add(self, texts: Sequence[str], node: str) -> None:
        if not texts:
            return
        for gist, text in {_FIGURE.sub("", text): text for text in texts}.items():
            first_text, first, count = self.senders.get(gist, (text, node, 0))
            self.senders[gist] = first_text, first, count + 1

    def __contains__(self, text: str) -> bool:
        return _FIGURE.sub("", text) in self.senders

    def worded(self, nodes: int) -> list[str]:
        return [
            # A figure is one node's, so that node is named even if all have the warning.
            from_nodes(text, first, count, nodes + (count > 1 and gist != text))
            for gist, (text, first, count) in self.senders.items()
        ]


@dataclass
class Tally:
    shortcoming: str = ""  # Of the whole run, and not of one node.
    nodes: int = 0
    ranks: int = 0
    metered_nodes: int = 0
    complete: bool = True
    estimated: bool = False
    start_unix_s: float = math.nan
    duration_s: float = 0.0
    energy_j: float = math.nan
    untagged_j: float = math.nan
    by_kind_j: dict[str, float] = field(default_factory=dict)
    lost: list[str] = field(default_factory=list)  # The names of the nodes that it lacks.
    missing: set[str] = field(default_factory=set)
    regions: dict[str, Region] = field(default_factory=dict)
    shown: Warnings = field(default_factory=Warnings)  # Printed while the program ran.
    losses: Warnings = field(default_factory=Warnings)  # Errors in strict mode.
    doubts: Warnings = field(default_factory=Warnings)

    def add(self, node: Document) -> list[int]:
        """Returns the file's number for each of the node's regions."""
        self.nodes += 1
        self.metered_nodes += node["is_metered"]
        self.complete &= node["complete"]
        self.estimated |= node["estimated"]
        self.start_unix_s = node["origin_unix_s"]
        self.duration_s = max(self.duration_s, node["duration_s"])
        self.energy_j = add_known(self.energy_j, node["energy_j"])
        self.untagged_j = add_known(self.untagged_j, node["untagged_j"])
        for kind, energy_j in node["by_kind_j"].items():
            self.by_kind_j[kind] = self.by_kind_j.get(kind, 0.0) + energy_j
        self.missing.update(node["missing"])

        name = node["name"]
        self.shown.add(node["shown"], name)
        for text in node["unshown"]:
            (self.shown if text in self.shown else self.doubts).add([text], name)
        self.losses.add(node["losses"], name)
        self.doubts.add(node["warnings"], name)
        return [self._add_region(*row) for row in node["regions"]]

    def add_loss(self, name: str, why: str) -> None:
        self.nodes += 1
        self.complete = False
        self.losses.add([why], name)
        self.lost.append(name)

    def _add_region(
        self,
        name: str,
        calls: int,
        time_s: float,
        energy_j: float,
        self_j: float,
        too_short: bool,
        left_open: bool,
    ) -> int:
        if name not in self.regions:
            self.regions[name] = Region(name, len(self.regions))
        region = self.regions[name]
        region.calls = min(region.calls + calls, _MOST_CALLS)
        region.time_s = max(region.time_s, time_s)
        region.energy_j = add_known(region.energy_j, energy_j)
        region.self_j = add_known(region.self_j, self_j)
        region.too_short |= too_short
        region.left_open |= left_open
        return region.number

    def news(self) -> list[str]:
        """The warnings that the user has not seen yet."""
        news = self.losses.worded(self.nodes) + self.doubts.worded(self.nodes)
        news += [self.shortcoming] * bool(self.shortcoming)
        if len(self.lost) > 1:  # A single one is named above.
            names = some_of(self.lost, quote="", most=_NAMED_NODES)
            news.insert(0, f"the file lacks {len(self.lost)} of {self.nodes} nodes: {names}.")
        news += partly_metered(self.metered_nodes, self.nodes)
        if unclosed := [region.name for region in self.regions.values() if region.left_open]:
            news.append(f"still open at the end, and closed there: {some_of(unclosed)}.")
        short = [region.name for region in self.regions.values() if region.too_short]
        remedy = "Go by the fitted power if the report has one. Otherwise lower MONEQ_INTERVAL"
        return news + too_short(short, remedy)
