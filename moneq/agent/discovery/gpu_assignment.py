"""Puts together what each rank may use of each GPU: which are the job's, and which only in part."""

from collections.abc import Iterable, Mapping

from moneq.accounting.sensor import Sensor
from moneq.backends.contract import Allotment


class Allotments:
    def __init__(self) -> None:
        self._by_device: dict[str, Allotment] = {}
        self._judges: dict[str, str] = {}

    def add(self, route: str, allotments: Iterable[Mapping[str, Allotment]]) -> None:
        """Two routes name a GPU's pieces differently, so the first that knows it decides."""
        for own in allotments:
            for device, more in own.items():
                if self._judges.setdefault(device, route) == route:
                    known = self._by_device.get(device, more)
                    self._by_device[device] = more._replace(
                        usable=tuple({*known.usable, *more.usable}),
                        pieces=max(known.pieces, more.pieces),
                        doubt=known.doubt or more.doubt,
                    )

    def marked(self, sensor: Sensor) -> Sensor:
        # The CPU on a module is the job's, whoever has the GPU.
        devices = (sensor.device, sensor.part_of) if sensor.kind == "gpu" else (sensor.device,)
        known = [self._by_device[device] for device in devices if device in self._by_device]
        return sensor._replace(is_unassigned=bool(known) and not known[0].usable)

    def doubts(self) -> dict[str, list[str]]:
        """What a user should know of each device, if it is counted."""
        doubts: dict[str, list[str]] = {}
        for device, own in self._by_device.items():
            doubts[device] = [own.doubt] * bool(own.doubt)
            if own.is_shared:
                doubts[device].append(
                    f"{device} is shared: the job may use only some of its {own.noun}, and "
                    "its sensors cover all of it. Others' work there is in the total."
                )
        return doubts
