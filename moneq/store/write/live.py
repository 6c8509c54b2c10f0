"""A run that has no file yet, as its latest checkpoints show it."""

import glob
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from moneq.common import private_files
from moneq.common.diagnostics import Code, Diagnostic
from moneq.common.errors import Error
from moneq.common.files import staging_folder_of
from moneq.store import staging
from moneq.store.read.run import Run
from moneq.store.write import merge

_UNFINISHED = Diagnostic(
    Code.UNFINISHED,
    "this is the latest checkpoint of a run that has not written its file. If its job has ended, "
    "run `moneq recover`.",
)


@contextmanager
def latest(path: str, track: merge.Tracker = iter) -> Iterator[Run]:
    """Yields the file, or else a private merge of the checkpoints, which are only read."""
    output = os.path.realpath(path)
    if os.path.exists(output) or not (folder := _newest_staging_folder(output)):
        yield Run(path)
        return
    with tempfile.TemporaryDirectory(prefix="moneq-report-") as scratch:
        yield Run(_merge(folder, output, scratch, track) or path)


def _newest_staging_folder(output: str) -> str:
    changed = {}
    for folder in glob.glob(staging_folder_of(glob.escape(output), "*")):
        with suppress(OSError):
            changed[folder] = os.lstat(folder).st_mtime
    return max(changed, key=changed.__getitem__, default="")


def _merge(parts: str, output: str, scratch: str, track: merge.Tracker) -> str:
    """Returns the merged file, or "" if there is nothing or the job has published meanwhile."""
    draft = os.path.join(scratch, os.path.basename(output))
    try:
        private_files.check_folder(parts)
        if not staging.node_files(parts):
            return ""
        published = merge.write(parts, draft, track, scratch, _UNFINISHED).published
    except (Error, OSError):
        if not os.path.exists(output):
            raise
        return ""
    return "" if os.path.exists(output) else published.path
