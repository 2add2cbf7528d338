"""What a rerun keeps, redoes and refuses, in both formats."""

import json
import shutil
from datetime import date
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.checkpoints.test_lora import write_adapter
from tests.cli.scripted import script
from tests.jobs.conftest import keep_lines, read_lines, request, write_lines
from tests.server.scripted import ScriptedWorker

ANSWER = '{"city": "Paris"}'
SCHEMA = {"type": "json_schema", "json_schema": {"name": "answer", "schema": {"type": "object"}}}


class Job:
    """Rows by id, each with its own settings."""

    def __init__(self, run, is_batch):
        self._run, self._is_batch = run, is_batch
        self.write(a={}, b={}, c={})

    def write(self, **settings):
        bodies = {key: {"messages": [{"role": "user", "content": key}]} | own for key, own in settings.items()}
        rows = (request(key, body) if self._is_batch else body | {"id": key} for key, body in bodies.items())
        write_lines("in.jsonl", rows)

    def run(self, *flags, **options):
        return self._run("in.jsonl", "out.jsonl", "--speculative-model", "none", *flags, **options)

    def records(self):
        return read_lines("out.jsonl", "custom_id" if self._is_batch else "id")

    def texts(self):
        return {
            key: each["response"]["body"]["choices"][0]["message"]["content"] if self._is_batch else each["text"]
            for key, each in self.records().items()
        }

    def failed(self):
        return sorted(key for key, record in self.records().items() if record["error"])

    def refusal(self, *flags, **options):
        before, ended = Path("out.jsonl").read_bytes(), self.run(*flags, **options)
        assert (ended.status, Path("out.jsonl").read_bytes()) == (2, before)
        return ended.err


@pytest.fixture(params=["rows", "batch"])
def job(run, request):
    return Job(run, request.param == "batch")


@pytest.fixture
def model(tiny_target, tmp_path):
    return shutil.copytree(tiny_target, tmp_path / "model")


def test_a_cut_answer_under_a_schema_fails_and_a_higher_limit_redoes_only_what_was_cut(job, monkeypatch):
    prompts = script(monkeypatch, ANSWER)
    held = {"response_format": SCHEMA}
    job.write(held=held, free={}, roomy=held | {"max_tokens": 50}, capped={"max_tokens": 2})
    ended = job.run("--max-tokens", 4)
    assert (ended.status, "1 complete, 2 truncated, 1 failed" in ended.err, job.failed()) == (3, True, ["held"])
    before = job.records()
    assert (job.run("--max-tokens", 4).status, len(prompts)) == (3, 4)
    assert "max_tokens has been lowered" in job.refusal("--max-tokens", 3)

    assert (job.run("--max-tokens", 40).status, len(prompts)) == (0, 6)
    assert (job.texts()["held"], job.texts()["free"]) == (ANSWER, ANSWER)
    assert all(job.records()[key] == before[key] for key in ("roomy", "capped"))
    assert (job.run("--max-tokens", 40).status, job.run().status, len(prompts)) == (0, 0, 6)


def test_rows_may_raise_their_own_limits(job, monkeypatch):
    prompts = script(monkeypatch, ANSWER)
    job.write(cut={"max_tokens": 2}, whole={"max_completion_tokens": 50})
    job.run()
    job.write(cut={"max_tokens": 60}, whole={"max_completion_tokens": 60})
    assert (job.run().status, len(prompts), set(job.texts().values())) == (0, 3, {ANSWER})


def test_a_whole_answer_that_ends_at_the_limit_has_not_failed(job, monkeypatch):
    script(monkeypatch, "{}")
    constraints = {"json": {"response_format": SCHEMA}, "choice": {"guided_choice": ["{}", "no"]}}
    job.write(**constraints, longer={"guided_choice": ["{}!", "no"]})
    assert (job.run("--max-tokens", 2).status, job.failed()) == (3, ["longer"])


def test_answers_that_are_to_be_redone_stay_if_the_model_does_not_load(job, monkeypatch):
    script(monkeypatch, ANSWER)
    job.run("--max-tokens", 2)
    assert "max_model_len" in job.refusal("--max-tokens", 40, "--max-model-len", "10m")


def change_one_number(path):
    tensors = load_file(path)
    tensors[min(tensors)].view(-1)[0] += 1
    save_file(tensors, path, {"format": "pt"})


@pytest.mark.parametrize("kept", [2, 3], ids=["half done", "finished"])
def test_overwritten_weights_are_refused(job, model, kept):
    job.run("--max-tokens", 2, model=model)
    keep_lines("out.jsonl", kept)
    change_one_number(model / "model.safetensors")
    assert "but the model's weights changed" in job.refusal("--max-tokens", 2, model=model)


