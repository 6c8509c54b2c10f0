"""The demo's solver, and the page that is made from the back ends."""

import sys

import pytest
from harness import ROOT, execute, launch, regions, report
from sensor_table import page as sensor_table


def test_the_solver_gives_one_answer_on_any_number_of_ranks():
    answers = set()
    for ranks in (1, 3):
        launcher, _ = launch(ranks)
        solver = [sys.executable, ROOT / "examples/heat.py", "--size", "20", "--steps", "30"]
        answers.add(execute([*launcher, *solver], env={"MONEQ_OUTPUT": "run.h5"}).stdout)
    assert len(answers) == 1
    assert regions(report(), "calls")["stencil"] == 90
    assert report()["estimated"]


@pytest.mark.slow
def test_the_sensor_table_is_what_the_back_ends_say(tmp_path, built):
    published = (ROOT / "docs/reference/sensor-table.md").read_text()
    assert published == sensor_table(tmp_path, built), "run `make docs`"
