"""The docs point at what exists: pages, headings, options, settings and examples."""

import functools
import re

import pytest
from docs_pages import PAGES, anchors, links, snippets
from harness import ROOT, command

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@functools.cache
def help_of(*words):
    return command(*words, "--help").stdout


@each_page
def test_every_link_leads_to_a_file_and_a_heading(page):
    for link in links(page):
        if not link.startswith("https://"):
            path, _, anchor = link.partition("#")
            target = (page.parent / path).resolve() if path else page
            assert target.exists(), link
            assert not anchor or anchor in anchors(target), link


def test_the_readme_links_to_every_page():
    linked = {ROOT / link.partition("#")[0] for link in links(PAGES[0])}
    assert set(PAGES[1:]) - linked == set()


@each_page
def test_the_commands_and_options_that_a_page_names_exist(page):
    for snippet in snippets(page):
        if snippet.language == "mention":
            named = re.match(r"moneq((?: [a-z]+)*)(.*?)(?: -- .*)?$", snippet.text)
            if named:
                known = re.findall(r"--?[\w-]+", help_of(*named[1].split()))
                assert set(re.findall(r"(?<![\w-])--?[\w-]+", named[2])) <= set(known), snippet


@each_page
def test_the_tests_and_sources_that_a_page_names_exist(page):
    folders = "bench|docs|examples|include|moneq|native|tests|tools"
    files_and_folders = rf"(?<![\w/.-])(?:{folders})/[\w/*.-]+(?:\.\w+|/(?=`))"
    for path in re.findall(files_and_folders, page.read_text("utf-8")):
        assert any(ROOT.glob(path)), path


def test_the_table_of_settings_has_every_setting():
    text = (ROOT / "docs/reference/settings.md").read_text("utf-8")
    rows = re.findall(r"^\| `(MONEQ_\w+)`", text, re.M)
    assert set(re.findall(r"MONEQ_\w+", help_of("run"))) <= set(rows)


def test_the_table_of_commands_has_every_command():
    text = (ROOT / "docs/reference/commands.md").read_text("utf-8")
    listed = re.findall(r"^    (\w+) ", help_of(), re.M)
    assert set(re.findall(r"^\| `moneq (\w+)", text, re.M)) == set(listed)


def test_the_plug_in_on_its_page_is_the_example():
    first = {}
    for snippet in snippets(ROOT / "docs/reference/plugins.md"):
        first.setdefault(snippet.language, snippet.text)
    for language, file in {"python": "moneq_battery.py", "toml": "pyproject.toml"}.items():
        assert (ROOT / "examples/plugin" / file).read_text().endswith(first[language])
