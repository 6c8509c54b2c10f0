"""A pytest plug-in that marks tests by what they were seen to use, so that no list goes stale.

CI runs every test once with --record-usage. On other Pythons and MPIs it gives that record to
--mark-usage, and selects with -m. The cases of one test function share their markers.
"""

import sys
from collections import defaultdict
from pathlib import Path

import pytest

MARKERS = {
    "mpiexec": "launches ranks on one node with this environment's own MPI",
    "subprocess": "starts another Python or an MPI launcher, other than moneq's agent",
}
_used = set()


def note_use(marker):
    """Records that the running test uses what this one of MARKERS stands for."""
    _used.add(marker)


def pytest_addoption(parser):
    parser.addoption("--record-usage", metavar="FILE", help="append what each test uses to FILE")
    parser.addoption("--mark-usage", metavar="FILE", help="mark each test with what FILE records")


def pytest_configure(config):
    for marker, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{marker}: {meaning} (set by --mark-usage)")
    if config.getoption("record_usage"):
        sys.addaudithook(_note_subprocess)


def _note_subprocess(event, arguments):
    if event == "subprocess.Popen":
        words = str(arguments[1])
        if sys.executable in words or "mpiexec" in words:
            note_use("subprocess")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    _used.clear()
    result = yield
    if path := item.config.getoption("record_usage"):
        # Appends are atomic, so that all workers can share the file.
        with open(path, "a") as record:
            record.writelines(f"{marker} {_function_id(item)}\n" for marker in _used)
    return result


@pytest.hookimpl(tryfirst=True)  # Before -m selects.
def pytest_collection_modifyitems(config, items):
    if path := config.getoption("mark_usage"):
        markers = defaultdict(set)
        for line in Path(path).read_text().splitlines():
            marker, function_id = line.split(maxsplit=1)
            markers[function_id].add(marker)
        for item in items:
            for marker in markers[_function_id(item)]:
                item.add_marker(marker)


def _function_id(item):
    return item.nodeid.partition("[")[0]
