"""The job's sums and diagnostics, which grow as each node is added."""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from moneq.accounting import uncertainty
from moneq.accounting.uncertainty import RegionError
from moneq.common.diagnostics import Code, Diagnostic, Severity
from moneq.common.errors import from_nodes
from moneq.common.text import some_of
from moneq.store.node_summary import NodeSummary
from moneq.store.read.arrays import Floats, Integers
from moneq.store.schema import Attributes, RegionRow

_MAX_CALLS = 2**63 - 1
_MAX_NAMED_NODES = 16


class NodeDiagnostics:
    """What many nodes say alike becomes one diagnostic, with the first node's figures."""

    def __init__(self) -> None:
        self._first: dict[Diagnostic, tuple[Diagnostic, str]] = {}  # With its node's name.
        self._counts: dict[Diagnostic, int] = {}

    def add(self, diagnostics: Iterable[Diagnostic], node: str) -> None:
        for key, diagnostic in {self._key(one): one for one in diagnostics}.items():
            self._first.setdefault(key, (diagnostic, node))
            self._counts[key] = self._counts.get(key, 0) + 1

    def merged(self, nodes: int) -> Iterator[Diagnostic]:
        """Yields each, with the names of its nodes unless it holds for all `nodes` alike."""
        for key, (diagnostic, node) in self._first.items():
            count = self._counts[key]
            # A figure is one node's, so that node is named even if all have the diagnostic.
            out_of = count + 1 if diagnostic.subject and count > 1 else nodes
            yield diagnostic._replace(text=from_nodes(diagnostic.text, node, count, out_of))

    def _key(self, diagnostic: Diagnostic) -> Diagnostic:
        key = diagnostic._replace(text="") if diagnostic.subject else diagnostic
        # If one node has printed a warning, the same from the others is no news.
        shown = key._replace(is_shown=True)
        return shown if key.severity == Severity.WARNING and shown in self._first else key


