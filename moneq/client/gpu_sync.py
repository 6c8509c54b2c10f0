"""`tag(name, sync=…)`: a region that waits for the GPU, so that it holds its own work alone."""

import functools
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from moneq.client import _core
from moneq.client.messages import say

_P = ParamSpec("_P")
_R = TypeVar("_R")
_CUDA_NOT_INITIALIZED = 3


class SyncedRegion:
    """Waits for the GPU before each edge of a region."""

    def __init__(self, name: str, sync: Callable[[], object] | bool) -> None:
        if sync is not True and not callable(sync):
            raise TypeError(
                f"sync must be True or a function, not {type(sync).__name__}, as in "
                'moneq.tag("solve", sync=stream.synchronize)'
            )
        self._name, self._sync = name, sync

    def __enter__(self) -> None:
        if _core.is_tagging():  # Outside a run, a tag does nothing.
            self._wait()
        _core.start_tag(self._name)

    def __exit__(self, kind: object, error: object, traceback: object, /) -> None:
        try:
            # After an exception the GPU may never finish, and a second error would hide the first.
            if kind is None and _core.is_tagging() and not self._wait():
                _warn_once()
        finally:
            _core.end_tag(self._name)

    def __call__(self, function: Callable[_P, _R]) -> Callable[_P, _R]:
        from moneq.client.decorator import decorate

        return decorate(self, function)

    def _wait(self) -> bool:
        """Waits for the GPU, and returns whether there was a function or library to ask."""
        if callable(self._sync):
            self._sync()
            return True
        torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
        if torch:
            _wait_for_torch(torch)
        if cupy:
            _wait_for_cupy(cupy)
        return bool(torch or cupy)


# Waiting on a GPU that the program has not used would make a context there, and take its memory.
def _wait_for_torch(torch: Any) -> None:
    for name in ("cuda", "xpu"):
        device: Any = getattr(torch, name, None)
        is_in_use = device and getattr(device, "is_initialized", lambda: True)()
        # Waiting would spoil a graph that is being captured.
        if is_in_use and not getattr(device, "is_current_stream_capturing", lambda: False)():
            device.synchronize()


def _wait_for_cupy(cupy: Any) -> None:
    try:
        if not cupy.cuda.driver.ctxGetCurrent() or cupy.cuda.get_current_stream().is_capturing():
            return
    except (AttributeError, RuntimeError) as error:  # On ROCm, CuPy cannot tell.
        if getattr(error, "status", None) == _CUDA_NOT_INITIALIZED:
            return
    cupy.cuda.runtime.deviceSynchronize()


@functools.cache
def _warn_once() -> None:
    say(
        "sync=True waited for nothing, as neither PyTorch nor CuPy is loaded. Give sync the "
        "function that waits for your GPU."
    )