def test_a_new_generation_config_is_refused_but_files_that_were_only_copied_are_not(job, model, tiny_target):
    job.run("--max-tokens", 2, model=model)
    keep_lines("out.jsonl", 1)
    (model / "generation_config.json").write_text('{"temperature": 0.2}')
    assert "the model's config or tokenizer" in job.refusal("--max-tokens", 2, model=model)
    shutil.rmtree(model)
    shutil.copytree(tiny_target, model, copy_function=shutil.copyfile)
    assert job.run("--max-tokens", 2, model=model).status == 0


def test_an_overwritten_adapter_is_refused(job, tiny_target, tmp_path):
    module, size = "model.layers.0.self_attn.q_proj", load_file(tiny_target / "model.safetensors")
    rows, columns = size["model.layers.0.self_attn.q_proj.weight"].shape
    factors = {f"{module}.lora_A.weight": torch.ones(2, columns), f"{module}.lora_B.weight": torch.zeros(rows, 2)}
    adapter = write_adapter(tmp_path / "adapter", tiny_target, factors)
    assert job.run("--max-tokens", 2, model=adapter).status == 0
    keep_lines("out.jsonl", 1)
    change_one_number(adapter / "adapter_model.safetensors")
    assert "but the adapter changed" in job.refusal("--max-tokens", 2, model=adapter)


def test_another_verification_is_refused(job, monkeypatch):
    script(monkeypatch, "Yes")
    job.run()
    keep_lines("out.jsonl", 1)
    rejection = "--speculative-model", "[ngram]", "--speculative-config", '{"verification": "rejection"}'
    assert "but the verification of guesses changed" in job.refusal(*rejection)


def test_a_job_keeps_the_date_on_which_it_began(job, monkeypatch):
    class Calendar(date):
        today = staticmethod(lambda: date(2031, 12, 31))

    prompts, template = script(monkeypatch, "Yes"), ("--chat-template", "{{ strftime_now('%d %B %Y') }}")
    with monkeypatch.context() as patch:
        patch.setattr("forerun.jobs.resuming.date", Calendar)
        job.run(*template)
    keep_lines("out.jsonl", 1)
    assert "--chat-template-date 2031-12-31" in job.refusal(*template, "--chat-template-date", "2032-01-01")
    assert (job.run(*template).status, prompts) == (0, ["31 December 2031"] * 5)


def test_a_seed_gives_every_row_the_same_text_whether_or_not_the_job_was_resumed(job):
    job.write(**{f"row {number}": {} for number in range(8)})
    flags = "--max-tokens", 8, "--temperature", 5
    job.run(*flags, "--seed", 7)
    whole = job.texts()
    keep_lines("out.jsonl", 3)
    job.run(*flags, "--seed", 7, "--max-num-seqs", 1)
    assert job.texts() == whole
    Path("out.jsonl").unlink()
    job.run(*flags, "--seed", 8)
    assert job.texts() != whole


def test_rows_get_the_models_defaults_and_a_choice_is_greedy_unless_a_temperature_is_given(
    job, model, asked, monkeypatch
):
    script(monkeypatch, "yes")
    (model / "generation_config.json").write_text(json.dumps({"temperature": 0.6, "top_p": 0.9}))
    choice = {"guided_choice": ["yes", "no"]}
    job.write(a={}, b=choice, c=choice | {"temperature": 1})
    job.run(model=model)
    assert [(params.temperature, params.top_p) for _, params in asked] == [(0.6, 0.9), (0, 0.9), (1, 0.9)]


@pytest.mark.parametrize("parameters", ["an object", ["a"], 7, {"type": "object", "properties": "a"}])
def test_a_malformed_tool_fails_only_its_row(job, monkeypatch, parameters):
    script(monkeypatch, "Yes")
    tools = [{"type": "function", "function": {"name": "go", "parameters": parameters}}]
    job.write(a={}, b={"tools": tools, "tool_choice": "required"}, c={})
    assert (job.run().status, job.failed(), len(job.records())) == (3, ["b"], 3)


@pytest.mark.parametrize("place", ["forerun.engine.engine.Engine.prepare", "forerun.chat.answer.AnswerReader.read"])
def test_a_bug_that_a_row_meets_fails_that_row_and_does_not_end_the_job(job, monkeypatch, place):
    monkeypatch.setattr(place, lambda *_, **__: len(7))
    script(monkeypatch, "Yes")
    assert (job.run().status, job.failed()) == (3, ["a", "b", "c"])


def test_a_request_that_fails_in_the_engine_fails_its_row(job, monkeypatch):
    script(monkeypatch, "Yes")
    monkeypatch.setattr(ScriptedWorker, "error", property(lambda _: "The logits are NaN.", lambda *_: None), False)
    ended = job.run()
    assert (ended.status, job.failed(), "NaN" in ended.err) == (3, ["a", "b", "c"], True)


def test_a_failed_row_that_was_removed_is_forgotten(job, monkeypatch):
    script(monkeypatch, "Yes")
    job.write(a={}, b={"top_p": 7})
    job.run()
    job.write(a={}, c={})
    assert "2 rows are in out.jsonl: 2 complete, 0 truncated, 0 failed; 1 are from" in job.run().err
