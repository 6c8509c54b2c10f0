"""Without a gather, each node saves its bundle beside the output, and the last one merges."""

import os
import time
from typing import Any

from moneq import _bundle, _roll
from moneq._errors import Error, cause
from moneq._output import parts_folder, remove_folder
from moneq.agent import enrolling
from moneq.agent.publishing import import_writer, outcome


def save(bundle: bytes, run: dict[str, Any], node: int, spool: str) -> dict[str, Any]:
    """Returns what was published if this node made the file, or else a `problem`."""
    output = run["output"]
    parts = parts_folder(output, run["id"])
    recover = f"run `moneq recover` on {output}."
    try:
        _bundle.save(bundle, parts, node, spool)
    except Error as error:
        return {"problem": str(error), "has_failed": True}
    remove_folder(spool)

    try:
        if not _is_last(parts, run):
            return {"problem": f"the data is in {parts}. If no file appears, {recover}"}
        # Two nodes can both be last. Only one can create this file.
        open(os.path.join(parts, "merging"), "x").close()
    except (FileExistsError, FileNotFoundError):
        return {}
    try:
        import_writer()
        from moneq.store.merge import merge

        published = merge(parts, output)
    except Exception as error:
        problem = f"cannot write {output} ({cause(error)})."
        remedy = f"The data is in {parts}. Mend that, and {recover}"
        return {"problem": f"{problem} {remedy}", "has_failed": True}
    return outcome(published)


def _is_last(parts: str, run: dict[str, Any]) -> bool:
    def have_all_saved() -> bool:
        return _bundle.saved_in(parts).keys() >= set(_roll.nodes(parts, run))

    if "notice" in run:
        while have_all_saved() and enrolling.may_grow(run):
            time.sleep(0.05)
        if have_all_saved():
            enrolling.close(run)
    return have_all_saved()
