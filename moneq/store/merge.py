"""Builds a run's file from the bundles that its nodes saved."""

from moneq import _bundle, _roll
from moneq._errors import Error, cause
from moneq._output import remove_folder
from moneq.store.writer import Published, Writer


def merge(parts: str, output: str) -> Published:
    """The folder `parts` is removed only if every node's bundle went into the file."""
    paths = _bundle.saved_in(parts)
    run = _description(paths, parts)
    signed = run["ranks"] if run["nodes"] else _roll.signed_ranks(parts)
    if signed < run["ranks"]:
        run["shortcoming"] = (
            f"only the nodes of {signed} of the job's {run['ranks']} processes are in this file. "
            "Have every process take part, with MONEQ_OUTPUT in a folder that all nodes share."
        )
    writer, is_whole = Writer(output, run), True
    try:
        for node in _roll.nodes(parts, run):
            try:
                bundle = _read(paths[node])
            except (KeyError, Error, OSError) as error:
                why = cause(error) if node in paths else "it saved no data"
                lost = f"{why}, so the node is left out."
                bundle = _bundle.Bundle({"name": f"node {node}", "ranks": [], "lost": lost}, [])
                is_whole = False
            writer.add(bundle)
    except BaseException:
        writer.abandon()
        raise
    published = writer.publish()
    if is_whole:
        remove_folder(parts)
    return published


def _read(path: str) -> _bundle.Bundle:
    with open(path, "rb") as file:
        return _bundle.decode(file.read())


def _description(paths: dict[int, str], parts: str) -> _bundle.Document:
    """Every bundle describes the whole run, so any one that is intact will do."""
    for path in paths.values():
        try:
            return dict(_read(path).document["run"])
        except (Error, OSError):
            continue
    raise Error(f"{parts} holds no intact bundle. If the job is still running, wait for it.")
