"""The manual shows the figures of benchmarks/figures.json. `python -m benchmarks --render` writes them into it."""

import re

import pytest

from benchmarks import pages
from benchmarks.record import Record
from benchmarks.tables import MISSING, number, with_range
from forerun.errors import InputError

README, MANUAL = pages.PAGES


def marked(page):
    return [name for _, name, _ in pages.MARKED.findall(page.read_text(encoding="utf-8"))]


@pytest.mark.parametrize("page", pages.PAGES, ids=lambda page: page.name)
def test_a_page_has_the_saved_figures(page):
    assert page.read_text(encoding="utf-8") == pages.rendered(page, Record.read(pages.FIGURES))


def test_the_chart_has_the_saved_figures():
    """Only its labels are compared, since its layout changes with matplotlib's version."""

    def labels(svg):
        return sorted(re.findall(r">([^<>]+)</text>", svg))

    assert labels(pages.CHART.read_text(encoding="utf-8")) == labels(pages.chart(Record.read(pages.FIGURES))) != []


def test_each_table_stands_once_and_the_readme_repeats_only_the_headline():
    only_named = re.findall(r"^\| `(\S+)` \|", MANUAL.read_text(encoding="utf-8"), re.MULTILINE)
    assert sorted(marked(MANUAL) + only_named) == sorted(pages.blocks(Record()))
    assert marked(README) == ["headline"]


def test_no_table_lacks_a_figure():
    assert MISSING not in MANUAL.read_text(encoding="utf-8")


def test_only_what_is_between_the_markers_is_replaced(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("Before 1.\n<!-- figures: sampled -->\n| stale |\n<!-- /figures -->\nAfter 2.\n")
    figures = {"sampled": {"SmolLM3-3B, 4 bits": {"kept": 0.876}}}
    text = pages.rendered(page, Record(parts=figures))
    assert "| SmolLM3-3B | 4 bits | 0.88 |\n| OLMo-2-1B | 4 bits | not measured |" in text
    assert text.startswith("Before 1.\n<!--") and text.endswith("-->\nAfter 2.\n") and "stale" not in text


def test_a_marker_that_no_part_knows_is_refused(tmp_path):
    (tmp_path / "page.md").write_text("<!-- figures: other --><!-- /figures -->")
    with pytest.raises(InputError, match="'other'"):
        pages.rendered(tmp_path / "page.md", Record())


def test_numbers_have_three_digits_and_a_ratio_has_its_range():
    assert [number(value) for value in (0.5, 9.996, 12.34, 99.96, 1234.5)] == ["0.50", "10.0", "12.3", "100", "1,234"]
    assert with_range({"speed_up": 2.5, "by_repeat": [2.6, 2.1, 2.8]}) == "2.50 (2.10\N{EN DASH}2.80)"
    assert with_range({"speed_up": 2.5, "by_repeat": [2.5]}) == "2.50"
