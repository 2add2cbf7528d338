"""Jobs in OpenAI's Batch format, over tables, and with tools."""

import csv
import json
import shutil
from pathlib import Path

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from tests.cli.scripted import script
from tests.server.scripted import ScriptedWorker

THOUGHT_AND_CALL = '<think>Hm.</think><tool_call>{"name": "go", "arguments": {"to": 1}}</tool_call>'
TOOLS = [{"type": "function", "function": {"name": "go", "parameters": {"type": "object"}}}]
CHAT = {"model": "gpt-4o-mini", "messages": [{"role": "user", "content": "Hi"}]}


@pytest.fixture
def run(forerun, tiny_target, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda input, output, *flags: forerun("generate", tiny_target, "--input", input, "--output", output, *flags)


def write_lines(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def read_lines(name, key):
    return {record[key]: record for record in map(json.loads, Path(name).read_text().splitlines())}


def read_table(name, delimiter=","):
    with open(name, encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file, delimiter=delimiter))


def request(identity, body, url="/v1/chat/completions"):
    return {"custom_id": identity, "method": "POST", "url": url, "body": body}


def test_an_openai_batch_gets_the_servers_answers_and_resumes(run, monkeypatch):
    prompts = script(monkeypatch, THOUGHT_AND_CALL)
    good = [request("call", CHAT | {"tools": TOOLS}), request("cut", {"prompt": "a", "max_tokens": 2}, "/completions")]
    write_lines("in.jsonl", [*good, request("bad", CHAT | {"top_p": 7}), request("stream", CHAT | {"stream": True})])
    ended = run("in.jsonl", "out.jsonl", "--max-tokens", 200)
    assert (ended.status, "1 complete, 1 truncated, 2 failed" in ended.err) == (3, True)
    results = read_lines("out.jsonl", "custom_id")
    assert all(list(each) == ["id", "custom_id", "response", "error"] for each in results.values())
    message = ChatCompletion.model_validate(results["call"]["response"]["body"]).choices[0].message
    assert (message.reasoning_content, message.tool_calls[0].function.arguments) == ("Hm.", '{"to": 1}')
    assert Completion.model_validate(results["cut"]["response"]["body"]).usage.completion_tokens == 2
    for name, cause in ("bad", "top_p"), ("stream", "stream"):
        assert (results[name]["response"]["status_code"], cause in results[name]["error"]["message"]) == (400, True)

    with open("out.jsonl", "a") as file:
        file.write('{"id": "batch_req_v1_0')
    write_lines("in.jsonl", [*good, request("bad", CHAT)])
    assert (run("in.jsonl", "out.jsonl", "--max-tokens", 200).status, len(prompts)) == (0, 3)
    assert read_lines("out.jsonl", "custom_id")["call"] == results["call"]
    assert "mix two jobs" in run("in.jsonl", "out.jsonl").err


def test_a_batch_may_ask_the_responses_api(run, monkeypatch):
    script(monkeypatch, "Yes, quite so.")
    bodies = {"whole": {"input": "Hi"}, "cut": {"input": "Hi", "max_output_tokens": 2}}
    write_lines("in.jsonl", [request(name, body, "/v1/responses") for name, body in bodies.items()])
    assert "1 complete, 1 truncated, 0 failed" in run("in.jsonl", "out.jsonl").err
    body = read_lines("out.jsonl", "custom_id")["whole"]["response"]["body"]
    assert Response.model_validate(body).output_text == "Yes, quite so."


def test_a_batch_that_was_written_in_the_first_version_is_found_done(forerun, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("batch_v1"), tmp_path / "batch"))
    command = ["generate", "HuggingFaceTB/SmolLM2-135M-Instruct", "--input", "in.jsonl", "--output", "out.jsonl"]
    assert "1 complete, 1 truncated, 0 failed; 2 are from an earlier run" in forerun(*command).err


def test_an_engine_that_dies_blames_no_request_of_a_batch(run, monkeypatch):
    script(monkeypatch, "a")
    monkeypatch.setattr(ScriptedWorker, "run", lambda *_: 1 / 0)
    write_lines("in.jsonl", [request("a", CHAT), request("b", CHAT)])
    assert (run("in.jsonl", "out.jsonl").status, Path("out.jsonl").exists()) == (1, False)


