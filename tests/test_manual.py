"""The manual stays short, describes the present, and can all be reached from the README."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text(encoding="utf-8")
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
}
MOST_WORDS = 22_000
# A hash with only digits or only letters could be a number or a word, so it counts only after "commit".
COMMIT = re.compile(r"(?<![\w.-])(?=\d*[a-f])(?=[a-f]*\d)[\da-f]{7,40}\b|(?<=[Cc]ommit )`?[\da-f]{7,40}\b")


def test_the_written_pages_keep_within_their_budget_of_words():
    words = {page: len(text.split()) for page, text in PAGES.items() if not page.startswith("docs/reference/")}
    assert sum(words.values()) <= MOST_WORDS, words


def test_no_page_names_a_commit():
    assert not {page: named for page, text in PAGES.items() if (named := COMMIT.findall(text))}


@pytest.mark.parametrize(
    ("text", "is_commit"),
    [
        ("measured at `597186b`, on one thread", True),
        ("Commit 1234567 was slower", True),
        ("/tree/79c6119a0f3e5d7c79c6119a0f3e5d7c79c6119a", True),
        ("16777216 elements of bfloat16 are defaced", False),
    ],
)
def test_a_commit_is_told_from_numbers_and_words(text, is_commit):
    assert bool(COMMIT.search(text)) == is_commit


def test_the_readme_links_to_every_page():
    linked = set(re.findall(r"\]\(([^)#\s]+)", PAGES["README.md"]))
    assert not PAGES.keys() - linked - {"README.md"}
