"""Makes a run's file from another tool's log."""

import os
import tempfile
from collections.abc import Callable, Iterable
from typing import NamedTuple

from moneq.common.errors import Error
from moneq.common.text import printable
from moneq.exchange.importers.build import alignment
from moneq.exchange.importers.build.run_builder import Composer
from moneq.exchange.importers.build.sorted_log import Gathered
from moneq.exchange.importers.log import Log, Options
from moneq.store.read.run import Run
from moneq.store.summary import brief
from moneq.store.write import run_file


class Placing(NamedTuple):
    """Where the log goes."""

    run: Run | None = None
    offset_s: float | None = None  # It is added to the log's times.
    node: str | None = None


def write(
    log: Log,
    output: str,
    placing: Placing,
    options: Options,
    command: str,
    track: Callable[[range], Iterable[int]] = iter,
) -> str:
    """Returns what to tell the user."""
    run, offset_s, node = placing
    with run_file.workplace(output) as folder, tempfile.TemporaryFile(dir=folder) as scratch:
        gathered = Gathered(log, scratch)
        if not gathered.spans and not gathered.rank_spans:
            raise Error("the log has no samples. Check what its tool was asked to record.")
        if run:
            frame = alignment.into(run, gathered, offset_s, node, options)
        else:
            frame = alignment.alone(gathered, offset_s or 0.0, node)
        path = os.path.join(folder, "draft.h5")
        with run_file.drafting(path, run) as file:
            Composer(file, gathered, frame, run).write(command, track)
        written = Run(path)  # Reading it back shows that it is whole.
        news = [text for text in written.warnings if not run or text not in run.warnings]
        summary = brief(written, news, output)
        moved = run_file.publish(path, output)
    return summary + (f", and the earlier file is now {printable(moved)}" if moved else "")
