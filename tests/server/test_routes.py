"""A real server process, driven by the openai package."""

import json
import math
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from tokenizers import Tokenizer

from forerun.server import limits
from tests.server.process import wait_until
from tests.tiny import CONTEXT, VOCAB_SIZE

HELLO = [{"role": "user", "content": "Hello 日本語"}]
CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
COLOUR = {
    "type": "object",
    "properties": {"colour": {"enum": ["red", "green"]}, "dark": {"type": "boolean"}},
    "required": ["colour", "dark"],
    "additionalProperties": False,
}
PAINT = {"type": "function", "function": {"name": "paint", "parameters": COLOUR}}
WAIT = {
    "type": "function",
    "function": {
        "name": "wait",
        "parameters": {
            "properties": {"unit": {"$ref": "#/$defs/unit"}},
            "required": ["unit"],
            "$defs": {"unit": {"enum": ['"}', "h"]}},
        },
    },
}


@pytest.fixture(scope="module")
def tokenizer(tiny_target):
    return Tokenizer.from_file(str(tiny_target / "tokenizer.json"))


def chat(client, messages=HELLO, speculate=True, **fields):
    extra = {"speculate": speculate} | fields.pop("extra_body", {})
    return client.chat.completions.create(model="tiny", messages=messages, extra_body=extra, **{"seed": 1} | fields)


def test_answers_fit_the_openai_packages_own_types(server):
    body = {"messages": HELLO, "logprobs": True, "top_logprobs": 2, "n": 2}
    ChatCompletion.model_validate(server.call(CHAT, body)[1], strict=True)
    Completion.model_validate(server.call(COMPLETE, {"prompt": "the", "logprobs": 1})[1], strict=True)
    *events, done, rest = server.call(CHAT, body | {"stream": True})[1].split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    chunks = [ChatCompletionChunk.model_validate_json(each.removeprefix("data: "), strict=True) for each in events]
    assert len({chunk.id for chunk in chunks}) == 1


def test_a_stream_joins_to_the_whole_answer_and_ends_with_exact_usage(client, tokenizer):
    fields = {"n": 3, "logprobs": True, "top_logprobs": 3, "max_completion_tokens": 30}
    whole = chat(client, **fields)
    *chunks, last = chat(client, stream=True, stream_options={"include_usage": True}, **fields)
    for choice in whole.choices:
        own = [each for chunk in chunks for each in chunk.choices if each.index == choice.index]
        assert own[0].delta.role == "assistant"
        assert "".join(each.delta.content or "" for each in own) == choice.message.content
        assert [each.finish_reason for each in own] == [None] * (len(own) - 1) + [choice.finish_reason]
        assert [entry for each in own if each.logprobs for entry in each.logprobs.content] == choice.logprobs.content
        assert all(len(entry.top_logprobs) == 3 for entry in choice.logprobs.content)
    assert len({choice.message.content for choice in whole.choices}) == 3
    assert last.choices == [] and all(chunk.usage is None for chunk in chunks)
    prompt = tokenizer.encode("<|im_start|>user\nHello 日本語<|im_end|>\n<|im_start|>assistant\n")
    written = sum(len(choice.logprobs.content) for choice in whole.choices)
    for usage in whole.usage, last.usage:
        assert (usage.prompt_tokens, usage.completion_tokens) == (len(prompt), written)
        assert usage.total_tokens == len(prompt) + written
    assert last.usage.prompt_tokens_details.cached_tokens == (len(prompt) - 1) // 16 * 16


def test_a_seed_gives_one_text_with_or_without_speculation_alone_or_in_a_batch(client):
    plain = [chat(client, seed=seed, speculate=False) for seed in range(12)]
    with ThreadPoolExecutor(12) as pool:
        fast = list(pool.map(lambda seed: chat(client, seed=seed), range(12)))
    assert [each.choices for each in fast] == [each.choices for each in plain]
    for field in "accepted_prediction_tokens", "rejected_prediction_tokens":
        assert sum(getattr(each.usage.completion_tokens_details, field) for each in fast) > 0
        assert sum(getattr(each.usage.completion_tokens_details, field) for each in plain) == 0


