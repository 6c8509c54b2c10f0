"""What a third-party back end imports. See docs/plugins.md."""

from moneq.backends.contract import Backend, Sensor, Unavailable
from moneq.backends.machine import Machine
from moneq.backends.probes import TextNumber

__all__ = ["Backend", "Machine", "Sensor", "TextNumber", "Unavailable"]
