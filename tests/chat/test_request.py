"""One request means the same in `LLM.chat`, on each protocol and in a batch."""

import json
import shutil
from contextlib import suppress

import numpy as np
import pytest
import torch

from forerun import LLM, InputError, SamplingParams, StructuredOutputsParams
from forerun.chat.defaults import SamplingDefaults
from forerun.server.offline import Offline
from tests.chat.families import QWEN35
from tests.chat.templates import call, say, tool
from tests.server.scripted import scripted_server

CHAT, COMPLETE, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
ASK = [say("user", "Is it cold? " * 9)]
BODIES = {CHAT: {"messages": ASK}, RESPONSES: {"input": ASK}, MESSAGES: {"messages": ASK, "max_tokens": 99}}
RECOMMENDED = {"temperature": 0.6, "top_k": 20}
LABELS = ["yes", "no"]
SCHEMA = {"type": "boolean"}
OPEN_BLOCK, CLOSED_BLOCK = "<think>\n", "</think>\n\n"


@pytest.fixture(scope="module")
def served(tiny_target, tmp_path_factory):
    """A model that recommends sampling settings, and whose template opens a block of thoughts."""
    folder = shutil.copytree(tiny_target, tmp_path_factory.mktemp("recommending") / "model")
    settings = folder / "generation_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | RECOMMENDED))
    with scripted_server(folder, QWEN35) as server:
        server.worker.text, server.llm = (
            "Hm\n</think>\n\nIt is, as it always is at this time of the year.",
            LLM.around(server.engine),
        )
        yield server


def admitted(server, path, **fields):
    status, answer = server.call(path, BODIES.get(path, {"prompt": "a"}) | fields)
    assert status == 200, answer
    return server.worker.admitted[-1]


def admitted_by_chat(server, params=None, **arguments):
    server.llm.chat(ASK, params, **arguments)
    return server.worker.admitted[-1]


def prompt_of(server, admission):
    return server.engine.tokenizer.decode(admission.tokens, skip_special_tokens=False)


def test_a_call_with_no_settings_gets_the_models_own_as_on_the_server(served):
    params = admitted_by_chat(served).params
    assert (params.temperature, params.top_k, params.max_tokens) == (0.6, 20, None)
    assert params == admitted(served, CHAT).params
    raw = admitted(served, COMPLETE).params
    assert (raw.temperature, raw.top_k, raw.max_tokens) == (0.6, 20, 16)
    for run in served.llm.generate, lambda prompt: list(served.llm.stream(prompt)):
        run("a")
        assert served.worker.admitted[-1].params == raw


@pytest.mark.parametrize("path", [CHAT, COMPLETE, RESPONSES, MESSAGES])
@pytest.mark.parametrize("choice", [{"guided_choice": LABELS}, {"structured_outputs": {"choice": LABELS}}])
def test_on_every_route_a_choice_is_greedy_unless_a_temperature_is_given(served, path, choice):
    assert admitted(served, path, **choice).params.temperature == 0
    assert admitted(served, path, **choice, temperature=1).params.temperature == 1
    assert admitted(served, path, guided_json=SCHEMA).params.temperature == 0.6


def test_in_python_a_choice_is_greedy_unless_a_temperature_is_given(served):
    choice = StructuredOutputsParams(choice=LABELS)
    assert admitted_by_chat(served, SamplingParams(structured_outputs=choice)).params.temperature == 0
    assert admitted_by_chat(served, SamplingParams(structured_outputs=choice, temperature=1)).params.temperature == 1


def test_a_temperature_that_the_user_set_for_all_requests_holds_under_a_choice():
    defaults = SamplingDefaults(RECOMMENDED, stated={"temperature": 0.9})
    assert defaults.params({"structured_outputs": {"choice": LABELS}}).temperature == 0.9


@pytest.mark.parametrize(
    ("asking", "ending"),
    [
        ({}, CLOSED_BLOCK),
        ({"reasoning_effort": "none"}, CLOSED_BLOCK),
        ({"reasoning_effort": "high"}, OPEN_BLOCK),
        ({"thinking_token_budget": 9}, OPEN_BLOCK),
        ({"chat_template_kwargs": {"enable_thinking": True}}, OPEN_BLOCK),
        ({"chat_template_kwargs": {"reasoning_effort": "high"}}, OPEN_BLOCK),
    ],
)
@pytest.mark.parametrize("constraint", [{"json": SCHEMA}, {"choice": LABELS}])
def test_under_a_constraint_the_model_thinks_first_only_if_it_is_asked_to(served, asking, ending, constraint):
    every = [admitted(served, path, structured_outputs=constraint, **asking) for path in BODIES]
    every.append(admitted_by_chat(served, SamplingParams(structured_outputs=constraint), **asking))
    assert all(prompt_of(served, each).endswith(ending) for each in every)


@pytest.mark.parametrize(("think_first", "ending"), [(None, CLOSED_BLOCK), (True, OPEN_BLOCK)])
def test_a_batch_can_state_that_the_model_thinks_first(served, think_first, ending):
    job, _ = Offline(served.engine, SamplingDefaults(), think_first).prepare(
        CHAT, BODIES[CHAT] | {"guided_json": SCHEMA}
    )
    assert served.engine.tokenizer.decode(job.prompts[0], skip_special_tokens=False).endswith(ending)


