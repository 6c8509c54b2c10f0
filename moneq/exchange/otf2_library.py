"""The OTF2 library, whose failures would otherwise be many lines on standard error."""

import ctypes
import io
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from typing import Any

from moneq.common.errors import Error
from moneq.common.extras import needed_for

with needed_for("OTF2"):
    import otf2  # isort: skip  # First, so that the message names the package.
    import _otf2 as api

__all__ = [
    "CREATOR",
    "FLAGS_PROPERTY",
    "WARNING_PROPERTY",
    "api",
    "failing_as",
    "is_export",
    "otf2",
]

CREATOR = "moneq"  # The first word of an export's creator.
FLAGS_PROPERTY = "MONEQ::FLAGS"  # `incomplete`, and the kinds that are missing.
WARNING_PROPERTY = "MONEQ::WARNING_"

_POINTER, _CODE = ctypes.c_void_p, ctypes.c_int
_Handler = ctypes.CFUNCTYPE(
    _CODE, _POINTER, _POINTER, ctypes.c_uint64, _POINTER, _CODE, _POINTER, _POINTER
)


def is_export(reader: Any) -> bool:
    return str(api.Reader_GetCreator(reader)).startswith(f"{CREATOR} ")


@contextmanager
def failing_as(message: str, remedy: str, *, is_strict: bool = False) -> Iterator[None]:
    """`is_strict` also fails for what the library only prints, such as a write that fell short."""
    codes: list[int] = []

    def note(_data: int, _file: int, _line: int, _function: int, code: int, *_text: int) -> int:
        if code > 0:  # The others are warnings.
            codes.append(code)
        return code

    # The Python package does not wrap this function.
    register = api.Config.conf.lib.OTF2_Error_RegisterCallback
    register.argtypes, register.restype = [_Handler, _POINTER], _Handler
    handler, printed = _Handler(note), io.StringIO()
    earlier = register(handler, None)
    try:
        with redirect_stderr(printed):  # It prints what its callbacks raise.
            yield
        has_failed = is_strict and bool(codes)
    except (api.Error, otf2.error.Error, ctypes.ArgumentError, UnicodeError):
        has_failed = True
    finally:
        register(earlier, None)
    if "KeyboardInterrupt" in printed.getvalue():
        raise KeyboardInterrupt
    if has_failed:
        why = api.Error_GetDescription(api.ErrorCode(codes[0])) if codes else "invalid records"
        raise Error(f"{message} ({why[0].lower()}{why[1:]}). {remedy}")
