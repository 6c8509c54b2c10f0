"""`tag` as a decorator: the same as a `with` block around the function's body."""

import functools
import inspect
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager
from typing import Any


def decorate(
    region: AbstractContextManager[None], function: Callable[..., Any]
) -> Callable[..., Any]:
    """Wraps `function` so that its body runs inside `region`."""

    # Calling a generator or coroutine function runs none of its body, so a plain
    # wrapper would measure nothing.
    def generator(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        with region:
            return (yield from function(*args, **kwargs))

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        with region:
            return await function(*args, **kwargs)

    def plain(*args: Any, **kwargs: Any) -> Any:
        with region:
            return function(*args, **kwargs)

    if inspect.isasyncgenfunction(function) or inspect.isclass(function):
        raise TypeError(
            f"moneq.tag cannot decorate {function.__name__}, a class or an async generator. "
            "Put `with moneq.tag(...)` inside it."
        )
    if inspect.isgeneratorfunction(function):
        return functools.wraps(function)(generator)
    if inspect.iscoroutinefunction(function):
        return functools.wraps(function)(coroutine)
    return functools.wraps(function)(plain)
