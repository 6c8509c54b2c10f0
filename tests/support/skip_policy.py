"""A pytest plug-in that makes a skip a failure, so that a missing tool cannot drop tests unseen."""

import re

import pytest


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail each test that skips")
    parser.addoption(
        "--expect-skip",
        action="append",
        default=[],
        metavar="REGEX",
        help="with --no-skips, allow the skips whose 'TEST: REASON' has a match",
    )


# Outermost, since it is another wrapper that tells an expected failure from a skip.
@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return _fail_unexpected_skip((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """A whole file can skip too, while it is imported."""
    return _fail_unexpected_skip((yield), collector.config)


def _fail_unexpected_skip(report, config):
    if not config.getoption("no_skips") or not report.skipped or hasattr(report, "wasxfail"):
        return report
    _, _, reason = report.longrepr
    skip = f"{report.nodeid}: {reason.removeprefix('Skipped: ')}"
    if not any(re.search(pattern, skip) for pattern in config.getoption("expect_skip")):
        report.outcome = "failed"
        report.longrepr = f"Unexpected skip of {skip}\nSupply what it needs, or use --expect-skip."
    return report
