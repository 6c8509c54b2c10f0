"""Asks a GPU's driver which processes use it.

A vendor's library gets a worker for this alone. In the one that samples, a call that crashed would
cost the GPU's energy, and a slow one could hold the library's lock against the samples.
"""

from collections.abc import Sequence

from moneq.agent.reading.worker import LIST_PROCESSES, BackendWorker, WorkerStarter
from moneq.agent.reading.worker_main import ListReply, ListRequest, fork
from moneq.backends.contract import Backend, GpuProcesses
from moneq.backends.machine import Machine, NeedsWorker
from moneq.settings import Settings

_START_TIMEOUT_S, _TIMEOUT_S = 30.0, 5.0


class ProcessList:
    """The processes on some of one back end's GPUs. Raises Unavailable if it has no list."""

    def __init__(
        self,
        backend: Backend,
        machine: Machine,
        settings: Settings,
        starter: WorkerStarter | None,
        devices: Sequence[str],
    ) -> None:
        self.devices = list(devices)
        self.call_s = 0.0  # How long the driver took over the latest read.
        self.worker_cpu_s = 0.0
        self._backend, self._settings, self._machine = backend, settings, machine
        self._worker: BackendWorker | None = None
        try:
            backend.gpu_processes(self._machine, [])
        except NeedsWorker:
            self._worker = BackendWorker(backend, starter or fork)

    def open(self) -> None:
        """Starts the library, if there is one, or raises Error. That can take a second."""
        if self._worker:
            request = ListRequest(self._settings._asdict(), [])
            reply = self._worker.ask(LIST_PROCESSES, request, ListReply, _START_TIMEOUT_S)
            self.worker_cpu_s = reply.cpu_s

    def read(self) -> GpuProcesses:
        """Returns the processes now. After an Error or an OSError it is of no more use."""
        if self._worker:
            request = ListRequest(None, self.devices)
            reply = self._worker.ask(LIST_PROCESSES, request, ListReply, _TIMEOUT_S)
            listed, self.call_s, self.worker_cpu_s = reply
            return listed
        return self._backend.gpu_processes(self._machine, self.devices)

    def close(self) -> None:
        if self._worker:
            self._worker.close()
