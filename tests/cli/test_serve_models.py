"""Which models and settings a `forerun serve` command line and its config file come to."""

import codecs
import json
import shlex

import pytest
import typer

from forerun.cli import app
from forerun.cli.serve_models import plan_service
from forerun.errors import InputError

COMMAND = typer.main.get_command(app).commands["serve"]
FILE = """\
# Für den Arbeitsplatz
port: 9001
api_key: [0123, second]
max-model-len: 4k
trust-remote-code: true
no-enable-prefix-caching: yes
allowed-origins: ["https://app.example"]
models:
  - &first
    model: owner/a
    served-model-name: 3.10
    dtype: half
    spec-tokens: 3
    speculative_config: {method: ngram}
    lora-modules: [sql=./sql]
  - <<: *first
    served-model-name: [b, alias]
    lora-modules: {name: law, path: ./law}
    max_model_len: 512
    enable-prefix-caching: true
    idle-timeout: -1
  - owner/c
"""


@pytest.fixture
def plan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def planned(line, file=None):
        if file is not None:
            (tmp_path / "f.yaml").write_bytes(file if isinstance(file, bytes) else file.encode())
        return plan_service(COMMAND, COMMAND.make_context("serve", shlex.split(line)), COMMAND.callback)

    return planned


def test_a_models_own_settings_come_first_then_typed_flags_then_the_file(plan):
    _, port, server, models = plan("--config f.yaml --max-model-len 2048 --api-key typed", FILE)
    assert (port, server.api_keys, server.cors.allow_origins) == (9001, ("typed",), ("https://app.example",))
    assert [
        (each.names, each.engine.model, each.engine.max_model_len, each.engine.enable_prefix_caching) for each in models
    ] == [
        (("3.10",), "owner/a", 2048, False),
        (("b", "alias"), "owner/a", 512, True),
        (("owner/c",), "owner/c", 2048, False),
        (("sql",), "owner/a", 2048, False),
        (("law",), "owner/a", 512, True),
    ]
    assert models[0].engine.speculative_config == {"method": "ngram", "num_speculative_tokens": 3}
    assert [each.engine.dtype for each in models[:3]] == ["float16", "float16", "auto"]
    assert (models[4].parent, models[4].engine.lora_path, models[4].idle_timeout) == ("b", "./law", -1)
    assert plan("--config f.yaml").server.api_keys == ("0123", "second")


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + FILE.encode(),
        FILE.replace("\n", "\r\n").encode("utf-16"),
        f"---\n\n{FILE}".rstrip().replace("\n", "  \n").encode(),
    ],
)
def test_a_file_as_an_editor_saves_it_reads_as_the_clean_one(plan, saved):
    assert plan("--config f.yaml", saved) == plan("--config f.yaml", FILE)


def test_vllms_own_file_lists_one_model_which_a_typed_one_replaces(plan):
    file = 'model: a\nhost: "127.0.0.1"\nport: 6379\nuvicorn-log-level: "info"\ngpu-memory-utilization: 0.5\n'
    for line, name in ("--config f.yaml", "a"), ("b --config f.yaml", "b"):
        service = plan(line, file)
        assert [(each.names, each.engine.gpu_memory_utilization) for each in service.models] == [((name,), 0.5)]


def test_flags_hold_for_all_models_but_names_go_in_order_and_the_memory_is_shared(plan):
    service = plan("a b --served-model-name x y -q int8 --gpu-memory-utilization 0.5")
    seen = [(each.names, each.engine.quantization, each.engine.gpu_memory_utilization) for each in service.models]
    assert seen == [(("x",), "int8", None), (("y",), "int8", None)] and service.server.memory_share == 0.5


def test_adapters_are_named_as_in_vllm(plan):
    law = json.dumps({"name": "law", "path": "p=2", "base_model_name": "b"})
    models = plan(f"b --enable-lora --max-lora-rank 64 --lora-modules sql=p.1 '{law}'").models
    assert [(*each.names, each.engine.lora_path) for each in models] == [("b", None), ("sql", "p.1"), ("law", "p=2")]
    assert plan(f"a b --lora-modules '{law}'").models[2].engine.model == "b"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "Name a model"),
        ("a a", "Two models are called 'a'"),
        ("a b --served-model-name x", "one name for each"),
        ("a --lora-modules a=p", "Two models are called 'a'"),
        ("a --lora-modules p", "takes NAME=PATH"),
        ("a b --lora-modules x=p", "which of the served models"),
        ("--api-key one two a", "could be a model or a key"),
        ("--config f.yaml --api-key one two", "could be a model or a key"),
        ("a --api-key one owner/model-1B", "could be a model or a key"),
        ("a --api-key=one .", "could be a model or a key"),
        ("a --memory-gb nan", "above 0"),
        ("a --idle-timeout nan", "number of seconds"),
        ("--config missing.yaml", "cannot be read"),
    ],
)
def test_a_command_line_that_is_unclear_is_refused(plan, line, message):
    with pytest.raises(InputError, match=message):
        plan(line)


