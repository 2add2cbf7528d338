"""What the model is shown, and what comes of what it writes."""

import json
import logging
import shutil
from dataclasses import replace

import openai
import pytest

from forerun import SamplingParams
from forerun.config import EngineConfig
from forerun.errors import InputError
from forerun.server.settings import ModelConfig
from tests.server.scripted import ScriptedWorker, scripted_server

ADD = {"type": "function", "function": {"name": "add", "description": "Sums.", "parameters": {"type": "object"}}}
CALL = {"id": "call_1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
HISTORY = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Sum."},
    {"role": "assistant", "content": None, "tool_calls": [CALL, CALL]},
    {"role": "tool", "tool_call_id": "call_1", "content": "1"},
    {"role": "tool", "tool_call_id": "call_1", "content": [{"type": "text", "text": "2"}]},
]
WITH_TOOLS = (
    "MARK{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}{% for message in messages %}"
    "({{ message.role }}{% for call in message.tool_calls %} a={{ call.function.arguments.a }}{% endfor %}){% endfor %}"
)


def ask(server, messages=HISTORY, **fields):
    """The answer, and the prompt that the model saw."""
    answer = server.client.chat.completions.create(model="tiny", messages=messages, max_tokens=200, **fields)
    return answer, server.engine.tokenizer.decode(server.worker.admitted[-1].tokens, skip_special_tokens=False)


def test_a_template_without_tools_gets_them_in_plain_messages(scripted):
    scripted.worker.text = 'Sure.<tool_call>\n{"name": "add", "arguments": {"a": "日本"}}\n</tool_call>'
    answer, prompt = ask(scripted, tools=[ADD])
    system, user, assistant, results, _ = prompt.split("<|im_end|>\n")
    assert system.startswith("<|im_start|>system\nBe brief.\n\n") and '"description": "Sums."' in system
    assert user == "<|im_start|>user\nSum."
    assert assistant.count('<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>') == 2
    assert results == "<|im_start|>user\n<tool_response>\n1\n</tool_response>\n<tool_response>\n2\n</tool_response>"
    (choice,) = answer.choices
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", "Sure.")
    assert json.loads(choice.message.tool_calls[0].function.arguments) == {"a": "日本"}

    answer, prompt = ask(scripted, tools=[ADD], tool_choice="none")
    assert "Sums." not in prompt
    assert (answer.choices[0].message.content, answer.choices[0].message.tool_calls) == (scripted.worker.text, None)


@pytest.mark.parametrize(
    ("mark", "key", "text"),
    [
        ("<tool_call>", "arguments", "<tool_call>CALL</tool_call>\n<tool_call>CALL</tool_call>"),
        ("<|start_header_id|>", "parameters", "CALL; CALL"),
    ],
)
def test_a_template_with_tools_renders_them_and_its_calls_stream(tiny_target, mark, key, text):
    with scripted_server(tiny_target, chat_template=WITH_TOOLS.replace("MARK", mark)) as server:
        server.worker.text = text.replace("CALL", json.dumps({"name": "add", key: {"a": 2}}))
        assert ask(server, tools=[ADD])[1] == f"{mark}[add](system)(user)(assistant a=1 a=1)(tool)(tool)"
        with server.client.chat.completions.stream(model="tiny", messages=HISTORY, tools=[ADD]) as stream:
            (choice,) = stream.get_final_completion().choices
        calls = choice.message.tool_calls
        assert [(call.function.name, call.function.arguments) for call in calls] == [("add", '{"a": 2}')] * 2
        assert calls[0].id != calls[1].id and choice.finish_reason == "tool_calls"
        ask(server, tools=[ADD], tool_choice=ADD)
        assert server.worker.admitted[-1].params.json_schema["anyOf"][0]["required"] == ["name", key]


def test_template_variables_and_a_templates_refusal_reach_the_client(tiny_target):
    template = "{% if messages[0].role != 'user' %}{{ raise_exception('Users first') }}{% endif %}{{ a }}{{ b }}"
    with scripted_server(tiny_target, template, default_chat_template_kwargs={"a": "1", "b": "2"}) as server:
        assert ask(server, HISTORY[1:2], extra_body={"chat_template_kwargs": {"b": "3"}})[1] == "13"
        with pytest.raises(openai.BadRequestError, match="Users first"):
            ask(server)


def test_a_model_without_a_template_refuses_chat_and_still_completes(tiny_target, tmp_path):
    folder = shutil.copytree(tiny_target, tmp_path / "model")
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    del settings["chat_template"]
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    with scripted_server(folder) as server:
        with pytest.raises(openai.BadRequestError, match="no chat template"):
            ask(server)
        assert server.client.completions.create(model="tiny", prompt="a").choices[0].text == "x" * 16


def test_fields_reach_the_engine_under_its_own_names(scripted):
    fields = {"presence_penalty": 0.5, "frequency_penalty": -0.5, "repetition_penalty": 1.5, "min_tokens": 2}
    parts = [{"type": "text", "text": "one "}, {"type": "text", "text": "two"}]
    ask(scripted, prediction={"type": "content", "content": parts}, extra_body=fields)
    params = scripted.worker.admitted[-1].params
    assert {name: getattr(params, name) for name in fields} == fields
    assert params.prediction == "one two"


def test_sampling_defaults_can_be_overridden_or_left_out():
    models = {"temperature": 0.6, "top_p": 0.9, "do_sample": True}
    model = {"names": ("tiny",), "engine": EngineConfig(model="tiny")}
    settings = model | {"override_generation_config": {"temperature": 0.1, "max_new_tokens": 5}}
    expected = {"temperature": 0.1, "max_tokens": 5}
    assert ModelConfig(**settings).sampling_defaults(models).params({}) == SamplingParams(**expected, top_p=0.9)
    without = ModelConfig(**settings, use_generation_config=False)
    assert without.sampling_defaults(models).params({}) == SamplingParams(**expected)
    for wrong in {"top_p": 7}, {"num_beams": 2}:
        with pytest.raises(InputError, match=next(iter(wrong))):
            ModelConfig(**model, override_generation_config=wrong)


@pytest.mark.parametrize(("drafters", "warnings"), [((), 1), (("model",), 1), (("lookup", "model"), 0)])
def test_a_prediction_that_no_drafter_reads_is_logged_once(tiny_target, monkeypatch, drafters, warnings):
    logged = []
    monkeypatch.setattr(logging.getLogger("forerun.engine"), "warning", logged.append)
    monkeypatch.setattr(ScriptedWorker, "info", replace(ScriptedWorker.info, drafters=drafters))
    with scripted_server(tiny_target) as server:
        for _ in range(2):
            assert server.call("/v1/completions", {"prompt": "a", "prediction": {"content": "b"}})[0] == 200
    assert sum("prediction" in message for message in logged) == warnings