def test_thoughts_come_apart_by_default_in_python_as_on_the_server(served):
    [sample] = served.llm.chat(ASK)[0].outputs
    message = served.call(CHAT, BODIES[CHAT])[1]["choices"][0]["message"]
    assert (message["reasoning"], message["content"]) == (sample.reasoning, sample.content)
    assert sample.reasoning == "Hm\n" and sample.content.startswith("It is")


def test_a_tool_gives_the_same_tokens_whatever_the_order_of_its_keys(served):
    parameters = {"type": "object", "properties": {}}
    shuffled = {"function": {"parameters": parameters, "strict": False, "description": "Looks.", "name": "look"}}
    named = {"name": "look", "description": "Looks."}
    tokens = admitted_by_chat(served, tools=[shuffled], reasoning_effort="high").tokens
    for path, spelled in (
        (CHAT, shuffled),
        (RESPONSES, named | {"type": "function", "parameters": parameters}),
        (MESSAGES, named | {"input_schema": parameters}),
    ):
        assert admitted(served, path, tools=[spelled], reasoning_effort="high").tokens == tokens


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_strict_tool_that_cannot_be_enforced_is_refused_by_name(served, choice):
    schemas = {"fine": {"type": "object"}, "odd": {"properties": {"a": {"not": {"type": "object", "required": ["b"]}}}}}
    functions = [{"name": name, "parameters": schema, "strict": True} for name, schema in schemas.items()]
    chat = {"tools": [tool(**each) for each in functions], "tool_choice": choice}
    anthropic = [{"name": name, "input_schema": schema, "strict": True} for name, schema in schemas.items()]
    for path, fields in (
        (CHAT, chat),
        (RESPONSES, {"tools": [each | {"type": "function"} for each in functions], "tool_choice": choice}),
        (MESSAGES, {"tools": anthropic, "tool_choice": {"type": "any" if choice == "required" else choice}}),
    ):
        status, answer = served.call(path, BODIES[path] | fields)
        assert status == 400 and "the tool odd" in answer["error"]["message"]
    with pytest.raises(InputError, match="the tool odd"):
        served.llm.chat(ASK, **chat)


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize(
    "fields", [{"parameters": '{"type": "object"}'}, {"parameters": ["a"]}, {"description": 7}, {"strict": "yes"}]
)
def test_a_tools_field_of_the_wrong_type_is_refused_by_name(served, fields, choice):
    [name], arguments = fields, {"tools": [tool("look", **fields)], "tool_choice": choice}
    with pytest.raises(InputError, match=rf"tools\[0\]\.function\.{name}: "):
        served.llm.chat(ASK, **arguments)
    assert served.call(CHAT, BODIES[CHAT] | arguments)[1]["error"]["param"] == f"tools.0.function.{name}"


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("wrong", ["a", None, {"a": 7}])
@pytest.mark.parametrize("keyword", ["type", "properties", "required", "$ref", "$defs", "oneOf"])
def test_a_malformed_schema_of_a_tool_raises_nothing_but_an_input_error(served, keyword, wrong, choice):
    with suppress(InputError):
        [output] = served.llm.chat(ASK, tools=[tool("look", parameters={keyword: wrong})], tool_choice=choice)
        assert output.finished and output.error is None


def test_beside_tools_a_choice_is_the_answer_and_a_schema_leaves_room_for_a_call(served):
    tools = [tool("look")]
    for constraint, may_call in ({"choice": LABELS}, False), ({"json": SCHEMA}, True):
        python = admitted_by_chat(served, SamplingParams(structured_outputs=constraint), tools=tools)
        assert (
            python.params.constraint
            == admitted(served, CHAT, structured_outputs=constraint, tools=tools).params.constraint
        )
        assert ("look" in json.dumps(python.params.constraint.source)) == may_call


def test_an_image_in_a_tools_result_becomes_a_note_in_python(served):
    result = say("tool", [{"type": "image_url", "image_url": {"url": "a.png"}}], tool_call_id="1")
    [output] = served.llm.chat([*ASK, say("assistant", None, tool_calls=[call("look", {})]), result])
    assert "image_url was left out" in output.prompt


def test_in_python_only_calls_with_one_salt_share_a_prefix(served):
    served.engine.reset_prefix_cache()
    for run in (
        lambda salt: served.llm.chat(ASK, cache_salt=salt),
        lambda salt: served.llm.generate({"prompt": ASK[0]["content"], "cache_salt": salt}),
        lambda salt: served.llm.generate({"prompt_token_ids": [5] * 40, "cache_salt": salt}),
    ):
        assert [run(salt)[0].num_cached_tokens > 0 for salt in ("a", "b", None, "a")] == [False, False, False, True]


@pytest.mark.parametrize("array", [torch.tensor, np.array])
def test_a_vector_of_ids_is_one_prompt_and_a_matrix_is_a_batch(served, array):
    def prompts(given):
        return [output.prompt_token_ids for output in served.llm.generate(given)]

    ids = array([5, 6, 7])
    assert prompts(ids) == prompts([ids]) == prompts(list(ids)) == prompts({"prompt_token_ids": ids}) == [[5, 6, 7]]
    assert prompts(array([[5, 6], [7, 8]])) == [[5, 6], [7, 8]]
    for wrong in array([0.5, 1.5]), array(5):
        with pytest.raises(InputError, match="token ids"):
            prompts(wrong)
