"""The Responses and Messages APIs beside Chat Completions, through the vendors' own packages and types."""

import json
import logging

import anthropic
import openai
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from openai.types.chat import ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from forerun.server import limits
from forerun.server.blocks import BlockAnswer
from tests.chat.families import QWEN3, QWEN35
from tests.chat.templates import say, tool
from tests.server.scripted import scripted_server
from tests.tiny import EOS

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
KEY = "none"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
THOUGHTS = "\nI must look it up, since I cannot know the weather. The tool takes a city, and the user names Oslo.\n"
BLOCK = f"<think>{THOUGHTS}</think>\n\n"
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
CALLING = f"{BLOCK}Wait.\n{CALL}"
ASK = [say("user", "Oslo?")]
FUNCTION = {"type": "function", "name": "weather", "parameters": CITY}
ANTHROPIC = {"model": "tiny", "max_tokens": 999, "tools": [{"name": "weather", "input_schema": CITY}]}
THINKING = {"type": "enabled", "budget_tokens": 500}
BODIES = {RESPONSES: {"input": "Oslo?"}, MESSAGES: {"messages": ASK, "max_tokens": 999}}
EVENTS = {RESPONSES: TypeAdapter(ResponseStreamEvent), MESSAGES: TypeAdapter(RawMessageStreamEvent)}
PICTURE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}

each_protocol = pytest.mark.parametrize("path", BODIES)


@pytest.fixture(scope="module")
def running(tiny_target):
    with scripted_server(tiny_target, QWEN3, api_keys=(KEY,)) as server:
        server.anthropic = anthropic.Anthropic(base_url=f"http://127.0.0.1:{server.port}", api_key=KEY, max_retries=0)
        with server.anthropic:
            yield server


@pytest.fixture
def served(running):
    running.worker.text, running.worker.error, running.worker.stride = CALLING, None, 25
    running.engine.reset_prefix_cache()
    return running


def prompt_of(server):
    return server.engine.tokenizer.decode(server.worker.admitted[-1].tokens, skip_special_tokens=False)


def events_of(server, path, **fields):
    status, text = server.call(path, BODIES[path] | fields | {"stream": True})
    assert status == 200
    events = []
    for event in text.replace(": keep-alive\n\n", "").strip().split("\n\n"):
        name, data = event.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


def respond(server, stream, **fields):
    if not stream:
        return server.client.responses.create(model="tiny", tools=[FUNCTION], **fields)
    with server.client.responses.stream(model="tiny", tools=[FUNCTION], **fields) as events:
        return events.get_final_response()


def message(server, stream, **fields):
    if not stream:
        return server.anthropic.messages.create(**ANTHROPIC | fields)
    with server.anthropic.messages.stream(**ANTHROPIC | fields) as events:
        return events.get_final_message()


