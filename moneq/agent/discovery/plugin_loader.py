"""Loads a third party's back end, and has it pass for one of moneq's own."""

import os
from collections.abc import Iterator
from functools import reduce

from moneq.accounting.sensor import Sensor
from moneq.agent.imports import import_installed
from moneq.backends import plugin_api, probes
from moneq.backends.contract import Backend
from moneq.backends.machine import Machine

_TRAITS = ("refresh_s", "passing_errors", "access_remedy")


def load(name: str, target: str) -> Backend:
    """Loads a plug-in. `target` is the `module:object` of a public Backend, or of its class."""
    module, _, attribute = target.partition(":")
    found: object = import_installed(module)
    found = reduce(getattr, (attribute or "BACKEND").split("."), found)
    theirs = found() if isinstance(found, type) else found
    if not isinstance(theirs, plugin_api.Backend):
        raise TypeError(f"{target} is no moneq.plugin.Backend")
    return _PlugIn(name, theirs)


class _PlugIn(Backend):
    def __init__(self, name: str, theirs: plugin_api.Backend) -> None:
        self.name, self._theirs = name, theirs

    def discover(self, machine: Machine) -> Iterator[Sensor]:
        for sensor in self._theirs.discover(plugin_api.Machine(machine.sysroot)):
            for trait in _TRAITS:  # Only now, since it may learn them from its hardware.
                setattr(self, trait, getattr(self._theirs, trait, 0))
            yield _declared(sensor)


def _declared(sensor: object) -> Sensor:
    if not isinstance(sensor, plugin_api.Sensor):
        raise ValueError(f"discover gave {sensor!r}, which is no Sensor")
    probe = sensor.probe
    if isinstance(probe, plugin_api.TextNumber):
        probe = probes.TextNumber(os.fsdecode(probe.path))
    elif not callable(probe):
        raise ValueError(f"sensor {sensor.name!r}: its probe must be a TextNumber or a function")
    return Sensor(**vars(sensor))._replace(probe=probe, resolution=sensor.resolution or 0.0)
