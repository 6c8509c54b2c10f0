"""Makes a run's file from another tool's log."""

import os
import tempfile
from collections.abc import Callable, Iterable
from typing import NamedTuple

from moneq._errors import Error
from moneq.exchange import aligning
from moneq.exchange.composing import Composer
from moneq.exchange.gathering import Gathered
from moneq.exchange.log import Log, Options
from moneq.store import draft, wording
from moneq.store.run import Run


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
    with draft.workplace(output) as folder, tempfile.TemporaryFile(dir=folder) as scratch:
        gathered = Gathered(log, scratch)
        if not gathered.spans and not gathered.rank_spans:
            raise Error("the log has no samples. Check what its tool was asked to record.")
        if run:
            frame = aligning.into(run, gathered, offset_s, node, options)
        else:
            frame = aligning.alone(gathered, offset_s or 0.0, node)
        path = os.path.join(folder, "draft.h5")
        with draft.drafting(path, run) as file:
            Composer(file, gathered, frame, run).write(command, track)
        written = Run(path)  # Reading it back shows that it is whole.
        news = [text for text in written.warnings if not run or text not in run.warnings]
        summary = wording.brief(written, news, output)
        moved = draft.publish(path, output)
    return summary + (f", and the earlier file is now {wording.printable(moved)}" if moved else "")