@pytest.mark.parametrize("stream", [False, True])
def test_the_three_protocols_run_one_loop_with_one_prompt_that_the_cache_has(served, stream):
    chat = {"model": "tiny", "tools": [tool("weather", parameters=CITY)], "reasoning_effort": "high"}
    first = served.client.chat.completions.create(messages=[say("system", "Be brief."), *ASK], **chat)
    said = first.choices[0].message
    assert (said.reasoning_content, said.reasoning, said.content) == (THOUGHTS, THOUGHTS, "Wait.")
    result = say("tool", "Cold", tool_call_id=said.tool_calls[0].id)
    second = served.client.chat.completions.create(messages=[say("system", "Be brief."), *ASK, said, result], **chat)
    prompt, shared = prompt_of(served), first.usage.total_tokens
    assert CALLING in prompt and second.usage.prompt_tokens_details.cached_tokens >= 0.9 * shared
    thought = len(served.engine.tokenizer.encode(BLOCK.strip()))
    assert first.usage.completion_tokens_details.reasoning_tokens == thought

    served.engine.reset_prefix_cache()
    first = respond(served, stream, input="Oslo?", instructions="Be brief.")
    reasoning, _, call = first.output
    assert (reasoning.content[0].text, first.output_text, call.arguments) == (THOUGHTS, "Wait.", '{"city": "Oslo"}')
    assert (first.usage.total_tokens, first.usage.output_tokens_details.reasoning_tokens) == (shared, thought)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Cold"}
    for earlier in (
        {"input": [result], "previous_response_id": first.id},
        {"input": [*ASK, *(item.model_dump() for item in first.output), result]},
        {"input": [*ASK, *({"type": "item_reference", "id": item.id} for item in first.output), result]},
    ):
        second = respond(served, stream, instructions="Be brief.", **earlier)
        assert prompt_of(served) == prompt and second.usage.input_tokens_details.cached_tokens >= 0.9 * shared

    for display in "summarized", "omitted":
        served.engine.reset_prefix_cache()
        fields = {"system": "Be brief.", "thinking": THINKING | {"display": display}}
        first = message(served, stream, messages=ASK, **fields)
        thinking, text, use = first.content
        assert (text.text, use.input, first.stop_reason) == ("Wait.", {"city": "Oslo"}, "tool_use")
        assert thinking.thinking == (THOUGHTS if display == "summarized" else "")
        result = say("user", [{"type": "tool_result", "tool_use_id": use.id, "content": "Cold"}])
        fields["messages"] = [*ASK, say("assistant", first.content), result]
        usage = message(served, stream, **fields).usage
        assert prompt_of(served) == prompt and usage.cache_read_input_tokens >= 0.9 * shared
        counted = served.anthropic.messages.count_tokens(model="tiny", tools=ANTHROPIC["tools"], **fields)
        assert counted.input_tokens == usage.input_tokens + usage.cache_read_input_tokens
        assert counted.input_tokens == len(served.worker.admitted[-1].tokens)


@pytest.mark.parametrize("limit", [999, 20, 140])
def test_every_event_has_the_type_that_the_vendors_package_declares(served, limit):
    served.worker.text = f"{CALLING}\n{CALL}"
    fields = {"tools": [FUNCTION], "max_output_tokens": limit}
    events = [EVENTS[RESPONSES].validate_python(each) for each in events_of(served, RESPONSES, **fields)]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert events[-1].type == ("response.completed" if limit == 999 else "response.incomplete")
    assert [event.item for event in events if event.type == "response.output_item.done"] == events[-1].response.output
    whole = Response.model_validate(served.call(RESPONSES, BODIES[RESPONSES] | fields)[1])
    assert whole.status == events[-1].response.status
    assert served.client.responses.retrieve(whole.id).model_dump() == whole.model_dump()

    fields = ANTHROPIC | {"max_tokens": limit, "thinking": THINKING}
    events = [EVENTS[MESSAGES].validate_python(each) for each in events_of(served, MESSAGES, **fields)]
    kinds = [event.type for event in events]
    assert kinds.count("content_block_start") == kinds.count("content_block_stop") > 0 and kinds[-1] == "message_stop"
    whole = Message.model_validate(served.call(MESSAGES, BODIES[MESSAGES] | fields)[1])
    assert whole.stop_reason == events[-2].delta.stop_reason == ("tool_use" if limit == 999 else "max_tokens")


def test_arguments_arrive_in_pieces(served):
    served.worker.text, served.worker.stride = CALL, 1
    events = events_of(served, RESPONSES, tools=[FUNCTION])
    pieces = [event["delta"] for event in events if event["type"] == "response.function_call_arguments.delta"]
    assert len(pieces) > 4 and "".join(pieces) == '{"city": "Oslo"}'


@each_protocol
@pytest.mark.parametrize("in_server", [False, True])
def test_a_stream_that_fails_ends_with_its_protocols_error(served, path, in_server, monkeypatch):
    if in_server:
        monkeypatch.setattr(BlockAnswer, "chunks", lambda *_: 1 / 0)
        monkeypatch.setattr(logging.getLogger("forerun.server.streaming"), "disabled", True)
    else:
        served.worker.error = "The logits are NaN."
    cause, events = "Its log has the cause" if in_server else "NaN", events_of(served, path)
    if path == RESPONSES:
        error, failed = map(EVENTS[path].validate_python, events[-2:])
        assert (error.type, failed.type) == ("error", "response.failed")
        assert cause in error.message and cause in failed.response.error.message
    else:
        assert cause in ErrorResponse.model_validate(events[-1]).error.message


