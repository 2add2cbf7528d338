import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from forerun import LLM, SamplingParams
from forerun.chat.asking import Asking
from forerun.engine import Engine
from forerun.jobs.journal import Journal, open_journal
from forerun.jobs.rows import Rows
from forerun.worker import Worker

ROWS = [{"id": name, "prompt": f"Hello {name}"} for name in "abc"]


class Job:
    def __init__(self, forerun, model, folder):
        self.input, self.output = folder / "rows.jsonl", folder / "out.jsonl"
        self.arguments = ["generate", model, "--input", self.input, "--output", self.output]
        self.arguments += ["--temperature", 0, "--max-tokens", 6, "--ignore-eos"]
        self._forerun = forerun
        self.write(ROWS)

    def write(self, rows):
        self.input.write_text("".join(json.dumps(row) + "\n" for row in rows))

    def run(self, *more):
        return self._forerun(*self.arguments, *more)

    def records(self):
        records = [json.loads(line) for line in self.output.read_text(encoding="utf-8").splitlines()]
        by_id = {record["id"]: record for record in records}
        assert len(by_id) == len(records)
        return by_id

    def texts(self):
        return {key: record["text"] for key, record in self.records().items()}


@pytest.fixture
def job(forerun, tiny_target, tmp_path):
    return Job(forerun, tiny_target, tmp_path)


def test_rows_have_their_own_messages_and_settings(job, tiny_target):
    messages = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hi"}]
    job.write([{"prompt": "Hello"}, {"id": "x", "messages": messages, "temperature": 0.9, "seed": 4, "n": 2}])
    assert job.run().status == 0
    greedy = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
    sampled = SamplingParams(temperature=0.9, seed=4, n=2, max_tokens=6, ignore_eos=True)
    with LLM(tiny_target, speculative_model=None) as llm:
        first, second = llm.chat([[{"role": "user", "content": "Hello"}], messages], [greedy, sampled])
    records = job.records()
    assert (records[1]["version"], records[1]["text"], records[1]["error"]) == (1, first.outputs[0].text, None)
    assert [sample["text"] for sample in records["x"]["samples"]] == [sample.text for sample in second.outputs]


def test_a_row_that_cannot_run_becomes_an_error_record(job):
    bad = [{"prompt": "x" * 500}, {"prompt": "x", "top_p": 7}, {"prompt": "\ud800"}, {"task": "t"}, {"messages": [1]}]
    job.write([*bad, {"prompt": "fine"}, {"prompt": "fine", "logit_bias": {"9": 100}, "stop_token_ids": [9]}])
    ended = job.run("--max-model-len", 100)
    assert ended.status == 3
    assert "1 complete, 1 truncated, 5 failed" in ended.err
    records = job.records()
    for key, cause in enumerate(["100", "top_p", "surrogate", "no prompt", "messages must be"], 1):
        assert cause in records[key]["error"]


def test_failed_rows_run_again_once_mended_or_when_asked(job):
    job.write([ROWS[0], {"id": "b", "prompt": "x", "top_p": 7}, {"id": "c", "prompt": "x" * 120}])
    job.run("--max-model-len", 100)
    job.write([ROWS[0], ROWS[1], {"id": "c", "prompt": "x" * 120}])
    assert job.run().status == 3
    assert [key for key, text in job.texts().items() if text is None] == ["c"]
    assert job.run("--retry-failed").status == 0
    assert sorted(key for key, text in job.texts().items() if text is not None) == ["a", "b", "c"]


@pytest.mark.parametrize("tail", [slice(5), slice(70), slice(-1)], ids=["in its opening", "half way", "no newline"])
def test_a_rerun_mends_a_torn_line_and_does_only_what_is_left(job, tail):
    job.run()
    expected = job.texts()
    first, second, _ = job.output.read_bytes().splitlines(keepends=True)
    marked = json.loads(first) | {"text": "kept"}
    job.output.write_bytes(json.dumps(marked).encode() + b"\n" + second[tail])
    assert job.run().status == 0
    assert job.texts() == expected | {marked["id"]: "kept"}


def test_a_finished_job_loads_no_model(job, monkeypatch):
    job.run()
    monkeypatch.setattr("forerun.llm.Engine", None)
    ended = job.run()
    assert ended.status == 0
    assert "3 are from an earlier run" in ended.err


def test_rows_may_be_added_or_reordered_and_speed_settings_changed(job):
    job.run()
    before = job.output.read_bytes()
    job.write([{"id": "new", "prompt": "Hi"}, *reversed(ROWS)])
    assert job.run("--no-speculate", "--max-num-seqs", 2).status == 0
    assert job.output.read_bytes().startswith(before)
    assert sorted(job.records()) == ["a", "b", "c", "new"]


