"""The libraries of the `all` extra, which are imported only when a command needs them."""

from collections.abc import Iterator
from contextlib import contextmanager

from moneq.common.errors import Error


@contextmanager
def needed_for(purpose: str) -> Iterator[None]:
    """Turns a failed import inside it into an Error that gives the install line."""
    try:
        yield
    except ImportError as error:
        library = (error.name or "").partition(".")[0]
        if library == "moneq":
            raise
        is_absent = isinstance(error, ModuleNotFoundError) and library
        fault = f"{library}, which is not installed" if is_absent else f"a library ({error})"
        raise Error(f'{purpose} needs {fault}. Run: pip install "moneq[all]"') from None