def test_sampling_defaults_come_from_the_models_generation_config(client):
    def text(**fields):
        answer = chat(client, temperature=2, extra_body={"ignore_eos": True, **fields})
        assert answer.usage.completion_tokens == 24
        return answer.choices[0].message.content

    assert text() == text(top_k=40) != text(top_k=0)


def test_sampling_fields_reach_the_sampler(client, tokenizer):
    def complete(**fields):
        return client.completions.create(model="alias", prompt="the", max_tokens=12, extra_body=fields).choices[0]

    greedy = complete(temperature=0).text
    assert {complete(**fields).text for fields in ({"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1})} == {greedy}
    x = tokenizer.token_to_id("x")
    assert complete(logit_bias={x: 100}).text == "x" * 12
    stopped = complete(logit_bias={x: 100}, stop="xxx", include_stop_str_in_output=True)
    assert (stopped.text, stopped.finish_reason, stopped.stop_reason) == ("xxx", "stop", "xxx")
    assert complete(logit_bias={x: 100}, stop=["y", "xx"]).text == ""
    assert complete(logit_bias={x: 100}, stop_token_ids=[x]).stop_reason == x


def test_the_many_ways_that_clients_spell_one_request_give_one_answer(server):
    plain = {"messages": [{"role": "system", "content": "a\nb"}, *HELLO], "seed": 5, "max_tokens": 9}
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    nulls = dict.fromkeys(["stop", "n", "tools", "tool_choice", "logprobs", "stream", "response_format", "audio"])
    other = {"messages": [{"role": "developer", "content": parts}, *HELLO], "seed": 5, "max_completion_tokens": 9}
    other |= nulls | {"user": "u", "never_heard_of": 1, "use_beam_search": False, "best_of": 1}
    other |= {"stream_options": {"continuous_usage_stats": True}}
    assert server.call(CHAT, other)[1]["choices"] == server.call(CHAT, plain)[1]["choices"]
    assert "never_heard_of" in server.log.read_text() and "continuous_usage_stats" in server.log.read_text()


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_each_prompt_as_generating_it_did(client, tokenizer, max_tokens):
    letters = {tokenizer.token_to_id(letter): 100 for letter in "abc"}
    written = client.completions.create(model="tiny", prompt="we", max_tokens=6, logprobs=0, logit_bias=letters)
    text = "we" + written.choices[0].text
    prompts = [tokenizer.encode(text).ids, tokenizer.encode("é and").ids]
    scored = client.completions.create(model="tiny", prompt=prompts, echo=True, logprobs=1, max_tokens=max_tokens)
    first, second = scored.choices
    assert first.text.startswith(text) and second.text.startswith("é and")
    assert first.logprobs.token_logprobs[0] is None and first.logprobs.top_logprobs[0] is None
    assert first.logprobs.token_logprobs[2:8] == pytest.approx(written.choices[0].logprobs.token_logprobs, abs=1e-4)
    assert len(first.logprobs.tokens) == 8 + max_tokens
    assert second.logprobs.tokens[:3] == ["bytes:\\xc3", "bytes:\\xa9", " and"]
    assert second.logprobs.text_offset == [0, 0, 1, 5][: 3 + max_tokens]
    assert all(0 < sum(map(math.exp, top.values())) <= 1.0001 for top in first.logprobs.top_logprobs[1:])


def test_choices_run_through_the_prompts_in_order(client):
    fields = {"model": "tiny", "prompt": ["one", "two"], "n": 2, "echo": True, "seed": 3}
    whole = [choice.text for choice in client.completions.create(**fields).choices]
    assert [text[:3] for text in whole] == ["one", "one", "two", "two"]
    streamed = [""] * 4
    for chunk in client.completions.create(stream=True, **fields):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == whole
    assert client.completions.create(**fields | {"max_tokens": 0}).choices[3].text == "two"


@pytest.mark.parametrize(
    "way",
    [
        {"response_format": {"type": "json_schema", "json_schema": {"name": "colour", "schema": COLOUR}}},
        {"guided_json": COLOUR},
        {"guided_json": json.dumps(COLOUR)},
        {"structured_outputs": {"json": COLOUR}},
    ],
)
def test_a_json_schema_gives_valid_output_as_plain(client, way):
    fast, plain = (chat(client, speculate=on, max_tokens=80, extra_body=way) for on in (True, False))
    assert fast.choices == plain.choices and fast.choices[0].finish_reason == "stop"
    value = json.loads(fast.choices[0].message.content)
    assert value.pop("colour") in ("red", "green") and value in ({"dark": True}, {"dark": False})
    assert fast.usage.completion_tokens_details.accepted_prediction_tokens >= 10


def test_json_object_gives_an_object(client, tokenizer):
    closers = {tokenizer.token_to_id('"'): 20, tokenizer.token_to_id("}"): 40}
    answer = chat(client, response_format={"type": "json_object"}, logit_bias=closers, max_tokens=80)
    assert isinstance(json.loads(answer.choices[0].message.content), dict)


def test_a_named_tool_is_called_with_valid_arguments(client):
    choice = {"type": "function", "function": {"name": "wait"}}
    (answer,) = chat(client, tools=[PAINT, WAIT], tool_choice=choice, max_tokens=60).choices
    (call,) = answer.message.tool_calls
    assert (answer.finish_reason, answer.message.content, call.function.name) == ("tool_calls", None, "wait")
    assert json.loads(call.function.arguments) in ({"unit": '"}'}, {"unit": "h"})


def test_required_calls_stream_with_one_id_and_name_each(client, tokenizer):
    tools = [{"type": "function", "function": {"name": name}} for name in "ab"]
    fields = {"tools": tools, "tool_choice": "required", "max_tokens": 80}
    fields |= {"logit_bias": {tokenizer.token_to_id(","): 100}}
    deltas = [call for chunk in chat(client, stream=True, **fields) for call in chunk.choices[0].delta.tool_calls or ()]
    whole = chat(client, speculate=False, **fields).choices[0].message.tool_calls
    assert len(whole) >= 2
    for index, call in enumerate(whole[:2]):
        head, *rest = (delta for delta in deltas if delta.index == index)
        assert head.id and head.type == "function" and head.function.name == call.function.name
        assert not any(delta.id or delta.function.name for delta in rest)
        assert "".join(delta.function.arguments for delta in rest) == call.function.arguments == "{}"
    assert len(chat(client, parallel_tool_calls=False, **fields).choices[0].message.tool_calls) == 1


def test_tools_and_a_response_format_together_admit_either(client):
    tools = [{"type": "function", "function": {"name": "a"}}]
    fields = {"tools": tools, "max_tokens": 60, "n": 16, "temperature": 50}
    choices = chat(client, extra_body={"guided_json": COLOUR}, **fields).choices
    assert {choice.finish_reason for choice in choices} == {"stop", "tool_calls"}
    assert all("colour" in json.loads(each.message.content) for each in choices if each.finish_reason == "stop")


def test_a_prediction_changes_no_text(client):
    plain = chat(client, speculate=False)
    prediction = {"type": "content", "content": plain.choices[0].message.content}
    assert chat(client, prediction=prediction).choices == plain.choices


def test_models_tokenize_and_detokenize(server, client, tokenizer):
    assert [(model.id, model.max_model_len) for model in client.models.list()] == [
        ("tiny", CONTEXT),
        ("alias", CONTEXT),
    ]
    assert client.models.retrieve("alias").id == "alias"
    with pytest.raises(openai.NotFoundError, match="'tiny'"):
        client.completions.create(model="other", prompt="the")
    answer = server.call("/tokenize", {"prompt": "the 👩‍🚀", "return_token_strs": True})[1]
    expected = tokenizer.encode("the 👩‍🚀")
    assert (answer["tokens"], answer["token_strs"], answer["count"]) == (expected.ids, expected.tokens, len(expected))
    assert server.call("/detokenize", {"tokens": expected.ids}) == (200, {"prompt": "the 👩‍🚀"})
    assert server.call("/tokenize", {"messages": HELLO})[1]["count"] == chat(client).usage.prompt_tokens
    assert CHAT in server.call("/openapi.json")[1]["paths"]


PICTURE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
REFUSED = [
    (COMPLETE, {"prompt": [5] * 600, "stream": True}, 400, "maximum context length is 512 tokens"),
    (COMPLETE, {"prompt": [VOCAB_SIZE]}, 400, "vocabulary"),
    (COMPLETE, {"prompt": ["fine", ""]}, 400, "prompt[1]"),
    (COMPLETE, {"prompt": [10**30], "echo": True}, 400, "vocabulary"),
    (COMPLETE, {"prompt": []}, 400, "empty"),
    (COMPLETE, {"prompt": ["a"] * (limits.MAX_SAMPLES + 1)}, 400, "limit"),
    (COMPLETE, {"prompt": ["a"] * (limits.MAX_SAMPLES // 2 + 1), "n": 2}, 400, "samples"),
    (COMPLETE, {"prompt": "a", "suffix": "b"}, 400, "suffix"),
    (COMPLETE, {"prompt": "a", "best_of": 3}, 400, "best_of"),
    (COMPLETE, {"prompt": "a", "max_tokens": 0}, 400, "echo"),
    (COMPLETE, {"prompt": "a", "logprobs": 21}, 400, "max_logprobs"),
    (COMPLETE, {"prompt": "\ud800"}, 400, "surrogate"),
    (COMPLETE, {"prompt": "a", "temperature": math.nan}, 400, "NaN"),
    (COMPLETE, '{"prompt": "a", "temperature": 1e999}', 400, "finite"),
    (COMPLETE, '{"prompt": "a"', 400, "not valid JSON"),
    (COMPLETE, b'{"prompt": "\xff"}', 400, "not valid JSON"),
    (COMPLETE, "[]", 400, "JSON object"),
    (COMPLETE, "", 400, "JSON object"),
    (COMPLETE, '{"a":' * 65 + "1" + "}" * 65, 400, "64 levels"),
    (COMPLETE, "[" * 100_000, 400, "64 levels"),
    (COMPLETE, " " * (limits.MAX_BODY_BYTES + 1), 413, "limit"),
    (COMPLETE, [b" " * 2**20] * 5, 413, "limit"),
    (CHAT, {"messages": []}, 400, "messages"),
    (CHAT, {"messages": [{"role": "user"}]}, 400, "needs content"),
    (CHAT, {"messages": PICTURE}, 400, "image_url"),
    *(
        (CHAT, {"messages": HELLO} | fields, 400, cause)
        for fields, cause in [
            ({"logit_bias": {VOCAB_SIZE: 1}}, "vocabulary"),
            ({"logit_bias": {"word": 1}}, "token ids"),
            ({"temperature": -1}, "temperature"),
            ({"temperature": "hot"}, "temperature"),
            ({"n": 129}, "limit of 128"),
            ({"stop": ["a"] * (limits.MAX_STOP_STRINGS + 1)}, "32"),
            ({"stop": ["a" * (limits.MAX_STOP_LENGTH + 1)]}, "256"),
            ({"stop": "a" * (limits.MAX_STOP_LENGTH + 1)}, "256"),
            ({"stop_token_ids": [5] * (limits.MAX_LISTED_TOKENS + 1)}, "at most 1024"),
            ({"logit_bias": dict.fromkeys(range(limits.MAX_LISTED_TOKENS + 1), 1)}, "at most 1024"),
            ({"prediction": {"content": "a" * (limits.MAX_PREDICTION_BYTES // 2 + 1)}, "n": 2}, "prediction"),
            ({"top_logprobs": 2}, "logprobs"),
            ({"guided_regex": "(a"}, "unclosed"),
            ({"structured_outputs": {"regex": "a+", "json_object": True}}, "only one"),
            ({"guided_json": {"type": "banana"}, "stream": True}, "banana"),
            ({"guided_json": {"description": "x" * 70_000}}, "limit"),
            ({"guided_json": {}, "response_format": {"type": "json_object"}}, "only one"),
            ({"guided_json": {}, "min_tokens": 3}, "min_tokens"),
            ({"response_format": {"type": "json_schema"}}, "schema"),
            ({"response_format": {"type": "json_object", "schema": COLOUR}}, "enforced only"),
            ({"response_format": {"type": "text", "json_schema": {"schema": COLOUR}}}, "enforced only"),
            ({"tool_choice": "required"}, "tools"),
            ({"tools": [PAINT], "tool_choice": WAIT}, "wait"),
            ({"chat_template": "{{ 1 }}"}, "chat_template"),
            ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template"),
        ]
    ),
    ("/detokenize", {"tokens": [-1]}, 400, "vocabulary"),
    ("/tokenize", {}, 400, "prompt"),
    ("/v1/moderations", {}, 404, "/v1/moderations"),
    (CHAT, None, 405, "GET"),
]


@pytest.mark.parametrize(("path", "body", "status", "cause"), REFUSED, ids=[f"{row[2]} {row[3]}" for row in REFUSED])
def test_a_bad_request_is_refused_in_openais_shape_with_the_cause(server, path, body, status, cause):
    found, answer = server.call(path, body, Connection="keep-alive")
    assert found == status
    assert answer["error"].keys() == {"message", "type", "param", "code"}
    assert cause in answer["error"]["message"]


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 5e-324},
        {"temperature": 1e308, "top_k": 10**30},
        {"top_p": 5e-324},
        {"repetition_penalty": 5e-324},
        {"repetition_penalty": 1e308},
        {"seed": 2**64 - 1, "max_tokens": 10**30, "stop": " "},
        {"stop_token_ids": list(range(VOCAB_SIZE)), "min_tokens": 2},
        {"stop_token_ids": list(range(VOCAB_SIZE)), "guided_json": COLOUR},
    ],
)
def test_extreme_values_are_served_or_refused_and_never_a_server_error(server, fields):
    status, answer = server.call(COMPLETE, {"prompt": "the cat and the dog", "logprobs": 2, "seed": 1} | fields)
    assert status in (200, 400), answer


def test_bad_requests_leave_a_stream_beside_them_untouched(server, client):
    fields = {"max_tokens": 200, "extra_body": {"ignore_eos": True}}
    stream = chat(client, stream=True, **fields)
    assert all(server.call(path, body)[0] == status for path, body, status, _ in REFUSED[:15])
    text = "".join(chunk.choices[0].delta.content or "" for chunk in stream)
    assert text == chat(client, **fields).choices[0].message.content


def test_the_key_guards_everything_but_health_and_the_page(server):
    for authorization in "", "Bearer wrong", f"Basic {server.key}", f"Bearer {server.key}x", "Bearer \xe9":
        for path, body in (CHAT, {}), ("/v1/models", None), ("/metrics", None), ("/tokenize", {}), ("/nowhere", None):
            status, answer = server.call(path, body, Authorization=authorization)
            assert (status, answer["error"]["code"]) == (401, "invalid_api_key")
        assert server.call("/health", Authorization=authorization)[0] == 200


def test_metrics_count_what_usage_reports(server, client):
    wait_until(lambda: server.metric("vllm:num_requests_running") == 0)
    names = ["prompt_tokens_total", "generation_tokens_total", "spec_decode_num_draft_tokens_total"]
    names += ["spec_decode_num_accepted_tokens_total", "spec_decode_num_accepted_tokens_per_pos_total"]
    names += ["request_success_total", "time_to_first_token_seconds_count", "e2e_request_latency_seconds_count"]
    chat(client)
    before = [server.metric(f"vllm:{name}", model_name="tiny") for name in names]
    usage = chat(client, temperature=0).usage
    after = [server.metric(f"vllm:{name}", model_name="tiny") for name in names]
    accepted = usage.completion_tokens_details.accepted_prediction_tokens
    drafted = accepted + usage.completion_tokens_details.rejected_prediction_tokens
    expected = [usage.prompt_tokens, usage.completion_tokens, drafted, accepted, accepted, 1, 1, 1]
    assert [new - old for new, old in zip(after, before, strict=True)] == expected
    assert server.metric("vllm:kv_cache_usage_perc") == 0
    assert server.metric("http_requests_total", handler=CHAT, status="2xx") >= 2


def test_the_log_has_notices_and_requests_but_no_prompt_or_key(server, client):
    chat(client, [{"role": "user", "content": "my secret"}])
    server.call(CHAT, {"messages": "my secret"})
    log = server.log.read_text()
    assert "--trust-remote-code has no effect" in log and f"POST {CHAT}" in log
    assert "my secret" not in log and server.key not in log and "Traceback" not in log
