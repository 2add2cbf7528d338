import dataclasses
import subprocess
import sys

import pytest
import typer

from forerun.cli.flags import settings_as_flags
from forerun.config import EngineConfig, SamplingParams

VLLMS_IDLE = (
    *("best_of", "allowed_token_ids", "bad_words", "detokenize", "extra_args", "logits_processors"),
    *("spaces_between_special_tokens", "truncate_prompt_tokens"),
)


def parse(*arguments, **options):
    app, seen = typer.Typer(), []

    @app.command()
    @settings_as_flags(**options)
    def command(config: EngineConfig, params: SamplingParams):
        seen.extend([config, params])

    app(list(arguments), standalone_mode=False)
    return seen


def test_every_setting_is_a_flag_of_the_same_name(forerun):
    words = forerun("generate", "--help").out.split()
    only_in_python = ("model", "lora_path", "structured_outputs", "output_kind", "thinking_token_budget")
    for field in (*dataclasses.fields(EngineConfig), *dataclasses.fields(SamplingParams)):
        if field.name not in only_in_python and field.name not in VLLMS_IDLE:
            assert "--" + field.name.replace("_", "-") in words


def test_no_flags_give_the_dataclasses_defaults():
    assert parse("m") == [EngineConfig(model="m"), SamplingParams()]


def test_a_constraint_has_flags_of_its_own():
    assert parse("m", "--choice", "a", "--choice", "b")[1].constraint == ("choice", ["a", "b"])
    assert parse("m", "--regex", "12")[1].constraint == ("regex", "12")


def test_a_command_can_have_defaults_of_its_own():
    assert parse("m", max_tokens=None)[1].max_tokens is None


def test_switches_lists_and_json_reach_their_fields():
    config, params = parse(
        *("m", "--no-enable-prefix-caching", "--quantization", "int8", "--seed", "3", "--stop", "a", "--stop", "b"),
        *("--logit-bias", '{"7": -2}', "--speculative-config", '{"lookup": false}'),
    )
    assert (config.enable_prefix_caching, config.quantization, config.speculation.lookup) == (False, "int8", False)
    assert (params.seed, params.stop, params.logit_bias) == (3, ["a", "b"], {7: -2.0})


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("generate m hi --top-p 2", "top_p"),
        ("generate m hi --temprature 1", "--temperature"),
        ("generate m hi --dtype int3", "float16"),
        ("generate m hi --logit-bias [1]", "JSON object"),
        ("generate m hi --json-schema {", "not JSON"),
        ("generate m hi --regex a --choice b", "regex and choice"),
        ("generate m", "prompt is empty"),
        ("generate m hi --logprobs 1", "--json"),
        ("generate m hi --raw --system s", "--system"),
        ("generate m hi --n 2 --compare", "--compare"),
        ("generate m hi --compare --speculative-model none", "nothing to compare"),
        ("generate m hi --trace missing/page.html", "no folder missing"),
        ("generate m hi --retry-failed", "--input"),
        ("generate m --input rows.txt", "--output"),
        ("generate m hi --input rows.txt --output out.jsonl", "PROMPT"),
        ("generate m --input missing.txt --output out.jsonl", "missing.txt"),
        ("bench m --batch-size 16", "workload has 15"),
        ("bench m --repeats 0", "--repeats"),
        ("chat m --n 2", "--n"),
        ("chat", "Name a MODEL"),
        ("chat --url localhost:8000", "needs a URL such as"),
        ("chat --url x --dtype float16", "--dtype is for a model that runs here"),
        ("generate m hi --prompt-column a", "--input"),
    ],
)
def test_a_bad_argument_is_named_before_the_model_is_looked_for(forerun, arguments, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("forerun.llm.Engine", None)
    ended = forerun(*arguments.split())
    assert (ended.status, ended.out) == (2, "")
    assert cause in ended.err


def test_help_version_and_bad_input_import_no_torch(tmp_path):
    (tmp_path / "rows.jsonl").write_text("{")
    script = """
import sys
from forerun.cli import main
for line in ["--help", "--version", "generate --help", "chat m --top-p 2", "bench m --input rows.jsonl", "chat ./m"]:
    try:
        main(line.split())
    except SystemExit as exit:
        print("status", exit.code, {"torch", "transformers"} & set(sys.modules))
"""
    out = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True).stdout
    assert [line for line in out.splitlines() if line.startswith("status")] == [
        f"status {status} set()" for status in (0, 0, 0, 2, 2, 1)
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_schema_or_a_grammar_may_be_a_files_name(tmp_path, encoding):
    (schema := tmp_path / "schema.json").write_text('{"enum": ["café"]}\r\n', encoding=encoding)
    (grammar := tmp_path / "answer.gbnf").write_text('root ::= "café"', encoding=encoding)
    assert parse("m", "--json-schema", str(schema))[1].constraint == ("json", {"enum": ["café"]})
    assert parse("m", "--grammar", str(grammar))[1].constraint == ("grammar", 'root ::= "café"')


@pytest.mark.parametrize(
    ("name", "cause"), [("broken.json", "broken.json is not JSON"), ("lost.json", "no file's name")]
)
def test_a_schemas_file_that_is_broken_or_missing_is_named_as_the_cause(forerun, tmp_path, name, cause):
    (tmp_path / "broken.json").write_text("{")
    assert cause in forerun("generate", "m", "Hi", "--json-schema", tmp_path / name).err
