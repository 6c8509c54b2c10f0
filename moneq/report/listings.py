"""The records of `moneq sensors` and `moneq cap`, which describe this node and not a run."""

from typing import NamedTuple

from moneq.accounting.sensor import Sensor


class UnavailableBackend(NamedTuple):
    backend: str
    reason: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.backend}: {self.reason}. {self.remedy}"


class ListedSensor(NamedTuple):
    sensor: Sensor
    is_counted: bool
    value: float  # It and the cost are NaN if they are not known.
    read_cost_s: float


class CheckedSensor(NamedTuple):
    """A sensor's result in the self-test. The fields are the keys of its JSON."""

    backend: str
    name: str
    tested: bool  # False if it is only shown.
    rest_w: float
    load_w: float
    gaps: int
    failures: list[str]


class SensorCheck(NamedTuple):
    passed: bool
    summary: str
    machine: str
    sensors: list[CheckedSensor]


class ListedLimit(NamedTuple):
    """A power limit. The fields are the keys of its JSON."""

    backend: str
    name: str
    kind: str
    limit_w: float | None
    min_w: float | None
    max_w: float | None
    enabled: bool
    usable: bool
