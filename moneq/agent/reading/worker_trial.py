"""Has a worker try its back end, and takes the result into the agent."""

from typing import Any, NamedTuple

from moneq import _sampler
from moneq.accounting.sensor import Sensor
from moneq.agent.reading import trial
from moneq.agent.reading.trial import BackendResult, GpuAssignments, OpenSensor, UnavailableReason
from moneq.agent.reading.worker import DISCOVER, TRY, BackendWorker
from moneq.backends.contract import Unavailable
from moneq.common.errors import Error
from moneq.settings import Settings

_REMEDY = "Check the driver's messages with dmesg, or leave it out of MONEQ_BACKENDS."
_TRIAL_TIMEOUT_S = 6.0


class DiscoverRequest(NamedTuple):
    settings: dict[str, Any]  # The fields of Settings.
    environments: list[dict[str, str]]


class DiscoverReply(NamedTuple):
    assignments: list[GpuAssignments]
    unavailable: list[UnavailableReason]  # If there is one, the whole back end is unavailable.


class TrialReply(NamedTuple):
    sensors: list[Sensor]
    first_values: list[float]
    unavailable: list[UnavailableReason]


def try_backend(
    worker: BackendWorker,
    settings: Settings,
    environments: list[dict[str, str]],
    timeout_s: float,
    only_assign: bool,
) -> BackendResult:
    """Does as `trial.try_backend`. With `only_assign` it learns the GPUs, and reads nothing."""
    backend, request = worker.backend, DiscoverRequest(settings._asdict(), environments)
    try:
        found = worker.ask(DISCOVER, request, DiscoverReply, timeout_s)
        if found.unavailable or only_assign:
            return BackendResult(backend, [], found.unavailable, found.assignments)
        reply = worker.ask(TRY, None, TrialReply, _TRIAL_TIMEOUT_S)
    except Error as error:
        return trial.failed(backend, Unavailable(str(error), _REMEDY, is_fault=True))
    sources = [
        OpenSensor(backend, sensor, _sampler.Reader(), value, worker=worker)
        for sensor, value in zip(reply.sensors, reply.first_values, strict=True)
    ]
    return BackendResult(backend, sources, reply.unavailable, found.assignments)
