"""Jobs that releases stored. Each fixture was written by the command in its test, with SmolLM2-135M-Instruct.

Commit 597186b wrote `first_scheme`, commit 1d5e469 `second_scheme`, and version 0.2.0 `third_scheme`.
"""

import json
import os
import shutil
from datetime import datetime
from pathlib import Path

import pytest

from forerun.checkpoints.source import Source
from tests.cli.scripted import script
from tests.jobs.conftest import keep_lines, read_lines, request, write_lines

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LABELLING = (
    *("reviews.csv", "labelled.csv", "--choice", "positive", "--choice", "negative"),
    *("--prompt-template", "Is this review of {product} positive or negative? {review text}"),
)
BATCH = ("requests.jsonl", "batch.jsonl", "--max-tokens", 16, "--top-p", 0.9, "--seed", 7)
NAMED = {"type": "object", "properties": {"the name of the thing": {"type": "string"}}}
CUT = (
    *("rows.jsonl", "cut.jsonl", "--json-schema", json.dumps(NAMED | {"required": ["the name of the thing"]})),
    *(
        "--temperature",
        1,
        "--seed",
        7,
        "--system",
        "Be brief.",
        "--reasoning-effort",
        "low",
        "--kv-cache-dtype",
        "int8",
    ),
)


@pytest.fixture
def stored(run, tiny_target, tmp_path, monkeypatch):
    """Runs jobs in a copy of a fixture. A tiny model that recommends a temperature of 0.3 stands in for the hub's."""
    model, find = shutil.copytree(tiny_target, tmp_path / "model"), Source.find
    (model / "generation_config.json").write_text('{"temperature": 0.3}')
    monkeypatch.setattr(Source, "find", lambda name, *args, **named: find(str(model), *args, **named))

    def enter(name):
        monkeypatch.chdir(shutil.copytree(Path(__file__).with_name(name), tmp_path / "job"))
        return lambda *arguments: run(*arguments, "--speculative-model", "none", model=MODEL)

    enter.model = model
    return enter


def test_a_job_of_the_first_scheme_resumes_and_is_told_what_it_ignored(stored):
    run, before = stored("first_scheme"), Path("results.jsonl").read_text()
    command = ["rows.jsonl", "results.jsonl", "--chat-template", "chat.jinja", "--system", "Be brief."]
    command += ["--temperature", 0, "--max-tokens", 4]
    assert run(*command, "--top-k", 3).status == 2

    ended = run(*command)
    assert ended.status == 0
    assert all(words in ended.err for words in ("Resuming: 2 of 4", "ignored max_completion_tokens", "unnoticed"))
    assert Path("results.jsonl").read_text().startswith(before)
    assert sorted(read_lines("results.jsonl", "id")) == ["a", "b", "c", "d"]
    assert "4 are from an earlier run" in run(*command).err


def test_a_job_of_the_first_scheme_keeps_its_temperature_of_1(stored, asked):
    run, flags = stored("first_scheme"), ("--max-tokens", 16, "--stop", "END", "--logit-bias", '{"9": 1}')
    keep_lines("schema_results.jsonl", 1)
    schema = "--json-schema", '{"enum": ["Nile", "Oak", "Wren"]}'
    assert run("schema_rows.jsonl", "schema_results.jsonl", *flags, *schema).status == 0
    assert [(params.temperature, params.top_p) for _, params in asked] == [(1.0, 0.5), (1.0, 1.0)]


def test_an_older_labelling_job_goes_on_sampling_its_choices_however_often_it_resumes(stored, asked):
    run = stored("second_scheme")
    Path("labelled.csv").unlink()
    before = keep_lines("labelled.csv.jsonl", 1)
    assert "keeps that release's defaults" in run(*LABELLING).err
    assert Path("labelled.csv.jsonl").read_bytes().startswith(before)
    Path("labelled.csv.jsonl").write_bytes(Path("labelled.csv.jsonl").read_bytes().splitlines(keepends=True)[1])
    assert run(*LABELLING).status == 0
    assert [params.temperature for _, params in asked] == [1.0] * 4


