"""What back ends may ask about the node: its files, its processor and its topology."""

import os
import re
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple, Protocol


class Choices(Protocol):
    """The settings that bear on back ends. moneq/settings.py says what each means."""

    @property
    def sysroot(self) -> str: ...
    @property
    def backends(self) -> list[str] | None: ...
    @property
    def interval(self) -> dict[str, float] | None: ...
    @property
    def counters(self) -> list[str] | bool | None: ...
    @property
    def gpu_activity(self) -> bool | None: ...
    @property
    def estimate_watts(self) -> float | None: ...
    @property
    def model(self) -> str | None: ...


class NeedsOwnProcess(Exception):
    """A library is there, but it could crash or hang, so this process does not load it."""


class Place(NamedTuple):
    package: int
    die: int


class Processor(NamedTuple):
    vendor: str
    family: int
    model: int
    name: str
    threads_per_core: int

    @property
    def is_amd(self) -> bool:
        return self.vendor in ("AuthenticAMD", "HygonGenuine")


def read_text(path: str) -> str:
    """A small file's content without its padding, or "" if it cannot be read."""
    try:
        with open(path, "rb") as file:
            return file.read(4096).decode(errors="replace").strip(" \t\r\n\0")
    except OSError:
        return ""


def read_integer(path: str) -> int | None:
    return _integer(read_text(path))


def list_folder(path: str) -> list[str]:
    try:
        return sorted(os.listdir(path))
    except OSError:
        return []


def parse_cpu_list(text: str) -> list[int]:
    """The CPUs of a kernel list such as `0,28` or `0-3`."""
    return [
        cpu
        for first, last in re.findall(r"(\d{1,5})(?:-(\d{1,5}))?", text)
        for cpu in range(int(first), int(last or first) + 1)
    ]


def _integer(text: str) -> int | None:
    return int(text) if text.isascii() and text.isdigit() else None


class Machine:
    def __init__(self, settings: Choices) -> None:
        self.settings, self.sysroot = settings, settings.sysroot
        self.may_load_libraries = False  # Not in a process that has to outlive their crashes.

    def path(self, absolute: str) -> str:
        return os.path.join(self.sysroot, absolute.lstrip("/"))

    @cached_property
    def processor(self) -> Processor:
        # Only the first entry: the kernel may wake each CPU that it describes.
        first = next(self._cpuinfo(), {})
        threads, cores = (_integer(first.get(key, "")) or 1 for key in ("siblings", "cpu cores"))
        return Processor(
            vendor=first.get("vendor_id", ""),
            family=_integer(first.get("cpu family", "")) or 0,
            model=_integer(first.get("model", "")) or 0,
            name=first.get("model name", ""),
            threads_per_core=max(threads // cores, 1),
        )

    @cached_property
    def places(self) -> dict[int, Place]:
        """The package and die of each online CPU, in order."""
        places = {}
        folder = self.path("/sys/devices/system/cpu")
        for entry in list_folder(folder):
            cpu = _integer(entry.removeprefix("cpu"))
            topology = f"{folder}/{entry}/topology"
            package = None if cpu is None else read_integer(f"{topology}/physical_package_id")
            if cpu is not None and package is not None:
                places[cpu] = Place(package, read_integer(f"{topology}/die_id") or 0)
        if not places:
            for block in self._cpuinfo():
                if (cpu := _integer(block.get("processor", ""))) is not None:
                    places[cpu] = Place(_integer(block.get("physical id", "")) or 0, 0)
        return dict(sorted(places.items()))

    def _cpuinfo(self) -> Iterator[dict[str, str]]:
        block: dict[str, str] = {}
        try:
            with open(self.path("/proc/cpuinfo"), encoding="utf-8", errors="replace") as file:
                for line in file:
                    key, colon, value = line.partition(":")
                    if colon:
                        block[key.strip()] = value.strip()
                    elif block:
                        yield block
                        block = {}
        except OSError:
            return
        if block:
            yield block
