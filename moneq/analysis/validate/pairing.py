"""Which of a node's sensors see the same hardware, alone or in sum."""

from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

from moneq.analysis.validate import alternative_totals
from moneq.analysis.validate.alternative_totals import Sensor, Sensors, Total, backends
from moneq.common.hardware import NODE
from moneq.common.text import plural, some_of

NODE_TO_PARTS = "node and parts"


class Pair(NamedTuple):
    device: str
    sensor: Sensors
    reference: Sensors

    @property
    def key(self) -> tuple[str, tuple[str, ...], tuple[str, ...]]:
        """The same on all nodes that have this pair."""
        sensor, reference = (tuple(s.title for s in side) for side in (self.sensor, self.reference))
        return self.device, sensor, reference


class Layout:
    """What can be set side by side on a node with these sensors."""

    def __init__(self, sensors: Sequence[Sensor]) -> None:
        devices = alternative_totals.by_device(sensors)
        parts = alternative_totals.parts_of(devices)
        self.totals: list[Total] = alternative_totals.totals_of(devices, parts)
        self.warnings: list[str] = []
        self.pairs = [
            *_node_to_parts(devices.get(NODE, []), alternative_totals.widest(parts)),
            *self._in_sum(parts),
            *(
                Pair(device, (other,), (best,))
                for device, (best, *others) in devices.items()
                for other in others
            ),
        ]
        # A power reading of zero is how a card's second die looks, so only counters are news.
        counters = [sensor for sensor in sensors if sensor.unit == "J" and sensor.device]
        if still := [sensor.title for sensor in counters if sensor.device not in devices]:
            self.warnings.append(f"left out, as they never moved: {some_of(still, quote='')}.")

    def _in_sum(self, parts: alternative_totals.Parts) -> Iterator[Pair]:
        """Nothing says which of Cray's accelerators is which GPU, so only sums can be matched."""
        for kind, families in parts.items():
            for reference, sensor in combinations(families.values(), 2):
                # One sensor may cover all sockets, but each GPU has its own.
                if kind != "gpu" or len(sensor) == len(reference):
                    yield Pair(f"all {kind}", sensor, reference)
                else:
                    self.warnings.append(
                        f"{backends(sensor)} sees {plural(len(sensor), 'GPU')} and "
                        f"{backends(reference)} sees {len(reference)}, so their sums are "
                        "not paired, and their totals differ. Let both see all of the node's GPUs."
                    )


def _node_to_parts(meters: list[Sensor], parts: Total | None) -> Iterator[Pair]:
    """A meter that no other can check is set against what other back ends see inside it."""
    own = {meter.backend for meter in meters}
    if parts and len(own) == 1 and any(part.backend not in own for part in parts.summed):
        yield Pair(NODE_TO_PARTS, (meters[0],), parts.summed)
