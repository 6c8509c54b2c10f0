"""Without a gather, each node saves its bundle beside the output, and the last one merges."""

import os
import time
from contextlib import suppress

from moneq.agent.sampling.spool import remove as remove_spool
from moneq.agent.saving.via_mpi import import_writer, outcome
from moneq.agent.server import rendezvous
from moneq.common import private_files
from moneq.common.errors import Error, cause
from moneq.common.files import remove
from moneq.common.protocol import Json
from moneq.store import node_registry, staging
from moneq.store.bundle import decode
from moneq.store.run_info import (
    NodeInfo,
    RunInfo,
)

_ELECTED, _REMADE = "elected", "remade"
_OTHER_PLACE = "With `--to FILE` it writes to another place."


def save(bundle: bytes, identity: NodeInfo, spool: str, is_heir: bool) -> Json:
    """Returns what was published if this node made the file, or else a `problem`."""
    run = identity.run
    try:
        deposit(bundle, identity, run.staging_folder)
    except OSError as error:
        compact(bundle, identity, spool)
        problem = (
            f"cannot save beside {run.output} ({cause(error)}). The data stays in "
            f"{os.path.dirname(spool)} on the job's nodes. Mend that, and run `moneq recover` on "
            f"the file's path there, before they are wiped. {_OTHER_PLACE}"
        )
        return {"problem": problem, "has_failed": True}
    result = _merge_if_last(run, identity.number, is_heir)
    remove_spool(spool)  # Only now, so that an heir can take over if this agent dies merging.
    return result


def deposit(bundle: bytes, identity: NodeInfo, parts: str) -> None:
    """One that the node's own agent made stays, as it knew more than its spool tells."""
    node = identity.number
    if saved_bundle(parts, node) is None:
        staging.save(parts, node, staging.BUNDLE, bundle)
    if identity.entry and not node_registry.is_registered(parts, node, identity.entry):
        _touch(os.path.join(parts, _REMADE))  # Somebody removed the folder.
        node_registry.register(parts, node, identity.entry, identity.name)


def saved_bundle(folder: str, node: int) -> bytes | None:
    with suppress(OSError, Error):
        data = private_files.read_whole(staging.path_of(folder, node, staging.BUNDLE))
        return None if decode(data).node.is_lost else data
    return None


def compact(bundle: bytes, identity: NodeInfo, spool: str) -> None:
    """Leaves a bundle in the spool in place of its arrays, which are mostly empty."""
    with suppress(OSError):
        staging.save(spool, identity.number, staging.BUNDLE, bundle)
        arrays = (name for name in os.listdir(spool) if name.startswith(("stream-", "clocks")))
        remove(*(os.path.join(spool, name) for name in arrays))


def _merge_if_last(run: RunInfo, node: int, is_heir: bool) -> Json:
    output, parts = run.output, run.staging_folder
    recover = f"run `moneq recover` on {output}."
    try:
        if not _is_last(parts, run, node):
            return {"problem": f"the data is in {parts}. If no file appears, {recover}"}
        # Many nodes can all be last. An heir's agent may have died after it was elected.
        if not _touch(os.path.join(parts, _ELECTED)) and not is_heir:
            return {}
        import_writer()
        from moneq.store.write.merge import merge

        published = merge(parts, output)
    except Exception as error:
        if not os.path.lexists(parts):
            return {}
        problem = f"cannot write {output} ({cause(error)})."
        remedy = f"The data is in {parts}. Mend that, and {recover} {_OTHER_PLACE}"
        return {"problem": f"{problem} {remedy}", "has_failed": True}
    return outcome(published) if published else {}


def _touch(path: str) -> bool:
    """Returns whether it is new."""
    try:
        open(path, "x").close()
    except FileExistsError:
        return False
    return True


def _is_last(parts: str, run: RunInfo, node: int) -> bool:
    if count := run.nodes:
        # Most nodes soon meet one that is absent. Each listing them all would be quadratic.
        others = ((node + step) % count for step in range(1, count))
        return all(os.path.exists(staging.path_of(parts, n, staging.BUNDLE)) for n in others)

    def have_all_saved() -> bool:
        return staging.saved_nodes(parts) >= node_registry.entries(parts).keys()

    if (
        os.path.exists(os.path.join(parts, _REMADE))
        and node_registry.registered_ranks(parts) < run.ranks
    ):
        return False
    while have_all_saved():
        if not rendezvous.may_grow(run):
            rendezvous.close(run)
            return have_all_saved()  # A node may have joined just before.
        time.sleep(0.05)
    return False  # The node that has yet to save will ask again.