class JobTotals:
    """`too_short_remedy` opens the advice for regions that the sensors cannot resolve."""

    def __init__(self, too_short_remedy: str) -> None:
        self._too_short_remedy = too_short_remedy
        self.nodes = self._metered_nodes = 0
        self.by_kind_j: dict[str, float] = {}
        self._is_complete, self._is_estimated, self._duration_s = True, False, 0.0
        self._start_unix_s = self._energy_j = self._untagged_j = math.nan
        self._lost_nodes: list[str] = []
        self._missing: set[str] = set()
        self._regions: list[RegionRow] = []
        self._region_numbers: dict[str, int] = {}
        # For each region: how many errors it has, and the sum of each of their fields.
        self._error_sums = np.zeros((1 + len(RegionError._fields), 0))
        self._diagnostics = NodeDiagnostics()

    def add_node(self, node: NodeSummary) -> list[int]:
        """Adds a node, and returns the file's number for each of its regions."""
        row = node.row
        self.nodes += 1
        self._metered_nodes += node.is_metered
        self._is_complete &= row.complete
        self._is_estimated |= row.estimated
        self._duration_s = max(self._duration_s, row.duration_s)
        self._energy_j = _add_known(self._energy_j, row.energy_j)
        self._untagged_j = _add_known(self._untagged_j, row.untagged_j)
        for kind, energy_j in node.by_kind_j.items():
            self.by_kind_j[kind] = self.by_kind_j.get(kind, 0.0) + energy_j
        self._missing.update(node.missing)
        if node.is_lost:
            self._lost_nodes.append(row.name)
        else:
            self._start_unix_s = node.origin_unix_s
        if node.diagnostics:
            self._diagnostics.add(node.diagnostics, row.name)
        return list(map(self.add_region, node.regions))

    def add_region(self, more: RegionRow) -> int:
        """Adds to the region of that name, and returns its number."""
        number = self._region_numbers.setdefault(more.name, len(self._regions))
        if number == len(self._regions):
            self._regions.append(RegionRow(more.name))
        sums = self._regions[number]
        self._regions[number] = RegionRow(
            name=sums.name,
            calls=min(sums.calls + more.calls, _MAX_CALLS),
            time_s=more.time_s if math.isnan(sums.time_s) else max(sums.time_s, more.time_s),
            energy_j=_add_known(sums.energy_j, more.energy_j),
            self_j=_add_known(sums.self_j, more.self_j),
            too_short=sums.too_short or more.too_short,
            left_open=sums.left_open or more.left_open,
        )
        return number

    def add_errors(self, regions: Integers, fields: dict[str, Floats]) -> None:
        """Adds an error to each of `regions`. `fields` has arrays for those of a RegionError."""
        count = len(self._regions)
        if new := count - self._error_sums.shape[1]:
            self._error_sums = np.pad(self._error_sums, ((0, 0), (0, new)))
        sums = self._error_sums
        with np.errstate(all="ignore"):
            sums[0] += np.bincount(regions, minlength=count)
            for name, values in fields.items():
                sums[1 + RegionError._fields.index(name)] += np.bincount(regions, values, count)

    def regions(self) -> list[RegionRow]:
        """Returns the regions, with an uncertainty and a fit for those that have errors."""
        rows = self._regions.copy()
        for number, (count, *sums) in enumerate(self._error_sums.T.tolist()):
            if count:
                row, error = rows[number], RegionError(*sums)
                fitted = uncertainty.fitted_power(error, row.energy_j, row.time_s)
                rows[number] = row._replace(
                    uncertainty_j=uncertainty.bound_j(error),
                    fitted_power_w=fitted.power_w,
                    fitted_low_w=fitted.low_w,
                    fitted_high_w=fitted.high_w,
                )
        return rows

    def attributes(self) -> Attributes:
        """Returns the file's attributes, as far as they are sums over the nodes."""
        return Attributes(
            complete=self._is_complete,
            estimated=self._is_estimated,
            missing=",".join(sorted(self._missing)),
            start_unix_s=self._start_unix_s,
            duration_s=self._duration_s,
            energy_j=self._energy_j,
            untagged_j=self._untagged_j,
        )

    def diagnostics(self, of_the_job: Iterable[Diagnostic]) -> list[Diagnostic]:
        """Returns them all: first those that were printed, then errors, and then warnings."""
        of_nodes = list(self._diagnostics.merged(self.nodes))
        if len(lost := self._lost_nodes) > 1:  # A single one is named by its own diagnostic.
            names = some_of(lost, quote="", most=_MAX_NAMED_NODES)
            text = f"the file lacks {len(lost)} of {self.nodes} nodes: {names}."
            of_nodes.insert(0, Diagnostic(Code.NODES_LACKING, text))
        of_nodes.sort(key=_place_in_list)
        return [*of_nodes, *of_the_job, *self._of_the_sums()]

    def _of_the_sums(self) -> Iterator[Diagnostic]:
        if 0 < self._metered_nodes < self.nodes:
            text = (
                f"only {self._metered_nodes} of {self.nodes} nodes have a whole-node meter in use, "
                "so their totals cover more than the others' do."
            )
            yield Diagnostic(Code.PARTLY_METERED, text)
        if names := [region.name for region in self._regions if region.left_open]:
            text = f"still open at the end, and closed there: {some_of(names)}."
            yield Diagnostic(Code.LEFT_OPEN, text)
        if names := [region.name for region in self._regions if region.too_short]:
            text = (
                f"too short for the sensors: {some_of(names)}. Calls under two samples long get "
                f"their neighbours' power. {self._too_short_remedy}, or tag a longer part."
            )
            yield Diagnostic(Code.TOO_SHORT, text)


def _place_in_list(diagnostic: Diagnostic) -> int:
    if diagnostic.is_shown:
        return 0
    is_loss = diagnostic.severity == Severity.ERROR or diagnostic.code == Code.NODES_LACKING
    return 1 if is_loss else 2


def _add_known(total: float, more: float) -> float:
    """Adds, where NaN means "not measured", which must neither count as zero nor spoil a sum."""
    if math.isnan(more):
        return total
    return more if math.isnan(total) else total + more
