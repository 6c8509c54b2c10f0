"""Makes a node's spool, and runs the streams that fill it."""

import errno
import os
import stat
import time

from moneq import _sampler
from moneq.accounting.totals import NodeTotal
from moneq.agent.discovery.trial import Source
from moneq.agent.sampling import spool
from moneq.agent.sampling.schedule import Plan, plans
from moneq.agent.sampling.spool import Sizes, Spool
from moneq.agent.sampling.streams import EDGE_TIMEOUT_S, Streams
from moneq.agent.sampling.worker import Deputy
from moneq.common import private_files
from moneq.common.diagnostics import Diagnostic, setup_problem
from moneq.common.errors import Error, cause
from moneq.common.files import remove_folder
from moneq.settings import Settings


class Recording(Spool):
    def __init__(self, folder: str, plans: list[Plan], sizes: Sizes) -> None:
        super().__init__(folder, plans, sizes)
        spool.lock(folder, is_new=True)  # For as long as this process lives.
        self._stopped_ns = 0
        numbers: dict[Deputy | None, list[int]] = {None: []}
        for number, plan in enumerate(plans):
            numbers.setdefault(plan.sources[0].deputy, []).append(number)
        self._deputies = [deputy for deputy in numbers if deputy]
        self._samplers: dict[Streams | Deputy, list[_sampler.Stream]] = {}
        for deputy, own in numbers.items():
            streams = [self.streams[number] for number in own]
            self._samplers[deputy or Streams(streams)] = streams
            if deputy:
                clocks = self.clocks_path, sizes.ranks + sizes.spares, sizes.tag_limit
                deputy.attach(clocks, [(self._shapes[n], plans[n].sources) for n in own])

    def start(self) -> None:
        self.start_ns = time.monotonic_ns()
        for sampler in self._samplers:
            sampler.start(self.start_ns)
        for sampler, streams in self._samplers.items():
            self._late.update(streams[position] for position in sampler.await_start())

    def stop(self) -> None:
        if self.end_ns:
            return
        for stream in self.streams:  # First, so that no sample is dated after the end.
            stream.announce_end()
        end_ns = self._stopped_ns = time.monotonic_ns()
        for sampler in self._samplers:
            sampler.stop(end_ns)
        for sampler, streams in self._samplers.items():
            self._late.update(streams[position] for position in sampler.await_stop())
        self._note_fates()
        self.agent_cpu_s = sum(sampler.cpu_s for sampler in self._samplers)
        self.end_ns = end_ns  # Last, since a checkpoint takes it to mean that all is there.

    def reach_ns(self, total: NodeTotal) -> int:
        """A checkpoint that is taken during the stop must not seem to outlast the run."""
        reach_ns = super().reach_ns(total)
        return min(reach_ns, self._stopped_ns or reach_ns)

    def recount(self) -> None:
        """Has the live total leave out a sensor that has proved faulty."""
        counted = self.total().counted
        for position, (_, stream, column) in enumerate(self.columns):
            stream.set_counted(column, position in counted)

    def silence_the_dead(self) -> None:
        """The power that a dead deputy read last must not stay in the live total."""
        for deputy in self._deputies:
            if deputy.has_died():
                for stream in self._samplers[deputy]:
                    self._late.add(stream)
                    stream.silence()
        self._note_fates()

    def _note_fates(self) -> None:
        self.fates = {deputy.backend.name: deputy.fate for deputy in self._deputies if deputy.fate}

    def _now_ns(self) -> int:
        return time.monotonic_ns()

    def _is_stuck(self, plan: Plan, stream: _sampler.Stream, now_ns: int) -> bool:
        if plan.sources[0].deputy:
            return super()._is_stuck(plan, stream, now_ns)
        return stream.reading_times()[0] > EDGE_TIMEOUT_S


def prepare(
    sources: list[Source],
    settings: Settings,
    ranks: int,
    name: str,
    problems: list[Diagnostic],
    spares: int = 0,
) -> Recording:
    """Makes the spool in the first place that is safe and has room for it."""
    sizes, failures = Sizes(ranks, spares, settings.tag_limit, settings.memory), []
    for place in spool.places(settings.spool):
        folder = os.path.join(os.path.abspath(place), name)
        try:
            _make_folder(folder, may_make_place=place == settings.spool)
            try:
                recording = Recording(folder, plans(sources, settings), sizes)
            except BaseException:
                remove_folder(folder)
                raise
        except OSError as error:
            failures.append(f"{place} ({cause(error)})")
            continue
        if settings.spool not in (None, place):
            text = (
                f"cannot put the spool in {failures[0]}. Set MONEQ_SPOOL to a node-local folder "
                "that you can write to."
            )
            problems.append(setup_problem(text, f"{place} is used"))
        return recording
    raise Error(
        f"cannot put the spool in {' or '.join(failures)}. Set MONEQ_SPOOL to a folder with "
        "room, or lower MONEQ_MEMORY and MONEQ_TAG_LIMIT"
    )


def _make_folder(folder: str, may_make_place: bool) -> None:
    place = os.path.dirname(folder)
    private_files.refuse_planted(place)
    if may_make_place:
        os.makedirs(place, 0o700, exist_ok=True)
    if os.stat(place).st_mode & (stat.S_IWOTH | stat.S_ISVTX) == stat.S_IWOTH:
        raise OSError(errno.EACCES, "any user can replace what is in it")
    os.mkdir(folder, 0o700)
