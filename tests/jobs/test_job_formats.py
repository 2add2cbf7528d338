"""Jobs in OpenAI's Batch format, over tables, and with tools."""

import csv
from pathlib import Path

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from forerun.files.atomic import write_atomically
from tests.cli.scripted import script
from tests.jobs.conftest import read_lines, request, write_lines
from tests.server.scripted import ScriptedWorker

THOUGHT_AND_CALL = '<think>Hm.</think><tool_call>{"name": "go", "arguments": {"to": 1}}</tool_call>'
TOOLS = [{"type": "function", "function": {"name": "go", "parameters": {"type": "object"}}}]
CHAT = {"model": "gpt-4o-mini", "messages": [{"role": "user", "content": "Hi"}]}


def read_table(name, delimiter=","):
    with open(name, encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file, delimiter=delimiter))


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
        file.write('{"id": "batch_req_v2_3-0')
    write_lines("in.jsonl", [*good, request("bad", CHAT)])
    assert (run("in.jsonl", "out.jsonl", "--max-tokens", 200).status, len(prompts)) == (0, 3)
    assert read_lines("out.jsonl", "custom_id")["call"] == results["call"]
    assert "mix two jobs" in run("in.jsonl", "out.jsonl", "--top-k", 3).err


def test_a_batch_may_ask_the_responses_api(run, monkeypatch):
    script(monkeypatch, "Yes, quite so.")
    bodies = {"whole": {"input": "Hi"}, "cut": {"input": "Hi", "max_output_tokens": 2}}
    write_lines("in.jsonl", [request(name, body, "/v1/responses") for name, body in bodies.items()])
    assert "1 complete, 1 truncated, 0 failed" in run("in.jsonl", "out.jsonl").err
    body = read_lines("out.jsonl", "custom_id")["whole"]["response"]["body"]
    assert Response.model_validate(body).output_text == "Yes, quite so."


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
    monkeypatch.setattr("forerun.llm.Engine", None)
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
    assert first == ["Bon; {n} café", "-1,5", "@old", "", "'=1+1", "stop", ""]
    assert (empty[:6], "no prompt" in empty[6], last[0]) == (["", "", "x", "+A1", "", "error"], True, "Meh")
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


def test_a_column_with_a_settings_name_is_announced_and_can_be_made_data(run, monkeypatch):
    script(monkeypatch, "Get off at Bank Street")
    Path("in.csv").write_text("Prompt,Stop,n,route\nWhere?,Bank,1,38\n")
    [line] = [line for line in run("in.csv", "cut.csv").err.splitlines() if "as settings" in line]
    assert ("stop, n." in line, "--data-column" in line, read_table("cut.csv")[1][4]) == (True, True, "Get off at ")

    assert "rows: n." in run("in.csv", "out.csv", "--data-column", "Stop").err
    assert read_table("out.csv")[1][:5] == ["Where?", "Bank", "1", "38", "Get off at Bank Street"]
    assert read_lines("out.csv.jsonl", "id")[1]["columns"] == {"Stop": "Bank", "route": "38"}
    assert "has no such column" in run("in.csv", "other.csv", "--data-column", "halt").err


@pytest.mark.parametrize("writes", [0, 1, 2])
def test_a_job_that_is_killed_while_it_writes_its_table_resumes(run, monkeypatch, writes):
    def write_then_die(*arguments):
        if len(done) == writes:
            raise KeyboardInterrupt
        done.append(write_atomically(*arguments))
        if len(done) == writes:
            raise KeyboardInterrupt

    script(monkeypatch, "Yes")
    Path("in.csv").write_text("prompt,top_p\nOne,\nTwo,7\n")
    run("in.csv", "out.csv")
    Path("in.csv").write_text("prompt,top_p\nOne,\nTwo,8\nThree,\n")
    with monkeypatch.context() as patch:
        done = []
        patch.setattr("forerun.jobs.sheet.write_atomically", write_then_die)
        assert run("in.csv", "out.csv").status == 130
    Path("in.csv").write_text("prompt,top_p\nOne,\nTwo,1\nThree,\n")
    assert run("in.csv", "out.csv").status == 0
    assert [row[2] for row in read_table("out.csv")] == ["response", "Yes", "Yes", "Yes"]


def test_a_table_without_its_digest_is_the_jobs_own_unless_it_was_edited(run, monkeypatch):
    script(monkeypatch, "Yes")
    Path("in.txt").write_text("One\n")
    run("in.txt", "out.csv")
    Path(".out.csv.sha256").unlink()
    Path("in.txt").write_text("One\nTwo\n")
    assert (run("in.txt", "out.csv").status, len(read_table("out.csv"))) == (0, 3)
    Path(".out.csv.sha256").unlink()
    Path("out.csv").write_bytes(edited := Path("out.csv").read_bytes().replace(b"Yes", b"No", 1))
    assert (run("in.txt", "out.csv").status, Path("out.csv").read_bytes()) == (2, edited)


def test_the_rows_of_an_openai_batch_guess_from_each_others_answers(run):
    body = {"prompt": [5, 6], "max_tokens": 24, "temperature": 0, "ignore_eos": True}
    write_lines("in.jsonl", [request(name, body | {"user": name}, "/v1/completions") for name in "ab"])
    run("in.jsonl", "out.jsonl", "--max-num-seqs", 1, "--speculative-config", '{"model": "[ngram]", "shape": [1, 1]}')
    usages = [each["response"]["body"]["usage"] for each in read_lines("out.jsonl", "custom_id").values()]
    first, second = (each["completion_tokens_details"]["accepted_prediction_tokens"] for each in usages)
    assert second > first