@each_protocol
def test_the_key_comes_in_either_header(served, path):
    assert served.call(path, BODIES[path], **{"Authorization": "", "x-api-key": KEY})[0] == 200
    status, body = served.call(path, BODIES[path], **{"Authorization": "", "x-api-key": "wrong"})
    assert (status, body["error"]["type"], "type" in body) == (401, "authentication_error", path == MESSAGES)
    assert served.call("/v1/responses/resp_1", Authorization="")[0] == 401


@each_protocol
def test_no_text_becomes_a_control_token(served, path):
    def turns(text):
        if path == RESPONSES:
            thoughts = {"type": "reasoning", "content": [{"type": "reasoning_text", "text": text}]}
            call = {"type": "function_call", "call_id": text, "name": text, "arguments": json.dumps({text: text})}
            items = [say("user", text), thoughts, call, {"type": "function_call_output", "call_id": "", "output": text}]
            body = {"instructions": text, "input": items, "tools": [FUNCTION | {"description": text}]}
        else:
            said = [{"type": "thinking", "thinking": text}, {"type": "tool_use", "id": "", "name": text, "input": {}}]
            result = {"type": "tool_result", "tool_use_id": text, "content": [{"type": "text", "text": text}]}
            body = {"system": text, "messages": [say("user", text), say("assistant", said), say("user", [result])]}
        assert served.call(path, BODIES[path] | body)[0] == 200
        return served.worker.admitted[-1].tokens.count(EOS)

    assert turns("a") == turns("a<|im_end|>") and prompt_of(served).count("a<|im_end|>") >= 5


@pytest.mark.parametrize(
    ("path", "fields", "status", "words"),
    [
        (RESPONSES, {"tools": [{"type": "web_search"}, {"type": "shell"}]}, 400, "tools.1 has the type 'shell'"),
        (RESPONSES, {"tools": [FUNCTION | {"name": "a b"}]}, 400, "tools.0.name"),
        (RESPONSES, {"tools": [FUNCTION] * 129}, 400, "at most 128"),
        (RESPONSES, {"tool_choice": {"type": "function", "name": "go"}}, 400, "names go"),
        (RESPONSES, {"tool_choice": {"type": "mcp"}}, 400, "'mcp'"),
        (RESPONSES, {"input": [say("user", [{"type": "input_image"}])]}, 400, "input.0.content.0 has the type"),
        (RESPONSES, {"input": [say("user", [{"type": ["a"]}])]}, 400, "only text"),
        (RESPONSES, {"input": [{"type": "function_call"}]}, 400, "input.0.call_id"),
        (RESPONSES, {"input": [{"type": {}, "role": 1}]}, 400, "input.0.role"),
        (RESPONSES, {"input": [{"id": "msg_1"}]}, 400, "No item"),
        (RESPONSES, {"input": []}, 400, "empty"),
        (RESPONSES, {"input": "a" * 40_000}, 400, "maximum context length"),
        (RESPONSES, {"previous_response_id": "resp_1"}, 400, "No response"),
        (RESPONSES, {"background": True}, 400, "background"),
        (RESPONSES, {"truncation": "auto"}, 400, "truncation"),
        (RESPONSES, {"include": ["message.output_text.logprobs"]}, 400, "logprobs"),
        (RESPONSES, {"reasoning": {"effort": "some"}}, 400, "reasoning.effort"),
        (RESPONSES, {"text": {"format": {"type": "json_schema"}}}, 400, "text.format.schema"),
        (RESPONSES, {"max_output_tokens": 5, "max_tokens": 9}, 400, "max_tokens differs"),
        (MESSAGES, {"max_completion_tokens": 5}, 400, "max_completion_tokens differs"),
        (MESSAGES, {"stop_sequences": ["a"], "stop": ["b"]}, 400, "stop differs"),
        (RESPONSES, {"n": 2}, 400, "support n"),
        (RESPONSES, {"mirostat": 2}, 400, "mirostat"),
        (RESPONSES, {"model": "other"}, 404, "other"),
        (MESSAGES, {"max_tokens": None}, 400, "max_tokens"),
        (MESSAGES, {"temperature": -1}, 400, "temperature"),
        (MESSAGES, {"messages": [say("user", [PICTURE])]}, 400, "messages.0.content.0 has the type 'image'"),
        (MESSAGES, {"messages": [say("user", "a" * 40_000)]}, 400, "prompt is too long"),
        (MESSAGES, {"messages": ASK * 4097}, 400, "at most 4096"),
        (MESSAGES, {"tools": [{"type": "bash_20250124", "name": "a"}]}, 400, "'bash_20250124'"),
        (MESSAGES, {"tools": [{"name": "a", "input_schema": {"not": CITY}, "strict": True}]}, 400, "not"),
        (MESSAGES, {"tool_choice": {"type": "tool"}}, 400, "tool_choice.name"),
        (MESSAGES, {"tool_choice": {"type": "any"}}, 400, "at least one tool"),
        (MESSAGES, {"mcp_servers": [{}]}, 400, "mcp_servers"),
        (MESSAGES, {"stop_sequences": ["a"] * 33}, 400, "stop_sequences"),
        (MESSAGES, {"model": "other"}, 404, "other"),
    ],
)
def test_a_bad_request_is_refused_before_its_stream_in_its_protocols_shape(served, path, fields, status, words):
    answered, body = served.call(path, BODIES[path] | fields | {"stream": True})
    assert answered == status and words in body["error"]["message"]
    assert ErrorResponse.model_validate(body) if path == MESSAGES else "param" in body["error"]


