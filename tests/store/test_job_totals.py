"""The nodes' diagnostics become the job's by their codes, whatever their texts say."""

import pytest

from moneq.common.diagnostics import Code, Diagnostic
from moneq.store.node_summary import NodeSummary
from moneq.store.schema import NodeRow
from moneq.store.write.job_totals import JobTotals


def merged(*by_node):
    totals = JobTotals("Sample more often")
    for number, diagnostics in enumerate(by_node):
        totals.add_node(NodeSummary(NodeRow(f"n{number}"), [], {}, [], diagnostics))
    return totals.diagnostics([])


def texts(*by_node):
    return [diagnostic.text for diagnostic in merged(*by_node)]


def test_a_text_that_all_nodes_have_is_said_once_and_names_none():
    warning = Diagnostic(Code.LATE_RANK, "late.")
    assert texts([warning], [warning, warning], [warning]) == ["late."]
    assert texts([], [warning], [warning]) == ["on n1 and 1 more: late."]


def test_figures_of_one_subject_are_the_first_nodes_and_name_it():
    first, second, other = (
        Diagnostic(Code.SENSOR_GAP, text, subject)
        for text, subject in (("a lacks 1 s.", "a"), ("a lacks two.", "a"), ("b lacks 1 s.", "b"))
    )
    assert texts([first], [second, other]) == [
        "on n0 and 1 more: a lacks 1 s.",
        "on n1: b lacks 1 s.",
    ]


@pytest.mark.parametrize(("code", "unseen"), [(Code.SETUP, 0), (Code.AGENT_LOST, 1)])
def test_what_one_node_has_printed_is_no_news_unless_it_fails_strict_mode(code, unseen):
    diagnostic = Diagnostic(code, "text.")
    found = merged([diagnostic._replace(is_shown=True)], [diagnostic])
    assert [one.is_shown for one in found] == [True] + [False] * unseen


def test_errors_come_before_warnings():
    warning, error = Diagnostic(Code.NODE_SHARED, "shared."), Diagnostic(Code.SENSOR_GAP, "gap.")
    assert texts([warning, error]) == ["gap.", "shared."]
