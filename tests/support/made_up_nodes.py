"""Bundles whose rows a test gives itself, for what the writer and the readers make of them."""

import moneq
from moneq.common import typed_json
from moneq.store import bundle, schema
from moneq.store.node_summary import NodeSummary
from moneq.store.run_info import RunInfo
from moneq.store.schema import NodeRow, RegionRow
from moneq.store.write.bundle_writer import BundleWriter

RUN = RunInfo("0123456789ab", "run.h5", "./made_up", {}, "0", 0)


def made_up(regions=(), row=None, sensors=(), split=(), diagnostics=(), **tables):
    """Returns a node's bundle. `regions` are names or rows, and `tables` has rows by their name."""
    regions = [RegionRow(one) if isinstance(one, str) else one for one in regions]
    row = row or NodeRow("n", complete=True)
    summary = NodeSummary(row, regions, {}, [], list(diagnostics), split=split)
    arrays = [schema.pack(columns, tables.get(name, ())) for name, columns in bundle.TABLES.items()]
    streams = [list(sensors)] if sensors else []
    arrays += [b""] * len(schema.TIMELINE_ARRAYS) * len(streams)
    rates = [bundle.StreamRate(1, 0.01)] * len(streams)
    made = bundle.Bundle(RUN, summary, typed_json.dumps(streams).encode(), rates, arrays)
    return bundle.decode(bundle.encode(made))


def written(bundles, run=RUN, diagnostics=()):
    writer = BundleWriter("run.h5", "drafts", run, diagnostics)
    for one in bundles:
        writer.add(one)
    return moneq.load(writer.publish().path)