@pytest.mark.parametrize(
    ("file", "line", "message"),
    [
        ("model: a\nmax-modle-len: 8", 2, "Did you mean 'max-model-len'"),
        ("model: a\nconfig: other.yaml", 2, "not a known setting"),
        ("model: a\nport: eighty", 2, "--port.*integer"),
        ("port: 1\nmodel: a\nport: 2", 3, "given twice"),
        ("model: a\nmax_n: 1\nmax-n: 2", 3, "given twice"),
        ("model: a\napi-key:\nport: 1", 2, "has no value"),
        ("model: a\napi-key: ${API_KEY}", 2, "does not expand"),
        ("model: a\napi-key: [one, $API_KEY]", 2, "does not expand"),
        ("model: a\napi-key: !secret forerun", 2, "does not expand"),
        ("model: a\nprefix-cache-dir: $HOME/prefixes", 2, "does not expand"),
        ("model: a\nspeculative-config:\n  method: ngram\n  method: mtp", 4, "given twice"),
        ("model: a\napi-key: []", 2, "empty list"),
        ("model: a\napi-key: ''\nport: 1", 2, "API key is empty"),
        ("model: a\nenforce-eager: maybe", 2, "true or false"),
        ("model: [a, b]", 1, "not a list"),
        ("model: a\npipeline-parallel-size: 2", 2, "must be 1"),
        ("model: a\nhf-overrides: !!python/object/apply:os.getcwd []", 2, "not YAML"),
        ("model: a\nhf-overrides: &x {a: *x}", 2, "cannot be read"),
        ("models:\n\t- a", 2, "not YAML"),
        ("model: a\n---\nmodel: b", 2, "not YAML"),
        ("port:\xa01\nmodel: a", 2, "no-break space"),
        ("- a\n- b", 1, "key: value"),
        ("models: a", 1, "must be a list"),
        ("models:\n- a\n- dtype: half", 3, "no `model"),
        ("models:\n- a\n- ''", 3, "key: value"),
        ("models:\n- a\n- b\n- a", 4, "Two models"),
        ("models:\n- model: a\n  port: 1", 3, "the server's"),
        ("models:\n- a\n- model: b\n  threads: 0\n  dtype: half", 4, "threads must be"),
        ("max-num-seqs: 0\nmodels:\n- model: a\n  dtype: half", 1, "max_num_seqs must be"),
        ("models:\n- model: a\n  learn: false\n  learn-dir: x\n  seed: 1", 4, "learn is false"),
        ("served-model-name: x\nmodels: [a, b]", 1, "each entry has its own"),
        (b"model: a\n# f\xfcr", 2, "Save it as UTF-8"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(plan, file, line, message):
    with pytest.raises(InputError, match=f"^f.yaml, line {line}: .*{message}"):
        plan("--config f.yaml", file)


def test_a_fault_in_the_file_does_not_quote_a_key_and_a_typed_one_is_not_blamed_on_the_file(plan):
    for key in "secret: x", "*secret", "!secret", "!secret!x":
        with pytest.raises(InputError, match="line 2") as raised:
            plan("--config f.yaml", f"model: a\napi-key: {key}")
        assert "secret" not in str(raised.value)
    with pytest.raises(InputError, match=r"^threads must be"):
        plan("--config f.yaml --threads 0", "model: a\nseed: 1")


def test_keys_that_only_resemble_a_model_or_a_variable_are_taken(plan):
    assert plan("a --api-key team-a/1 Zm9v/YmFy --api-key team-b/2").server.api_keys == (
        ("team-a/1", "Zm9v/YmFy", "team-b/2")
    )
    assert plan("--config f.yaml", "model: a\napi-key: [$2b$x, '!y']").server.api_keys == ("$2b$x", "!y")


def test_a_tilde_in_the_file_is_the_home_folder(plan, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "t.jinja").write_text("{{ messages }}")
    (model,) = plan("--config f.yaml", "model: a\nchat-template: ~/t.jinja").models
    assert model.engine.chat_template == str(tmp_path / "t.jinja")


def test_no_two_models_learn_into_one_folder(plan):
    file = "models: [owner/a, {model: b, lora-modules: sql=p}, {model: c, learn-dir: own}]"
    folders = [each.engine.learn_dir for each in plan("--config f.yaml --learn-dir d", file).models]
    assert folders == ["d/model-owner%2Fa", "d/model-b", "own", "d/model-sql"]
    assert plan("a --learn-dir d").models[0].engine.learn_dir == "d"