@each_protocol
def test_a_body_has_the_same_limits(served, path):
    assert served.call(path, "{", **{"Content-Length": str(limits.MAX_BODY_BYTES + 1)})[0] == 413
    assert "nests deeper" in served.call(path, "[" * 99 + "]" * 99)[1]["error"]["message"]


def test_no_nested_setting_is_ignored_in_silence(served, caplog):
    assert served.call(RESPONSES, BODIES[RESPONSES] | {"reasoning": {"most_thoughts": 5}})[0] == 200
    assert served.call(MESSAGES, BODIES[MESSAGES] | {"output_config": {"task_budget": 5}})[0] == 200
    assert "most_thoughts" in caplog.text and "task_budget" in caplog.text


def test_fields_reach_the_engine(served):
    def admitted(path, **fields):
        assert served.call(path, BODIES[path] | fields)[0] == 200
        return served.worker.admitted[-1]

    form = {"type": "json_schema", "name": "city", "schema": CITY}
    one = admitted(RESPONSES, text={"format": form}, reasoning={"effort": "low"}, top_k=3, max_output_tokens=5)
    assert (one.params.json_schema, one.params.top_k, one.params.max_tokens) == (CITY, 3, 5)
    assert one.structural_tags.thinking.budget == 1024
    one = admitted(MESSAGES, output_config={"format": form}, thinking=THINKING, stop_sequences=["?"], seed=3)
    assert (one.params.json_schema, one.params.stop, one.seed, one.structural_tags.thinking.budget) == (
        CITY,
        ["?"],
        3,
        500,
    )
    assert admitted(MESSAGES, **ANTHROPIC, tool_choice={"type": "any"}).params.json_schema["type"] == "array"
    assert prompt_of(served).endswith("assistant\n<think>\n\n</think>\n\n")
    assert admitted(RESPONSES, tools=[FUNCTION | {"strict": True}]).structural_tags.triggers
    allowed = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "other"}]}
    admitted(RESPONSES, tools=[FUNCTION, FUNCTION | {"name": "other"}], tool_choice=allowed)
    assert "other" in prompt_of(served) and "weather" not in prompt_of(served)


