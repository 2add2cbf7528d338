"""`--encoding` in each command that reads a user's file."""

import pytest

from tests.cli.scripted import script

QUESTION = "Почему небо голубое?"
PLAN = ["--tokens-per-day", "1M", "--price-per-hour", 1]


@pytest.mark.parametrize(
    "command",
    [
        ["generate"],
        ["chat"],
        ["generate", "--input", "in.txt", "--output", "out.jsonl"],
        ["generate", "--input", "in.csv", "--output", "out.jsonl", "--prompt-column", "text"],
    ],
    ids=" ".join,
)
def test_a_prompt_in_a_code_page_reaches_the_model_once_that_is_named(
    forerun, tiny_target, tmp_path, monkeypatch, command
):
    monkeypatch.chdir(tmp_path)
    prompts, saved = script(monkeypatch, "Yes"), QUESTION.encode("cp1251")
    (tmp_path / "in.txt").write_bytes(saved)
    (tmp_path / "in.csv").write_bytes(b"text\n" + saved)
    ended = forerun(*command, tiny_target, stdin=saved)
    assert (ended.status, "--encoding" in ended.err, prompts) == (2, True, [])
    assert forerun(*command, tiny_target, "--encoding", "windows-1251", stdin=saved).status == 0
    assert QUESTION in prompts[0]


@pytest.mark.parametrize("command", [["bench", "--input"], ["train", "--data"], ["plan", *PLAN, "--benchmark"]])
def test_the_other_commands_read_their_files_by_it(forerun, tmp_path, command):
    (path := tmp_path / "file.txt").write_text(QUESTION, encoding="utf-8")
    assert "line 1: This is not ascii text" in forerun(*command, path, "a/model", "--encoding", "ascii").err
    assert "--encoding is for the file" in forerun(*command[:-1], "a/model", "--encoding", "ascii").err


@pytest.mark.parametrize("name", ["klingon", "hex", ""])
def test_an_unknown_encoding_is_refused(forerun, name):
    ended = forerun("generate", "a/model", "--encoding", name)
    assert (ended.status, "is unknown" in ended.err) == (2, True)
