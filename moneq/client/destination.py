"""Chooses the output before the run, while a mistake is still cheap."""

import os
import re
import sys
import time
from contextlib import suppress

from moneq import _output
from moneq._errors import INSTEAD, cause
from moneq.client.launcher import job_and_step


def choose(wanted: str | None, run_id: str, problems: list[str]) -> str | None:
    """The wanted path or the nearest that can be written, or None if there is none."""
    failure = ""
    for place in dict.fromkeys(filter(None, (wanted, ".", os.environ.get("TMPDIR"), "/tmp"))):
        try:
            is_folder = place != wanted or place.endswith("/") or os.path.isdir(place)
            path = _default_name_in(place) if is_folder else _file(place)
            # Only a real attempt tells of a read-only mount or a spent quota.
            _write_and_remove(_output.temporary_name(path, run_id))
        except OSError as error:
            shown = "the working folder" if place == "." else place
            failure = failure or (
                f"cannot write to {shown} ({cause(error)}). "
                "Set MONEQ_OUTPUT to a file in a folder that you can write to."
            )
            continue
        if failure:
            problems.append(f"{failure}{INSTEAD}the output goes to {path}.")
        return path
    problems.append(f"{failure} Nothing is measured.")
    return None


def move_earlier_file(path: str) -> None:
    with suppress(OSError):  # If it stays, this run takes the numbered name instead.
        if os.path.lexists(path):
            _output.move_to_free_name(path, path)


def _file(path: str) -> str:
    path = os.path.realpath(path) if os.path.islink(path) else path
    if os.path.exists(path) and not os.path.isfile(path):
        raise OSError(0, "it is not a regular file")
    return path


def _default_name_in(folder: str) -> str:
    script = sys.argv[0] if sys.argv and sys.argv[0] not in ("", "-", "-c", "-m") else "python"
    program = os.path.basename(script.removesuffix("/__main__.py")).removesuffix(".py")
    label = f"{program[:64]}-{job_and_step()[:64] or time.strftime('%Y%m%d-%H%M%S')}"
    name = "moneq-" + re.sub(r"[^\w.+-]", "_", label) + ".h5"
    # A free name, so that the path that an earlier Finalize returned stays right.
    names = _output.numbered_names(os.path.join(os.path.abspath(folder), name))
    return next(path for path in names if not os.path.lexists(path))


def _write_and_remove(path: str) -> None:
    with open(path, "xb", buffering=0) as file:
        try:
            file.write(b"\0")
        finally:
            os.unlink(path)
