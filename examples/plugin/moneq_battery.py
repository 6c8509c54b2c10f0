"""A moneq back end: what a laptop draws from its battery."""

from collections.abc import Iterator
from pathlib import Path

from moneq.plugin import Backend, Machine, Sensor, TextNumber, Unavailable


class Battery(Backend):
    refresh_s = 1.0

    def discover(self, machine: Machine) -> Iterator[Sensor]:
        batteries = sorted(Path(machine.path("/sys/class/power_supply")).glob("BAT*"))
        if len(batteries) != 1:
            raise Unavailable("there is not exactly one battery", "Use another back end.")
        battery = batteries[0]

        def watts() -> float:
            # While it charges, its power is not the laptop's. An exception is a gap.
            if (battery / "status").read_text().strip() != "Discharging":
                raise ValueError("the laptop is plugged in")
            return int((battery / "power_now").read_text()) / 1e6

        yield Sensor("power", "node", "W", watts, limits="It works only while unplugged.")
        # A number in a file is read without the GIL.
        voltage = TextNumber(str(battery / "voltage_now"))
        yield Sensor("voltage", "other", "V", voltage, scale=1e-6, device="battery")
