"""The `moneq` command in the test's own process, which saves loading the libraries each time."""

import io
import sys
from contextlib import redirect_stderr, redirect_stdout
from subprocess import CompletedProcess
from unittest import mock

from moneq.cli.main import main


def command(*words, status=0):
    """Checks the command's exit status, and returns its output as a subprocess would."""
    with (
        mock.patch.object(sys, "argv", ["moneq", *map(str, words)]),
        redirect_stdout(io.StringIO()) as output,
        redirect_stderr(io.StringIO()) as errors,
    ):
        try:
            found = main()
        except SystemExit as stop:
            found = stop.code
    assert found == status, errors.getvalue()
    assert "Traceback" not in errors.getvalue()
    return CompletedProcess(words, found, output.getvalue(), errors.getvalue())
