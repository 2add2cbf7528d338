"""The fields of vLLM's server that evaluation and reinforcement learning rely on."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.chat.families import QWEN3
from tests.chat.templates import say
from tests.server.scripted import scripted_server
from tests.tiny import EOS

CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
ASK = [say("user", "the cat and the dog " * 9)]
BODIES = {CHAT: {"messages": ASK}, COMPLETE: {"prompt": ASK[0]["content"]}}
THINKING = "<think>Hm</think>日本語"


@pytest.fixture(scope="module")
def served(tiny_target):
    with scripted_server(tiny_target, QWEN3) as server:
        server.worker.text = THINKING
        yield server


def answers(server, path, stream, **fields):
    """The chunks of a stream, or the whole answer as the only one."""
    status, answer = server.call(path, BODIES[path] | fields | {"stream": stream})
    assert status == 200, answer
    return [json.loads(line[6:]) for line in answer.splitlines() if line.startswith("data: {")] if stream else [answer]


def about_the_prompt(path, chunks, name):
    """A chat has such a field at the top, and a completion in each choice."""
    holders = chunks if path == CHAT else [each for chunk in chunks for each in chunk["choices"] if each["index"] == 0]
    [value] = [holder[name] for holder in holders if name in holder]
    return value


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize("stream", [False, True])
def test_token_ids_are_all_that_the_model_read_and_wrote(served, path, stream):
    chunks = answers(served, path, stream, return_token_ids=True, n=2, max_tokens=99)
    assert about_the_prompt(path, chunks, "prompt_token_ids") == served.worker.admitted[-1].tokens
    for index in 0, 1:
        choices = [choice for chunk in chunks for choice in chunk["choices"] if choice["index"] == index]
        written = [token for choice in choices for token in choice.get("token_ids", ())]
        assert written == [*served.engine.tokenizer.encode(THINKING), EOS]
    assert "token_ids" not in json.dumps(answers(served, path, stream))


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize(("stream", "max_tokens"), [(False, 2), (True, 2), (False, 0)])
def test_prompt_logprobs_are_those_of_transformers(server, tiny_target, path, stream, max_tokens):
    chunks = answers(server, path, stream, prompt_logprobs=2, return_token_ids=True, n=2, max_tokens=max_tokens)
    tokens = about_the_prompt(path, chunks, "prompt_token_ids")
    first, *positions = about_the_prompt(path, chunks, "prompt_logprobs")
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(tiny_target)(torch.tensor([tokens])).logits[0, :-1]
    assert first is None
    for token, position, expected in zip(tokens[1:], positions, logits.float().log_softmax(-1), strict=True):
        assert position[str(token)]["logprob"] == pytest.approx(expected[token].item(), abs=0.01)
        assert position[str(expected.argmax().item())]["rank"] == 1


@pytest.mark.parametrize("path", BODIES)
def test_n_may_be_32_by_default(served, path):
    [answer] = answers(served, path, False, n=32, max_tokens=1)
    assert [choice["index"] for choice in answer["choices"]] == list(range(32))


@pytest.mark.parametrize("most", [2, 200])
def test_a_flag_sets_the_limit_on_n(tiny_target, most):
    with scripted_server(tiny_target, max_n=most) as server:
        assert len(answers(server, COMPLETE, False, n=most, max_tokens=1)[0]["choices"]) == most
        status, answer = server.call(CHAT, BODIES[CHAT] | {"n": most + 1})
    assert status == 400 and "--max-n" in answer["error"]["message"]


@pytest.mark.parametrize(
    "fields", [{"include_reasoning": False}, {"thinking": {"type": "adaptive", "display": "omitted"}}]
)
def test_thoughts_that_are_left_out_of_the_answer_change_no_token(served, fields):
    shown, hidden = (answers(served, CHAT, False, return_token_ids=True, **each)[0] for each in ({}, fields))
    assert shown["choices"][0]["message"].pop("reasoning") == shown["choices"][0]["message"].pop("reasoning_content")
    assert (hidden["choices"], hidden["prompt_token_ids"]) == (shown["choices"], shown["prompt_token_ids"])


@pytest.mark.parametrize(
    ("path", "body", "cached"),
    [
        (CHAT, BODIES[CHAT], lambda usage: usage["prompt_tokens_details"]["cached_tokens"]),
        (COMPLETE, BODIES[COMPLETE], lambda usage: usage["prompt_tokens_details"]["cached_tokens"]),
        ("/v1/responses", {"input": ASK}, lambda usage: usage["input_tokens_details"]["cached_tokens"]),
        ("/v1/messages", {"messages": ASK, "max_tokens": 9}, lambda usage: usage["cache_read_input_tokens"]),
    ],
)
def test_only_requests_with_one_salt_share_a_prefix(served, path, body, cached):
    served.engine.reset_prefix_cache()
    hits = [cached(served.call(path, body | {"cache_salt": salt})[1]["usage"]) > 0 for salt in ("a", "b", None, "a")]
    assert hits == [False, False, False, True]
    assert served.call(path, body | {"cache_salt": ""})[0] == 400