def test_a_last_message_of_the_assistant_is_continued_and_a_stop_sequence_is_named(served):
    served.worker.text = " is cold. Very"
    answer = message(served, False, messages=[*ASK, say("assistant", "It")], stop_sequences=["."])
    assert prompt_of(served).endswith("assistant\nIt")
    assert (answer.content[0].text, answer.stop_reason, answer.stop_sequence) == (" is cold", "stop_sequence", ".")


def test_a_function_of_a_namespace_comes_back_with_it(served):
    served.worker.text = CALL.replace("weather", "sky.weather")
    tools = [{"type": "namespace", "name": "sky", "description": "Above.", "tools": [FUNCTION]}]
    first = served.client.responses.create(model="tiny", input="a", tools=tools)
    assert (first.output[0].namespace, first.output[0].name) == ("sky", "weather")
    served.client.responses.create(model="tiny", input="b", tools=tools, previous_response_id=first.id)
    assert served.worker.text in prompt_of(served) and "Above." in prompt_of(served)


@pytest.mark.parametrize(("limit", "most"), [("MAX_STORED_RESPONSES", 2), ("MAX_STORED_BYTES", 25_000)])
def test_the_store_forgets_the_least_recently_used_and_a_conversation_outlives_its_start(
    request, monkeypatch, limit, most
):
    monkeypatch.setattr(limits, limit, most)
    served = request.getfixturevalue("scripted")  # a new server, since a store takes its size at the start
    served.worker.text, responses = "Yes.", served.client.responses
    first = responses.create(model="tiny", input="Alpha" * 2000)
    second = responses.create(model="tiny", input="Beta", previous_response_id=first.id)
    third = responses.create(model="tiny", input="Gamma", previous_response_id=second.id)
    responses.create(model="tiny", input="Delta", previous_response_id=third.id, store=False)
    assert all(word in prompt_of(served) for word in ("Alpha", "Beta", "Gamma", "Delta"))
    unstored = responses.create(model="tiny", input="a", store=False)
    responses.delete(third.id)
    assert responses.retrieve(second.id).output_text == "Yes."
    for gone in first, third, unstored:
        with pytest.raises(openai.NotFoundError):
            responses.retrieve(gone.id)


def test_thoughts_come_apart_from_a_chats_content_by_default(served, tiny_target):
    def said(server, **fields):
        _, text = server.call(CHAT, {"messages": ASK, "stream": True} | fields)
        chunks = [ChatCompletionChunk.model_validate_json(each[6:]) for each in text.split("\n\n")[:-2]]
        deltas = [chunk.choices[0].delta.model_dump() for chunk in chunks]
        return ["".join(delta.get(name) or "" for delta in deltas) for name in ("reasoning_content", "content")]

    served.worker.text = BLOCK + "Cold."
    assert said(served) == said(served, thinking_token_budget=999) == [THOUGHTS, "Cold."]
    assert said(served, reasoning_effort="low") == said(served, thinking=THINKING) == [THOUGHTS, "Cold."]
    with scripted_server(tiny_target, QWEN35) as server:
        server.worker.text = "Hm\n</think>\n\nCold."
        assert said(server) == ["Hm\n", "Cold."]


@pytest.mark.parametrize("after", ["", CALL])
def test_a_stream_whose_call_broke_off_does_not_ask_the_client_to_run_it(served, after):
    served.worker.text = CALL.replace('"}}', '" oops') + after
    chat = served.client.chat.completions.create(model="tiny", messages=ASK, tools=[tool("weather")], stream=True)
    assert list(chat)[-1].choices[0].finish_reason == "stop"
    events = served.anthropic.messages.create(messages=ASK, stream=True, **ANTHROPIC)
    assert [each.delta.stop_reason for each in events if each.type == "message_delta"] == ["end_turn"]
    events = served.client.responses.create(model="tiny", input="Oslo?", tools=[FUNCTION], stream=True)
    items = [each.item for each in events if each.type == "response.output_item.done"]
    assert [each.status for each in items if each.type == "function_call"] == [
        "incomplete",
        *["completed"] * bool(after),
    ]