@pytest.mark.parametrize(
    ("second", "flags", "cause"),
    [
        (request("a", CHAT), [], "line 2: The custom_id 'a' is also that of line 1"),
        (request(None, CHAT), [], "line 2: A request of a batch needs a custom_id"),
        (request("b", {"input": "a"}, "/v1/embeddings"), [], "line 2: url must be"),
        (request("b", CHAT), ["--stop", "a"], "can give defaults"),
        (request("b", CHAT), ["--output", "out.csv"], "Name a .jsonl"),
    ],
)
def test_a_batch_that_cannot_run_is_refused_before_the_model_loads(run, monkeypatch, second, flags, cause):
    monkeypatch.setattr("forerun.engine.Engine", None)
    write_lines("in.jsonl", [request("a", CHAT), second])
    ended = run("in.jsonl", "out.jsonl", *flags)
    assert (ended.status, cause in ended.err) == (2, True), ended.err


def test_a_row_may_have_tools_and_its_other_fields_are_carried_through(run, monkeypatch):
    script(monkeypatch, THOUGHT_AND_CALL)
    write_lines("in.jsonl", [{"prompt": "Hi", "tools": TOOLS, "Gold Label": [1], "score": float("nan")}])
    assert run("in.jsonl", "out.jsonl").status == 0
    record = read_lines("out.jsonl", "id")[1]
    assert record["columns"] == {"Gold Label": [1], "score": None}
    assert (record["text"], record["reasoning"], record["content"]) == (THOUGHT_AND_CALL, "Hm.", "")
    assert record["tool_calls"][0]["function"] == {"name": "go", "arguments": '{"to": 1}'}


def test_a_table_comes_back_with_its_columns_and_no_formula(run, monkeypatch):
    prompts = script(monkeypatch, "=1+1")
    table = 'Reviews of March\nReview Text;n;Response;=Sum\n"Bon; {n} café";-1,5;@old;\n;;x;+A1\nMeh;;;\n'
    Path("in.csv").write_text(table, encoding="utf-8-sig")
    flags = "--raw", "--prompt-template", "{{{review text}}} has {N} stars"
    assert run("in.csv", "out.csv", *flags).status == 3
    assert prompts == ["{Bon; {n} café} has -1,5 stars", "{Meh} has  stars"]
    header, first, empty, last = read_table("out.csv", ";")
    assert header == ["Review Text", "n", "Response", "'=Sum", "response_2", "finish_reason", "error"]
    assert first == ["Bon; {n} café", "-1,5", "'@old", "", "'=1+1", "stop", ""]
    assert (empty[:6], "no prompt" in empty[6], last[0]) == (["", "", "x", "'+A1", "", "error"], True, "Meh")
    assert read_lines("out.csv.jsonl", "id")[1]["columns"]["Response"] == "@old"

    Path("in.csv").write_text(table.replace(";;x;", "Fine;;x;"), encoding="utf-8")
    assert (run("in.csv", "out.csv", *flags).status, len(prompts)) == (0, 3)
    assert [row[0] for row in read_table("out.csv", ";")[1:]] == ["Bon; {n} café", "Fine", "Meh"]
    Path("out.csv").write_text("my corrections")
    assert (run("in.csv", "out.csv", *flags).status, Path("out.csv").read_text()) == (2, "my corrections")


def test_each_sample_gets_a_row_and_records_under_a_tables_name_stay_records(run, monkeypatch):
    script(monkeypatch, "<think>Hm.</think>Yes")
    write_lines("in.jsonl", [{"question": "Why?", "tags": ["a"]}])
    assert run("in.jsonl", "out.tsv", "--prompt-column", "Question", "--n", 2).status == 0
    header, *rows = read_table("out.tsv", "\t")
    assert header == ["question", "tags", "sample", "response", "reasoning", "finish_reason", "error"]
    assert rows == [["Why?", '["a"]', number, "Yes", "Hm.", "stop", ""] for number in "12"]
    records = Path("out.tsv.jsonl").rename("old.csv").read_bytes()
    assert run("in.jsonl", "old.csv", "--prompt-column", "Question", "--n", 2).status == 0
    assert Path("old.csv").read_bytes() == records


@pytest.mark.parametrize(
    ("name", "flags", "cause"),
    [
        ("in.csv", ["--prompt-column", "body"], "No line has the headings body. The file begins with 'text,label'"),
        ("in.jsonl", ["--prompt-template", "{text} {text.__class__}"], "no column text.__class__, only 'text'"),
        ("in.csv", ["--prompt-template", 'Answer as {"a": 1}: {text}'], "write it twice"),
        ("in.csv", ["--prompt-template", "Hello"], "names no column"),
        ("in.csv", [], "--prompt-column"),
    ],
)
def test_a_column_that_is_not_there_is_named(run, name, flags, cause):
    Path("in.csv").write_text("text,label\na,b\n")
    write_lines("in.jsonl", [{"text": "a"}])
    ended = run(name, "out.csv", *flags)
    assert (ended.status, cause in ended.err) == (2, True), ended.err
