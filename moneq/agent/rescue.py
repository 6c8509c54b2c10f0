"""Without a gather, each node saves its bundle beside the output, and the last one merges."""

import os
from typing import Any

from moneq import _bundle
from moneq._errors import Error, cause
from moneq._output import parts_folder, remove_folder
from moneq.agent.publishing import import_writer


def save(bundle: bytes, run: dict[str, Any], node: int, spool: str) -> dict[str, Any]:
    """Returns what was published if this node made the file, or else a `problem`."""
    output = run["output"]
    parts = parts_folder(output, run["id"])
    recover = f"run `moneq recover` on {output}."
    try:
        _bundle.save(bundle, parts, node, spool)
    except Error as error:
        return {"problem": str(error)}
    remove_folder(spool)

    try:
        if len(_bundle.saved_in(parts)) < run["nodes"]:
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
        return {"problem": f"{problem} The data is in {parts}. Mend that, and {recover}"}
    return published._asdict()
