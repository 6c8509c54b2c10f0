"""The names that a third-party back end imports. See docs/reference/plugins.md."""

from moneq.backends.plugin_api import Backend, Machine, Sensor, TextNumber, Unavailable

__all__ = ["Backend", "Machine", "Sensor", "TextNumber", "Unavailable"]
