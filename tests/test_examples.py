"""The demo's solver, and the programs that the docs show."""

import re
import sys
from pathlib import Path

import pytest
from harness import ROOT, execute, launch, regions, report
from sensor_table import page as sensor_table

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_solver_gives_one_answer_on_any_number_of_ranks():
    answers = set()
    for ranks in (1, 3):
        launcher, _ = launch(ranks)
        solver = [sys.executable, ROOT / "examples/heat.py", "--size", "20", "--steps", "30"]
        answers.add(execute([*launcher, *solver], env={"MONEQ_OUTPUT": "run.h5"}).stdout)
    assert len(answers) == 1
    assert regions(report(), "calls")["stencil"] == 90
    assert report()["estimated"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_python_on_each_page_runs_and_its_links_lead_somewhere(page, package):
    text = page.read_text()
    for link in re.findall(r"\]\(([\w./-]+)[#)]", text):
        assert (page.parent / link).exists()
    launch(1)
    Path("run.h5").write_bytes((ROOT / "tests/samples/format-1.h5").read_bytes())
    for source in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        assert "Traceback" not in execute([sys.executable, "-c", source]).stderr


def test_the_sensor_table_is_what_the_back_ends_say(tmp_path, built):
    assert (ROOT / "docs/sensor-table.md").read_text() == sensor_table(tmp_path, built), (
        "run `make docs`"
    )


def test_the_plug_in_on_its_page_is_the_example():
    example = (ROOT / "examples/plugin/moneq_battery.py").read_text()
    assert example.partition("\n\n")[2] in (ROOT / "docs/plugins.md").read_text()
