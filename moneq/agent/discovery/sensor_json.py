"""A sensor as JSON, for a process that uses what was read and does not read."""

from moneq.accounting.sensor import Sensor
from moneq.backends import probes
from moneq.common.protocol import Json


def to_json(sensor: Sensor) -> Json:
    is_job_cpu = isinstance(sensor.probe, probes.JobCpuTime)
    return sensor._asdict() | {"probe": None if is_job_cpu else probes.origin(sensor.probe)}


def from_json(fields: Json) -> Sensor:
    probe = probes.JobCpuTime() if fields["probe"] is None else probes.Elsewhere(fields["probe"])
    return Sensor(**fields)._replace(probe=probe, includes=tuple(fields["includes"]))
