"""Builds a run's file from the pieces that its nodes saved."""

import os
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import NamedTuple

from moneq.common import private_files
from moneq.common.errors import Error, cause
from moneq.common.files import PARTS_SUFFIX, remove_folder
from moneq.store import node_registry, staging
from moneq.store.bundle import Bundle, Document, decode, of_loss
from moneq.store.bundle_check import check
from moneq.store.write.bundle_writer import Published, Writer
from moneq.store.write.prefetch import ReadAhead

Tracker = Callable[[list[int]], Iterable[int]]


class Piece(NamedTuple):
    bundle: Bundle | None
    is_final: bool = False  # Nothing better of this node can turn up.
    fault: str = "it saved no data"


def best_piece(
    paths: Sequence[str], run_id: str, read: Callable[[str], bytes] = private_files.read_whole
) -> Piece:
    """Of one node's files, the intact one that reaches furthest."""
    best, furthest = Piece(None), (-2.0, False)
    for path in paths:
        try:
            bundle = check(decode(read(path)))
            if bundle.run["id"] != run_id:
                raise Error("the bundle is of another run")
        except (Error, OSError) as error:
            best = best._replace(fault=cause(error))
            continue
        is_final = "lost" not in bundle.document and f".{staging.BUNDLE}" in path[-11:]
        reach = bundle.document.get("duration_s", -1.0), is_final
        if best.bundle is None or reach > furthest:
            best, furthest = best._replace(bundle=bundle), reach
        best = best._replace(is_final=best.is_final or is_final)
    return best


def merge(
    parts: str,
    output: str,
    track: Tracker = iter,
    on_wait: Callable[[], object] = lambda: None,
) -> Published | None:
    """Returns None if another merge has done it. `parts` stays while it could yet be added to."""
    try:
        private_files.check_folder(parts)
        with staging.merging(parts, on_wait):
            published, is_whole = write(parts, output, track, parts)
            if is_whole or published.is_complete:
                remove_folder(parts)
            return published
    except (Error, OSError):
        if os.path.lexists(parts):
            raise
        return None


def write(
    parts: str, output: str, track: Tracker, drafts: str, shortcoming: str = ""
) -> tuple[Published, bool]:
    """It writes only in the folder `drafts`. Also returns whether no node can have more."""
    pieces = staging.pieces(parts)
    run = _description(pieces, parts)
    # With MPI, nodes are numbered from 0. Without, each has the number of its lowest rank.
    signatures = {} if run["nodes"] else node_registry.signatures(parts)
    nodes = list(range(run["nodes"])) or sorted({*signatures, *pieces})
    signed = run["ranks"] if run["nodes"] else sum(s.ranks for s in signatures.values())
    if shortcoming:
        run["shortcoming"] = shortcoming
    elif signed < run["ranks"]:
        run["shortcoming"] = (
            f"only the nodes of {signed} of the job's {run['ranks']} processes are in this file. "
            "Have every process take part, with MONEQ_OUTPUT in a folder that all nodes share."
        )
    names = cache(lambda: dict(enumerate(staging.note(parts, staging.NAMES).split("\n"))))

    def loss(node: int, fault: str) -> Bundle:
        name = node_registry.host(parts, node, signatures[node]) if node in signatures else ""
        name = name or names().get(node) or f"node {node}"
        return of_loss(run, name, f"{fault}, so the node is left out.")

    writer, is_whole = Writer(output, drafts, run), True
    files = ReadAhead(path for node in nodes for path in pieces.get(node, ()))
    try:
        for node in track(nodes):
            bundle, is_final, fault = best_piece(pieces.get(node, ()), run["id"], files.read)
            writer.add(bundle or loss(node, fault))
            is_whole &= is_final
    except BaseException:
        writer.abandon()
        raise
    finally:
        files.close()
    return writer.publish(), is_whole


def _description(pieces: dict[int, list[str]], parts: str) -> Document:
    """Every piece describes the whole run, so any one that is intact will do."""
    run_id = parts.removesuffix(PARTS_SUFFIX).rpartition(".")[2]
    faults = set()
    for paths in pieces.values():
        bundle, _, fault = best_piece(paths, run_id)
        if bundle:
            return dict(bundle.run)
        faults.add(fault)
    why = f" ({min(faults)})" if faults else ""
    raise Error(
        f"{parts} holds no intact data{why}. If the job has ended, run this on its nodes, where "
        "their spools may be. Otherwise remove that folder."
    )
