"""What a third-party back end imports. See docs/plugins.md."""

from moneq.backends.third_party import Backend, Machine, Sensor, TextNumber, Unavailable

__all__ = ["Backend", "Machine", "Sensor", "TextNumber", "Unavailable"]
