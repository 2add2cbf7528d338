import csv
import io

import pytest

from forerun.files.spreadsheets import Generated, spreadsheet

HARMLESS = [
    "+44 20 7946 0000",
    "+1 (555) 010-9999",
    "-5 stars",
    "-5 stars! Never again",
    "@ada thanks",
    "- milk\n- tea",
]
CALLS = [
    '=HYPERLINK("http://example.com")',
    "=A1",
    "+SUM(A1:A9)",
    "-2+LOG10 (5)",
    "@SUM(1)",
    "-2+3+cmd|' /C calc'!A0",
    "+'C:\\[book.xlsx]Sheet'!A1",
    "+'file:///notes.ods'#$Sheet.A1",
    " \t=NOW()",
    "\uff0bNOW\uff08\uff09",
]


def written(cell):
    [[text]] = csv.reader(io.StringIO(spreadsheet([[cell]], ",").decode("utf-8-sig"), newline=""))
    return text


@pytest.mark.parametrize("text", HARMLESS)
def test_a_users_cell_that_calls_nothing_is_unchanged_but_a_models_is_guarded(text):
    assert (written(text), written(Generated(text))) == (text, "'" + text)


@pytest.mark.parametrize("text", CALLS)
def test_a_cell_that_could_call_a_function_is_guarded(text):
    assert written(text) == written(Generated(text)) == "'" + text


@pytest.mark.parametrize("text", ["-5", "+1,5%", "a = f(b)"])
def test_a_number_or_a_sentence_is_never_guarded(text):
    assert written(text) == written(Generated(text)) == text
