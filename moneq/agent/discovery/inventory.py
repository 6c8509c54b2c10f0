"""What can be read on this node, and why the rest cannot."""

from collections.abc import Container
from typing import NamedTuple

from moneq.accounting.sensor import Sensor, SensorStats
from moneq.accounting.totals import NodeTotal
from moneq.agent.discovery import sensor_json
from moneq.agent.discovery.trial import Finding, Obstacle, Source
from moneq.common.protocol import Json

# For GPUs that are there, and of which nothing more is known.
_UNSEEN_GPUS = Sensor("GPUs", "gpu", "J")


class Caveats(NamedTuple):
    """What a bundle needs of the survey."""

    remedy: str
    unread: list[Sensor]
    doubts: dict[str, list[str]]

    def to_json(self) -> Json:
        return self._asdict() | {"unread": list(map(sensor_json.to_json, self.unread))}

    @classmethod
    def from_json(cls, fields: Json) -> "Caveats":
        unread = list(map(sensor_json.from_json, fields["unread"]))
        return cls(fields["remedy"], unread, fields["doubts"])


class Survey(NamedTuple):
    sources: list[Source]
    obstacles: list[Obstacle]  # All of them, for `moneq sensors`.
    losses: list[Obstacle]  # Those that cost this run something it should have had.
    unread: list[Sensor]  # Sensors that the total might need.
    doubts: dict[str, list[str]]  # By device. They matter if it is counted.

    @property
    def in_total(self) -> list[Source]:
        """As far as is known before the run."""
        return [source for source in self.sources if source.counted]

    @property
    def is_estimated(self) -> bool:
        return any(source.backend.is_estimate for source in self.in_total)

    def remedy(self) -> str:
        """How to get a measurement, for a node that has none."""
        for obstacle in self.obstacles:
            if obstacle.sensor and obstacle.sensor.is_countable and obstacle.backend != "estimate":
                return str(obstacle)
        return "Run `moneq sensors` to see how to get a measurement."

    def caveats(self) -> Caveats:
        return Caveats(self.remedy(), self.unread, self.doubts)


def first_total(findings: list[Finding]) -> NodeTotal:
    return NodeTotal([SensorStats(s.sensor, s.first_value) for f in findings for s in f.sources])


def summed_up(
    findings: list[Finding],
    obstacles: list[Obstacle],
    load_failures: list[Obstacle],
    doubts: dict[str, list[str]],
    *,
    chosen: Container[str],
    lacks_agents: bool,
) -> Survey:
    """`chosen` are the back ends that the user named, and so expects to work."""
    total = first_total(findings)
    sources = [source for finding in findings for source in finding.sources]
    has_gpus = any(s.sensor.kind == "gpu" and s.sensor.is_countable for s in sources)
    losses = load_failures.copy()
    unread = [_UNSEEN_GPUS] * lacks_agents
    for finding in findings:
        is_wanted = finding.backend.name in chosen and not finding.sources
        for obstacle in finding.obstacles:
            sensor = obstacle.sensor
            if not obstacle.is_fault:
                is_loss = False
            elif not sensor:
                is_loss = True
                # If it gave nothing at all, another back end may have its GPUs.
                if finding.backend.is_gpu_vendor and (finding.sources or not has_gpus):
                    unread.append(_UNSEEN_GPUS)
            elif finding.backend.is_estimate:  # It is no hardware that a total could lack.
                is_loss = sensor.is_countable
            elif sensor.is_countable and not sensor.is_unassigned:
                is_news = all(sensor.device != other.device for other in unread)
                is_loss = is_news and total.is_measured and total.lacks(sensor)
                unread.append(sensor)
            else:
                is_loss = finding.backend.is_asked_for
            losses += [obstacle] * (is_wanted or is_loss)
    return Survey(
        [source._replace(counted=i in total.counted) for i, source in enumerate(sources)],
        load_failures + obstacles,
        list(dict.fromkeys(losses)),
        unread,
        doubts,
    )