@pytest.mark.parametrize("has_digest", [True, False])
def test_an_older_table_is_known_as_the_jobs_own(stored, asked, has_digest):
    run = stored("second_scheme")
    if not has_digest:
        Path(".labelled.csv.sha256").unlink()
    assert (run(*LABELLING).status, asked) == (0, [])
    assert '"Kettle","Boils fast","+44 20 7946 0000","positive"' in Path("labelled.csv").read_text()


def test_an_older_batch_keeps_the_models_temperature_under_a_choice_and_thinks_first(stored, asked, monkeypatch):
    run = stored("second_scheme")
    assert "3 are from an earlier run" in run(*BATCH).err
    assert "1 complete, 1 truncated, 0 failed; 2 are from an earlier run" in run("in.jsonl", "out.jsonl").err
    script(monkeypatch, "Oak")
    (stored.model / "chat_template.jinja").write_text(THINKING_TEMPLATE)
    requests = read_lines("requests.jsonl", "custom_id")
    write_lines("requests.jsonl", [*requests.values(), request("d", requests["c"]["body"])])
    assert run(*BATCH).status == 0
    assert run("requests.jsonl", "new.jsonl", *BATCH[2:]).status == 0
    (older_prompt, older), *_, (new_prompt, new) = asked
    assert (older.temperature, older.top_p, older_prompt.endswith("<think>\n")) == (0.3, 0.9, True)
    assert (new.temperature, new.top_p, "</think>" in new_prompt) == (0.0, 0.9, True)


THINKING_TEMPLATE = (
    "{% for message in messages %}{{ message.content }}\n{% endfor %}{{ '<think>\\n' if add_generation_prompt }}"
)


def test_an_older_jobs_cut_answers_run_again_under_a_higher_limit(stored, monkeypatch):
    run, prompts = stored("second_scheme"), script(monkeypatch, '{"the name of the thing": "Nile"}')
    assert (run(*CUT, "--max-tokens", 6).status, run(*CUT, "--max-tokens", 5).status, prompts) == (0, 2, [])
    assert "3 complete" in run(*CUT, "--max-tokens", 99).err


def test_an_older_batchs_whole_answers_stay_its_own_after_the_limit_was_raised(stored, monkeypatch):
    run, prompts = stored("second_scheme"), script(monkeypatch, "Oak")
    whole = read_lines("batch.jsonl", "custom_id")["c"]["response"]
    for _ in range(2):
        assert "3 complete" in run(*BATCH, "--max-tokens", 99).err
    assert (len(prompts), read_lines("batch.jsonl", "custom_id")["c"]["response"]) == (2, whole)


@pytest.mark.parametrize("corrected", [True, False])
def test_one_line_says_that_the_models_tokenization_was_corrected(stored, monkeypatch, corrected):
    run = stored("second_scheme")
    monkeypatch.setattr("forerun.checkpoints.corrections.tokenization_was_corrected", lambda _: corrected)
    Path("labelled.csv").unlink()
    keep_lines("labelled.csv.jsonl", 1)
    assert run(*LABELLING).err.count("tokenization has been corrected") == corrected
    assert "tokenization" not in run(LABELLING[0], "new.csv", *LABELLING[2:]).err


def test_an_older_job_takes_the_date_of_its_last_answer(stored, asked):
    run = stored("second_scheme")
    (stored.model / "chat_template.jinja").write_text("{{ strftime_now('%d %b %Y') }} {{ messages[-1].content }}")
    Path("labelled.csv").unlink()
    keep_lines("labelled.csv.jsonl", 2)
    os.utime("labelled.csv.jsonl", (datetime(2025, 3, 9, 23).timestamp(),) * 2)
    run(*LABELLING)
    assert asked[0][0].startswith("09 Mar 2025")


@pytest.mark.parametrize("command", [LABELLING, BATCH], ids=["table", "batch"])
def test_a_job_of_the_third_scheme_is_found_done_and_knows_its_weights(stored, command):
    run = stored("third_scheme")
    assert "0 failed; 3 are from an earlier run" in run(*command).err
    keep_lines("batch.jsonl", 2), keep_lines("labelled.csv.jsonl", 2)
    assert "the model's weights" in run(*command).err
