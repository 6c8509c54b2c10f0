"""A vendor's shared library. Back ends call it to find devices, and the sampler to read them."""

import ctypes
from collections.abc import Sequence

from moneq.backends.contract import Unavailable
from moneq.backends.probes import Call, Out


class Library:
    def __init__(self, names: Sequence[str], remedy: str) -> None:
        """`names` are sonames for the loader's path, and then whole paths."""
        reason = f"{names[0]} is not on the loader's path"
        for name in names:
            try:
                self._library = ctypes.CDLL(name)
            except OSError as error:
                if not str(error).startswith(f"{name}: cannot open"):
                    reason = f"cannot load {name} ({error})"
            else:
                self.name, self._remedy = name, remedy
                return
        raise Unavailable(reason, remedy)

    def address(self, function: str) -> int:
        """0 if this version of the library lacks it."""
        return ctypes.cast(getattr(self._library, function, None) or 0, ctypes.c_void_p).value or 0

    def run(self, function: str, *arguments: object) -> int:
        """Calls it now, and returns its status."""
        if not self.address(function):
            raise Unavailable(f"{self.name} has no {function}", self._remedy)
        return int(self._library[function](*arguments))

    def require(self, function: str, *arguments: object) -> None:
        if status := self.run(function, *arguments):
            raise Unavailable(f"{function} failed with code {status}", self._remedy)

    def call(
        self,
        function: str,
        *arguments: int | Out,
        memory: bytes = bytes(8),
        parent: Call | None = None,
        free: str = "",
    ) -> Call:
        """Declares a call for the sampler. If a function is missing, so are its sensors."""
        free_address = self.address(free) if free else 0
        address = self.address(function) if free_address or not free else 0
        return Call(function, address, arguments, memory, parent, free_address)
