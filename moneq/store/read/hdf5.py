"""Opens a run's file. Whatever is wrong with it becomes one `Error` that names it."""

import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from moneq.common.errors import Error, cause
from moneq.store import schema

_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_NOT_OURS = "is not a moneq file. Give the .h5 file that Finalize wrote."
_UNWRITTEN = (
    "If its job is still running, `moneq report` shows it after its first checkpoint. If that was "
    "killed, run `moneq recover`."
)


@contextmanager
def opened(path: str) -> Iterator[h5py.File]:
    _check_signature(path)
    try:
        with ExitStack() as stack:
            file = stack.enter_context(_open(path, stack))
            _check_format(path, file)
            yield file
    except (OSError, LookupError, ValueError, TypeError, RuntimeError, MemoryError) as error:
        if "truncated file" in str(error) or os.path.getsize(path) < 512:
            raise Error(f"{path} is truncated. Copy it again from where it was written.") from None
        detail = str(error).strip("'\"").partition("\n")[0]
        raise Error(
            f"{path} is damaged ({detail}). Copy it again from where it was written."
        ) from None


def read_table(file: h5py.File, name: str) -> NDArray[np.void]:
    """A table as a structured array, with its text as `str`."""
    columns = schema.TABLES[name]
    stored = file[name][()]
    dtype = [(c.name, "O" if c.type == schema.TEXT else c.type) for c in columns]
    table = np.empty(len(stored), dtype)
    for column in columns:
        values: Any = stored[column.name]
        if column.type == schema.TEXT:
            values = [bytes(text).decode(errors="replace") for text in values]
        elif column.row_of and np.any((values < 0) | (values >= len(file[column.row_of]))):
            raise ValueError(f"{name} refers to a row that {column.row_of} lacks")
        table[column.name] = values
    return table


def _open(path: str, stack: ExitStack) -> h5py.File:
    try:
        # Parallel file systems often refuse locks, and a published file never changes.
        return h5py.File(path, "r", locking=False)
    except OSError:
        # HDF5 refuses that if this process has the file open with a lock, as a notebook may.
        return h5py.File(stack.enter_context(open(path, "rb")), "r")


def _check_signature(path: str) -> None:
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise Error(f"{path} {_NOT_OURS}")
        with open(path, "rb") as file:
            start = file.read(len(_HDF5_SIGNATURE))
    except FileNotFoundError as error:
        raise Error(f"cannot read {path} ({cause(error)}). Check the path. {_UNWRITTEN}") from None
    except OSError as error:
        raise Error(f"cannot read {path} ({cause(error)}). Check the path.") from None
    if not start:
        raise Error(f"{path} is empty. Copy it again from where it was written.")
    if not _HDF5_SIGNATURE.startswith(start):
        raise Error(f"{path} {_NOT_OURS}")


def _check_format(path: str, file: h5py.File) -> None:
    if str(file.attrs.get("format")) != schema.FORMAT:
        raise Error(f"{path} {_NOT_OURS}")
    version = int(file.attrs["format_version"])
    if version > schema.FORMAT_VERSION:
        raise Error(
            f"{path} has format version {version}, and this moneq reads up to version "
            f"{schema.FORMAT_VERSION}. Upgrade moneq."
        )
