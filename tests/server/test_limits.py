"""Large requests: what is refused from its size alone, and which threads do the work that grows with a request."""

import json
import re
import threading
from types import SimpleNamespace

import msgspec
import pytest

from forerun.config import EngineConfig
from forerun.config.scope import NO_SCOPE
from forerun.engine.limits import Limits
from forerun.errors import PromptTooLongError
from forerun.server import bodies, limits, wire
from forerun.server.answers import CompletionAnswer
from forerun.server.completions import ChatCompletionRequest
from forerun.server.errors import ApiError
from forerun.server.prompts import Prompter
from forerun.server.settings import ModelConfig
from forerun.step import TokenLogprobs
from tests.server.scripted import ScriptedWorker, scripted_server

CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
CONTEXT = ScriptedWorker.info.max_model_len
CONFIG = ModelConfig(names=("tiny",), engine=EngineConfig(model="tiny"))
TOO_LONG = "a" * (limits.PROMPT_BYTES_PER_TOKEN * CONTEXT + 1)


@pytest.fixture(scope="module")
def served(tiny_target):
    with scripted_server(tiny_target) as server:
        yield server


def forbidden(*arguments, **options):
    raise AssertionError("The request should have been refused before this.")


@pytest.mark.parametrize(
    ("member", "count", "limit"),
    [([], 900_000, "100,000"), ("", 900_000, "100,000"), (1, limits.MAX_VALUES + 1, "500,000")],
)
def test_a_body_of_too_many_values_is_refused_before_it_is_parsed(served, monkeypatch, member, count, limit):
    body = json.dumps({"prompt": [member] * count})
    with monkeypatch.context() as patch:
        patch.setattr(msgspec.json, "decode", forbidden)
        connection = served.send(COMPLETE, body)
        response = connection.getresponse()
        assert response.status == 400 and f"limit of {limit}" in response.read().decode()
        connection.close()


def test_what_is_inside_a_string_is_not_counted_and_only_lone_surrogates_are_refused():
    for text in '[{,\\"' * limits.MAX_VALUES, "\\ud800", "\\\U0001f600\\":
        assert bodies.parse_json(json.dumps([text]).encode("utf-16")) == [text]
    for text in "\ud800", "\udc00", "\\\ud800", "\ud83d\U0001f600", "\U0001f600\ude00", "\ud83d\\\ude00":
        with pytest.raises(ApiError, match="surrogate"):
            bodies.parse_json(json.dumps({text: 1}))


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (COMPLETE, {"prompt": TOO_LONG}),
        (COMPLETE, {"prompt": ["short", TOO_LONG], "stream": True}),
        (COMPLETE, {"prompt": [5] * CONTEXT, "echo": True}),
        (CHAT, {"messages": [{"role": "user", "content": TOO_LONG}]}),
    ],
)
def test_a_prompt_far_past_the_context_gets_openais_code_without_the_tokenizer(served, monkeypatch, path, body):
    monkeypatch.setattr(served.engine.tokenizer, "encode", forbidden)
    monkeypatch.setattr(served.engine.tokenizer, "decode", forbidden)
    status, answer = served.call(path, body)
    assert (status, answer["error"]["code"]) == (400, "context_length_exceeded")
    assert f"maximum context length is {CONTEXT} tokens" in answer["error"]["message"]


def test_a_conversation_far_past_the_context_is_refused_without_the_template(served, monkeypatch):
    monkeypatch.setattr(served.engine.tokenizer, "render_chat", forbidden)
    huge = "a" * (limits.MAX_BODY_BYTES - 1000)
    status, answer = served.call(CHAT, {"messages": [called(huge)]})
    assert (status, answer["error"]["code"]) == (400, "context_length_exceeded")
    assert "the limit is" in served.call("/tokenize", {"messages": [called(huge)]})[1]["error"]["message"]
    picture = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": huge}}]}
    assert "reads only text" in served.call(CHAT, {"messages": [picture]})[1]["error"]["message"]