def test_a_changed_job_is_refused_and_the_results_are_untouched(job):
    job.run()
    with job.output.open("ab") as file:
        file.write(b'{"form')
    before = job.output.read_bytes()
    for rows, flags in [(ROWS[1:], ()), ([{"id": "a", "prompt": "Bye"}, *ROWS[1:]], ()), (ROWS, ("--top-k", 3))]:
        job.write(rows)
        ended = job.run(*flags)
        assert (ended.status, job.output.read_bytes()) == (2, before)
        assert "mix two jobs" in ended.err


@pytest.mark.parametrize(
    "content",
    [b"my notes", b'{"id": "a", "text": "x"}\n', b"\xff\xfe\n", b'{"format": "forerun.result", "version": 2}\n'],
)
def test_a_foreign_output_is_refused_and_untouched(job, content):
    job.output.write_bytes(content)
    ended = job.run()
    assert (ended.status, job.output.read_bytes()) == (2, content)
    assert "out.jsonl, line 1" in ended.err


def test_the_input_cannot_be_the_output(job):
    job.output.symlink_to(job.input)
    assert "also the input" in job.run().err


def test_a_second_job_on_one_output_is_refused(job):
    with open_journal(job.output, Rows(Asking())):
        ended = job.run()
    assert ended.status == 2
    assert "Another job" in ended.err
    assert job.run().status == 0


def test_only_a_few_batches_of_rows_are_in_flight(job, monkeypatch):
    in_flight = [0]
    start, append = Engine.start, Journal.append
    monkeypatch.setattr(Engine, "start", lambda *args: (in_flight.append(in_flight[-1] + 1), start(*args)))
    monkeypatch.setattr(Journal, "append", lambda *args: (in_flight.append(in_flight[-1] - 1), append(*args))[1])
    job.write([{"prompt": "Hi"}] * 12)
    job.run("--max-num-seqs", 2)
    assert (max(in_flight), len(job.records())) == (4, 12)


def test_an_engine_that_dies_blames_no_row(job, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Worker, "run", lambda *_: 1 / 0)
        assert job.run().status == 1
    assert not job.output.exists()
    assert job.run().status == 0


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_is_named(job):
    ended = job.run("--output", "/dev/full")
    assert ended.status == 1
    assert "The disk is full, so /dev/full cannot be written" in ended.err


@pytest.mark.slow
def test_a_killed_job_resumes_to_the_same_results(job):
    job.write([{"prompt": f"Row {number}", "max_tokens": 24} for number in range(40)])
    command = [sys.executable, "-c", "from forerun.cli import main; main()", *map(str, job.arguments)]
    with subprocess.Popen([*command, "--max-num-seqs", "1"]) as process:
        while process.poll() is None and not (job.output.exists() and job.output.stat().st_size):
            time.sleep(0.002)
        process.kill()
    ended = job.run()
    assert ended.status == 0
    assert "Resuming" in ended.err
    resumed = job.texts()
    job.output.unlink()
    job.run()
    assert len(resumed) == 40
    assert resumed == job.texts()


def test_a_rows_settings_under_openais_names_are_obeyed_or_refused_by_name(job):
    form = {"type": "json_schema", "json_schema": {"name": "answer", "schema": {"const": "yes"}}}
    settings = [{"max_completion_tokens": 2}, {"response_format": form, "ignore_eos": False}, {"best_of": 2}]
    job.write([{"prompt": "Hi"} | each for each in settings])
    assert job.run("--max-tokens", 20).status == 3
    records = job.records()
    assert (records[1]["completion_tokens"], records[2]["text"]) == (2, '"yes"')
    assert "cannot set best_of" in records[3]["error"]


TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"


@pytest.mark.parametrize("name", ["given.jinja", "chat_template.jinja", "tokenizer_config.json"])
def test_a_job_whose_templates_file_was_edited_is_refused(forerun, tiny_target, tmp_path, name):
    model = shutil.copytree(tiny_target, tmp_path / "model")
    (model / "chat_template.jinja").unlink(missing_ok=True)
    tokenizer_config = json.loads((model / "tokenizer_config.json").read_text())
    job, flags = Job(forerun, model, tmp_path), ("--chat-template", model / name) if name == "given.jinja" else ()

    def run_with(template):
        in_json = json.dumps(tokenizer_config | {"chat_template": template})
        (model / name).write_text(in_json if name.endswith(".json") else template)
        return job.run(*flags)

    assert run_with(TEMPLATE).status == 0
    before = job.output.read_bytes()
    job.write([*ROWS, {"id": "d", "prompt": "Hi"}])
    ended = run_with(TEMPLATE + "Answer:")
    assert (ended.status, job.output.read_bytes(), "its template" in ended.err) == (2, before, True)
    assert (run_with(TEMPLATE).status, len(job.records())) == (0, 4)


def test_a_foreign_setting_that_is_added_to_an_answered_row_is_a_change(job):
    job.run()
    job.write([ROWS[0] | {"repeat_penalty": 2}, *ROWS[1:]])
    assert "mix two jobs" in job.run().err
