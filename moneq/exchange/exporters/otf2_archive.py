"""Puts an OTF2 archive in place: its anchor file, its definitions and its folder of events."""

import os
import re
from collections.abc import Iterable
from functools import partial
from typing import Any

from moneq.common.errors import Error
from moneq.exchange.exporters.otf2_records import Archive
from moneq.exchange.exporters.trace import Trace
from moneq.exchange.otf2_library import api, failing_as, is_export
from moneq.store.publish import replacing
from moneq.store.read.run import Run
from moneq.store.read.series import Node

_LOCATION_FILE = re.compile(r"\d+\.(evt|def)")


def write(
    path: str, run: Run, nodes: Iterable[Node], trace: Trace, summary: dict[str, Any]
) -> None:
    stem = os.path.splitext(path)[0]
    parts = path, f"{stem}.def", stem
    if (taken := list(filter(os.path.lexists, parts))) and not _is_earlier_export(*parts):
        raise Error(
            f"{taken[-1]} is in the way, and is not just an earlier export. An OTF2 archive takes "
            f"{path}, {stem}.def and {stem}/. Give another name."
        )
    writing = partial(failing_as, f"cannot write {path}", "Name another place.", is_strict=True)
    with replacing(path) as draft:
        with writing():
            archive = Archive(draft, run, trace, summary)
        for node in nodes:  # Not inside `writing`, which would hide the progress bar.
            with writing():
                archive.add(node)
        with writing():
            archive.close()
        # The earlier anchor goes first and the new one comes last, so no mixture can be read.
        for part in taken:
            os.rename(part, f"{draft}.earlier-{parts.index(part)}")
        for part in parts[1:]:
            os.rename(os.path.join(os.path.dirname(draft), os.path.basename(part)), part)


def _is_earlier_export(anchor: str, definitions: str, folder: str) -> bool:
    if not os.path.isfile(anchor) or os.path.isdir(definitions):
        return False
    if any(map(os.path.islink, (anchor, definitions, folder))):
        return False
    try:
        with failing_as("", ""):
            reader = api.Reader_Open(anchor)
            is_ours = is_export(reader)
            api.Reader_Close(reader)
        files = list(os.scandir(folder)) if os.path.exists(folder) else []
    except (Error, OSError):
        return False
    return is_ours and all(file.is_file() and _LOCATION_FILE.fullmatch(file.name) for file in files)
