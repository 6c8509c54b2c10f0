"""What CI relies on to notice a skip, and to choose the tests for another Python or MPI."""

import re
import sys
from pathlib import Path

from harness import SUPPORT, execute

SKIPS = """
import pytest

@pytest.fixture
def browser(): pytest.skip("needs a browser")

def test_passes(): pass
def test_in_its_body(): pytest.skip("needs root")
def test_in_a_fixture(browser): pass

@pytest.mark.skipif(True, reason="needs two CPUs")
def test_by_a_marker(): pass

@pytest.mark.xfail
def test_known_fault(): assert False
"""
USES = """
import subprocess, sys
import pytest
from usage_markers import note_use

@pytest.mark.parametrize("ranks", [0, 2])
def test_job(ranks):
    if ranks:
        note_use("mpiexec")

def test_command(): subprocess.run([sys.executable, "-c", ""])
def test_in_process(): subprocess.run(["true"])
"""


def outcomes(plugin, *options, status):
    """Runs the tests in this folder, and returns pytest's word for the outcome of each."""
    Path("pytest.ini").touch()
    words = [sys.executable, "-m", "pytest", "-p", plugin, "-v", *options]
    variables = {"PYTHONPATH": SUPPORT, "PYTEST_ADDOPTS": "", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1}
    output = execute(words, status=status, env=variables).stdout
    return dict(re.findall(r"^test_\w+\.py::test_(\S+) ([A-Z]+)", output, re.M))


def test_a_skip_fails_only_if_that_is_asked_for_and_it_is_not_expected():
    Path("test_skips.py").write_text(SKIPS)
    allowed = {
        "passes": "PASSED",
        "in_its_body": "SKIPPED",
        "in_a_fixture": "SKIPPED",
        "by_a_marker": "SKIPPED",
        "known_fault": "XFAIL",
    }
    refused = allowed | {"in_its_body": "FAILED", "in_a_fixture": "ERROR", "by_a_marker": "ERROR"}
    assert outcomes("skip_policy", status=0) == allowed
    assert outcomes("skip_policy", "--no-skips", status=1) == refused
    expected = ["--expect-skip=in_its_body: needs root", "--expect-skip=two CPUs$"]
    found = outcomes("skip_policy", "--no-skips", *expected, status=1)
    assert found == allowed | {"in_a_fixture": "ERROR"}


def test_a_file_that_skips_as_a_whole_fails_too():
    Path("test_absent.py").write_text("import pytest\npytest.importorskip('absent')")
    Path("test_other.py").write_text("def test_passes(): pass")
    assert outcomes("skip_policy", "--no-skips", status=2) == {}
    found = outcomes("skip_policy", "--no-skips", "--expect-skip=import 'absent'", status=0)
    assert found == {"passes": "PASSED"}


def test_tests_are_selected_by_what_an_earlier_run_saw_them_use():
    Path("test_uses.py").write_text(USES)
    assert len(outcomes("usage_markers", "--record-usage=usage", status=0)) == 4

    def selected(markers):
        return set(outcomes("usage_markers", "--mark-usage=usage", "-m", markers, status=0))

    assert selected("mpiexec") == {"job[0]", "job[2]"}
    assert selected("not (mpiexec or subprocess)") == {"in_process"}