def called(arguments):
    return {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": arguments}}]}


@pytest.mark.parametrize(
    "body",
    [
        {"messages": [called(json.dumps({"lists": [[]] * 120_000}))]},
        {"messages": [called({"lists": [[]] * 90_000})]},
        {"messages": [{"role": "user", "content": "Hi", "thinking": [1] * 90_000}]},
        {"messages": [called("{}")], "tools": [{"function": {"name": "add", "parameters": {"enum": [1] * 90_000}}}]},
    ],
)
@pytest.mark.parametrize("path", [CHAT, "/tokenize"])
def test_a_conversation_of_too_many_values_is_refused_without_the_template(served, monkeypatch, path, body):
    monkeypatch.setattr(served.engine.tokenizer, "render_chat", forbidden)
    status, answer = served.call(path, body)
    assert (status, answer["error"]["code"]) == (400, "context_length_exceeded")


def test_commas_in_a_messages_text_are_no_values(served):
    message = {"role": "assistant", "content": "," * 70_000, "thinking": "," * 70_000}
    assert served.call("/tokenize", {"messages": [message]})[0] == 200


def test_more_messages_than_the_context_could_hold_are_refused_without_the_template(served, monkeypatch):
    engine = SimpleNamespace(**vars(served.engine) | {"limits": Limits(320, 8192, 512, 20, 8192)})
    prompter = Prompter(engine, CONFIG, CONFIG.sampling_defaults({}))
    body = ChatCompletionRequest(messages=[{"role": "user", "content": "Hi"}] * 1025)
    monkeypatch.setattr(served.engine.tokenizer, "render_chat", forbidden)
    with pytest.raises(PromptTooLongError, match="at most 1,024 messages, but the prompt has 1,025"):
        prompter.chat(body, body.to_conversation(), NO_SCOPE)


def test_a_chat_of_far_too_many_tokens_is_not_tokenized_to_its_end(served, monkeypatch):
    lengths = []

    def encode(text, *arguments, encode=served.engine.tokenizer.encode):
        lengths.append(len(text))
        return encode(text, *arguments)

    monkeypatch.setattr(served.engine.tokenizer, "encode", encode)
    error = served.call(CHAT, {"messages": [{"role": "user", "content": "<|im_end|>" * CONTEXT}]})[1]["error"]
    assert error["code"] == "context_length_exceeded" and sum(lengths) < 3 * CONTEXT
    # The tiny vocabulary has a token for each of the ten characters.
    assert int(re.search(r"about (\d+) tokens", error["message"])[1]) == pytest.approx(10 * CONTEXT, rel=0.01)


def test_a_chat_that_is_counted_in_pieces_is_still_tokenized_whole(served):
    messages = [{"role": "user", "content": " that" * (CONTEXT - 100)}]
    usage = served.call(CHAT, {"messages": messages, "max_tokens": 1})[1]["usage"]
    assert usage["prompt_tokens"] == served.call("/tokenize", {"messages": messages})[1]["count"]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"prompt": ["a"] * 100 + ["A" * 600_000]}, "bytes of text"),
        ({"prompt": ["a"] * 100, "logprobs": 21}, "max_logprobs is 20"),
    ],
)
def test_many_prompts_are_refused_before_any_is_tokenized(served, monkeypatch, body, words):
    monkeypatch.setattr(served.engine.tokenizer, "encode", forbidden)
    status, answer = served.call(COMPLETE, body)
    assert status == 400 and words in answer["error"]["message"]


def test_a_prompt_just_past_the_context_gets_the_code_and_both_lengths(served):
    status, answer = served.call(COMPLETE, {"prompt": ["a", "A" * (CONTEXT + 1)]})
    assert (status, answer["error"]["code"]) == (400, "context_length_exceeded")
    assert all(part in answer["error"]["message"] for part in ("prompt[1]", f"is {CONTEXT} ", f"has {CONTEXT + 1} "))
    assert served.call("/tokenize", {"prompt": "A" * (CONTEXT + 1)})[1]["count"] == CONTEXT + 1


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/tokenize", {"prompt": "a" * (limits.MAX_TOKENIZED_BYTES + 1)}),
        ("/detokenize", {"tokens": [5] * (limits.MAX_DETOKENIZED_TOKENS + 1)}),
        (COMPLETE, {"prompt": "a", "n": 16, "guided_json": {"items": {"const": 1}, "minItems": 10_000}}),
        (COMPLETE, {"prompt": "a", "n": 16, "guided_json": {"properties": {f"p{i}": {} for i in range(513)}}}),
    ],
)
def test_a_request_past_a_limit_is_told_the_limit(served, path, body):
    status, answer = served.call(path, body)
    assert status == 400 and "limit" in answer["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_parsing_and_a_scored_prompts_answer_stay_off_the_event_loop(served, monkeypatch, stream):
    threads = {}

    def record(owner, name):
        function = getattr(owner, name)

        def recorded(*arguments, **options):
            threads[name] = threading.current_thread()
            return function(*arguments, **options)

        monkeypatch.setattr(owner, name, recorded)

    def write_scores(chunk, write=served.worker._write):
        result = write(chunk)
        result.prompt_logprobs = [TokenLogprobs(-1.0, 1, [])] * (chunk.count - 1)
        return result

    monkeypatch.setattr(served.worker, "_write", write_scores)
    for owner, name in (bodies, "_read"), (bodies, "_validate"), (CompletionAnswer, "_table"), (wire, "encoded"):
        record(owner, name)
    body = {"prompt": "the cat", "echo": True, "logprobs": 0, "max_tokens": 0, "stream": stream}
    assert served.call(COMPLETE, body)[0] == 200
    event_loop = threads.pop("_read")
    assert len(threads) == 3 and event_loop not in threads.values()


@pytest.mark.parametrize("choices", [0, 1, 3])
def test_an_answer_is_json_in_ascii_that_no_client_splits_into_lines(choices):
    choice = {"logprobs": {"top": [{"é": -0.25}], "none": {}}, "text": 'a\u2028\x85"choices":[]'}
    answer = {"model": '"choices":[]', "choices": [choice] * choices, "seed": 2**64 - 1}
    body = wire.JsonResponse(answer).body
    assert json.loads(body) == answer and body.isascii()
    assert wire.event(answer) == b"data: " + body + b"\n\n"


@pytest.mark.parametrize("number", ["NaN", "-Infinity", "1e999"])
def test_a_number_that_is_not_finite_is_refused(number):
    with pytest.raises(ApiError, match="must be finite"):
        bodies.parse_json(f'{{"unknown": [{number}]}}')
