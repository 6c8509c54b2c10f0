"""Traces laid out as Score-P's are, written with the otf2 package."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import otf2
from otf2 import LocationGroupType, LocationType, MetricMode, SystemTreeDomain, Type

TICKS_PER_MS = 2_500_000
UPTIME_TICKS = 7_396_895_680_097_484


class Trace:
    """Times are in milliseconds."""

    def __init__(self, writer, first_tick):
        self._writer, self._first_tick, self.define = writer, first_tick, writer.definitions
        self.machine = self.define.system_tree_node("Linux", "machine")

    def host(self, name):
        host = self.define.system_tree_node(name, "node", self.machine)
        self.define.system_tree_node_domain(host, SystemTreeDomain.SHARED_MEMORY)
        return host

    def thread(self, rank=0, host="n0", name="Master thread", kind=LocationType.CPU_THREAD):
        group = self.define.location_group(f"MPI Rank {rank}", system_tree_parent=self.host(host))
        return self.define.location(name, kind, group=group)

    def stream(self, thread, device=0):
        place = self.define.system_tree_node(
            f"CUDA Device {device}", "CUDA Device", thread.group.system_tree_parent
        )
        context = self.define.location_group(
            "CUDA Context 1", LocationGroupType.ACCELERATOR, place, thread.group
        )
        kind = LocationType.ACCELERATOR_STREAM
        return self.define.location(f"CUDA[{device}:7]", kind, group=context)

    def events(self, location):
        return self._writer.event_writer_from_location(location)

    def tick(self, ms):
        return self._first_tick + round(ms * TICKS_PER_MS)

    def calls(self, location, *spans, **facts):
        """Each is a name, a start and an end, either of which may be None."""
        events = self.events(location)
        edges = [(end, 0, events.leave, name) for name, _, end in spans if end is not None]
        edges += [(start, 1, events.enter, name) for name, start, _ in spans if start is not None]
        for ms, _, write, name in sorted(edges, key=lambda edge: edge[:2]):
            write(self.tick(ms), self.define.region(name, **facts))

    def metric(self, name, unit, value, mode="ABSOLUTE_POINT", on=None, scope=None, **more):
        """`value` is a function of the time. Unless it is `on` a thread, it is a plug-in's."""
        times_ms, value_type = more.pop("times_ms", range(0, 1001, 10)), more.pop("type", "DOUBLE")
        member = self.define.metric_member(
            name,
            unit=unit,
            metric_mode=getattr(MetricMode, mode),
            value_type=getattr(Type, value_type),
            **more,
        )
        metric = self.define.metric_class((member,))
        if on is None:
            scope = scope or self.host("n0")
            on = self.thread(name=f"{name} of {scope.name}", kind=LocationType.METRIC)
            metric = self.define.metric_instance(metric, on, scope=scope)
        for ms in times_ms:
            self.events(on).metric(self.tick(ms), metric, [value(ms)])


@contextmanager
def trace(first_tick=UPTIME_TICKS, date_s=None):
    """Writes traces.otf2. The package would date it by the present time."""
    stamp = mock.MagicMock()
    stamp.__mul__.return_value = otf2.Undefined.TIMESTAMP.value
    clock = SimpleNamespace(time=lambda: stamp if date_s is None else date_s)
    with (
        mock.patch("otf2.writer.time", clock),
        otf2.writer.open(".", timer_resolution=1000 * TICKS_PER_MS) as writer,
    ):
        yield Trace(writer, first_tick)
