"""The one exception that moneq raises of its own, and how failures are put into words."""


class Error(Exception):
    """A failure in strict mode, or a file that cannot be read."""

    __module__ = "moneq"


def cause(error: BaseException) -> str:
    """Returns a failure as a phrase, such as `permission denied`."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror[0].lower() + error.strerror[1:]
    if isinstance(error, Error):
        return str(error)
    return f"{type(error).__name__}: {error}".removesuffix(": ")
