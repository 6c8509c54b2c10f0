"""The benchmarks' arithmetic and verdicts, on figures that are given. Nothing is timed here."""

import importlib
import re

import pytest
from harness import ROOT


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench")
    return importlib.import_module


@pytest.mark.parametrize(
    ("targets", "is_met"),
    [
        ({}, True),
        ({"limit": 12, "max_ratio": 1.25}, True),
        ({"limit": 11, "max_ratio": 1.25}, False),
        ({"limit": 12, "max_ratio": 1.15}, False),
        ({"max_added": 1.9}, False),
        ({"min_added": -2}, True),
        ({"min_added": 3}, False),
    ],
)
def test_a_row_is_met_only_if_its_medians_meet_every_target(bench, targets, is_met):
    row = bench("support.results").Row(
        "A measure", "s", "another", [(12, 10), (90, 10), (9, 10)], **targets
    )
    assert (row.is_met, "MISSED" in row.cells()[-1]) == (is_met, not is_met)
    assert row.cells()[3] == "1.20 (0.90-9.00)"


def test_the_interval_of_a_slowdown_is_students(bench):
    half = 2.776445 * (2.5 / 5) ** 0.5  # With 4 degrees of freedom.
    assert bench("costs.slowdown")._interval([1, 2, 3, 4, 5]) == pytest.approx(
        (3, 3 - half, 3 + half)
    )


def test_the_parts_that_the_docs_name_exist(bench):
    text = (ROOT / "docs/development/performance.md").read_text("utf-8")
    commands = re.findall(r'make bench ARGS="(?:--rounds \d+ )?(.*?)"', text)
    assert commands
    assert set(" ".join(commands).split()) <= set(bench("overhead").PARTS)
