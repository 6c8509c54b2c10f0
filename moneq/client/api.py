"""The calls that open and close a run. The core does the work, as it does for C and Fortran."""

import atexit
import sys
from typing import TYPE_CHECKING, NamedTuple

from moneq.client import _core, process_info
from moneq.client.messages import say
from moneq.common.errors import Error

if TYPE_CHECKING:
    from mpi4py.MPI import Comm

    from moneq.client.communicator import Communicator

_EXIT_TIMEOUT_MS = 500


class Reading(NamedTuple):
    """A node's total as of its latest sample."""

    power_w: float
    energy_j: float
    estimated: bool


def initialize(comm: "Comm | None" = None, **settings: object) -> None:
    """Start measuring. Every rank of `comm` must call it.

    `comm` defaults to COMM_WORLD if the program has imported mpi4py.MPI. The settings are
    output, interval, backends, memory, tag_limit, timeline_limit, checkpoint, spool, sysroot,
    strict, quiet, estimate_watts, model, counters, gpu_activity, agent_cpus, scope and labels.
    A variable such as MONEQ_OUTPUT overrides its keyword.
    """
    communicator = _communicator(comm)
    fields, refusal = process_info.of_program(), None
    if communicator and communicator.is_part_of_world:
        fields.append(("may_be_part", "1"))
    try:
        fields += process_info.of_keywords(settings)
    except (TypeError, ValueError) as error:  # The other ranks must hear of it first.
        refusal = error
    text = str(refusal).encode(errors="backslashreplace") if refusal else None
    is_open = _core.open_run(communicator, process_info.record(fields), text)
    if refusal or not is_open:
        raise refusal or ValueError(_core.result("error"))
    raise_strict_error()


def finalize() -> str | None:
    """Stop measuring and write the file. Every rank that called Initialize must call it.

    Returns the file's path, or None if there is none.
    """
    _core.close_run()
    raise_strict_error()
    return _core.result("path")


def read() -> Reading | None:
    """Return this node's power and its energy since Initialize, or None if nothing is measured."""
    values = _core.read()
    return Reading(*values) if values else None


def raise_strict_error() -> None:
    """Raise the error, if any, that strict mode made of the latest Initialize or Finalize."""
    if error := _core.result("error"):
        raise Error(error)


def _communicator(comm: "Comm | None") -> "Communicator | None":
    mpi = sys.modules.get("mpi4py.MPI")
    if comm is not None and (mpi is None or not isinstance(comm, mpi.Intracomm) or not comm):
        raise TypeError(f"comm must be an mpi4py intracommunicator, not {comm!r}.")
    if mpi is None or not mpi.Is_initialized() or mpi.Is_finalized():
        if comm is not None:
            say("MPI is not running, so comm is ignored. Call Initialize after MPI.Init.")
        return None
    from moneq.client.communicator import Communicator

    return Communicator(mpi.COMM_WORLD if comm is None else comm)


# At import, so that it runs after a program's own atexit.register(moneq.Finalize).
atexit.register(_core.leave_run, _EXIT_TIMEOUT_MS)
